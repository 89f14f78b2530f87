"""Adapters for other engines. They translate; drafting stays in the runtime."""
