"""The built-in host."""
