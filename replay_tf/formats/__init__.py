"""Loads datasets into buffers, and exports buffers as RLDS.

A dataset is loaded in three stages:

1. `detection.py` recognises the format by the names of its files, and opens a `Reader` for it.
2. The reader, such as `rlds.py` or `lerobot.py`, gives a spec, and then the episodes.
3. `loading.py` makes a buffer for the fields that the user wants (`fields.py`). `selection.py`
   chooses the episodes, and `filling.py` decodes and adds them.

To support another format, subclass `reader.Reader`, and add its files' names to `detection.py`.
Exporting runs the other way: `exporting.py` reads blocks from a buffer for `rlds_writer.py`.
"""
