"""Loads datasets into buffers, and exports buffers as RLDS.

A dataset is loaded in three stages:

1. `detection.py` recognises the format by the names of its files, and opens a `Reader` for it.
2. The reader (`rlds.py`, `minari.py` or `observer.py`) gives a spec, and then the steps in blocks.
3. `loading.py` keeps the fields that the user wants, makes a buffer, and adds the blocks to it.

To support another format, subclass `reader.Reader`, and add its files' names to `detection.py`.
Exporting runs the other way: `exporting.py` reads blocks from a buffer for `rlds_writer.py`.
"""
