"""Paged attention behind one protocol."""
