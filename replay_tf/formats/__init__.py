"""Loads datasets into buffers, and exports buffers as RLDS.

A dataset is loaded in three stages:

1. `detection.py` recognises the format by the names of its files, and opens a `Reader` for it.
2. The reader gives a spec, and then episodes, whose columns decode only when they are sliced.
3. `loading.py` makes a buffer for the fields that the user wants (`fields.py`, `images.py`).
   `splits.py` and `episode_choice.py` choose the episodes, and `filling.py` decodes and adds them.

The readers are `rlds.py` (with `rlds_exports.py` for our own exports), `minari.py`, `observer.py`,
`lerobot.py`, `d4rl.py` and `robomimic.py`. The last three share `action_rows.py`. To support
another format, subclass `reader.Reader`, and add its files' names to `detection.py`.

Exporting runs the other way: `exporting.py` reads blocks from a buffer, `exported_images.py` takes
its JPEGs out undecoded, and `rlds_writer.py` writes the records.
"""
