"""The copy-run codec: a frame as runs of bytes, copied from a dictionary or from itself."""
