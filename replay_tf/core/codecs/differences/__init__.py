"""The difference codec: an image as what is left of its pixels after a prediction."""
