"""Frames whose payloads are JPEG files: a dataset's own, or those that `Jpeg(quality)` writes.

Pillow encodes them and TensorFlow decodes them. Only the size in a header is read here.
"""
