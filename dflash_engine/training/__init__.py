"""Trains the very network that the runtime serves."""
