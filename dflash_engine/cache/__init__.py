"""Paged K/V storage."""
