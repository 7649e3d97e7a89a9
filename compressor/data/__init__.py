"""Data sources, tokenization and splits."""
