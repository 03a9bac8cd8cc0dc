"""Palettes, which give an image with few distinct values a one-byte code for each."""
