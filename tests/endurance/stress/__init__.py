"""The suite in which threads and processes do all that a buffer allows, at once."""
