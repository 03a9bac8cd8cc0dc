"""The copy-run codec: a frame as runs of bytes, copied from a dictionary or from itself.

Runs from earlier in the frame suit tiles. All are decoded with unconditional vector copies.

In a stack of two or four frames, only the 64-byte lines in which a token starts are decoded. The
interleaver reads the others straight from the dictionary, through `codecs/line_tables.py`. A frame
with runs from itself is decoded whole.
"""
