"""Fast-dLLM v2, a model that fills masked blocks itself, on the built-in host."""
