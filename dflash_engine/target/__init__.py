"""Runs a transformers model on ragged rows over our pages."""
