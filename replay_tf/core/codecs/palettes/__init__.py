"""Palettes, which give an image with few distinct values a one-byte code for each.

The codes are then compressed as any frame is. A palette belongs to their dictionary, and each of
its entries is set once. Colour floats have a table for each channel.

- Floats, and integers of 32 or 64 bits, get a palette as soon as a frame has few values.
- Colours in bytes get one after 8 frames that have at most 256 colours together, and that each took
  over 0.4 bytes a pixel or, channel-first, over 2 KB.
- Searches for few values that fail are spaced out, by up to 256 frames for floats and 4,096 for
  colours. A palette goes after 64 frames in a row that do not fit. `choice.py` has these rules.
- Differences need neighbouring values to have neighbouring codes, which `order.py` sees to. A
  palette is put in order anew, with a new dictionary, once the values that came too late for a
  fitting code have cost about as much as that dictionary.
"""
