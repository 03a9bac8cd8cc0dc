"""Which paths TensorFlow's checkpoints cannot have. Imports no TensorFlow."""

import os

from replay_tf.core.file_system import Location

# TensorFlow takes a checkpoint's path for a pattern. With these, it misses the path itself.
_UNREADABLE = "[" if os.sep == "\\" else "[\\"
# With these it fits other folders too, whose checkpoints a manager would delete along with its own.
_WILDCARDS = "*?"


def fault(location: Location, *, only_to_read: bool = False) -> str | None:
    """Why checkpoints cannot be kept there, if that is so."""
    path = location.path
    if (shown := path.encode(errors="replace").decode()) != path:
        return f"TensorFlow cannot open {shown}, whose name is not UTF-8"
    for character in _UNREADABLE + _WILDCARDS * (not only_to_read):
        if character in path:
            return f"TensorFlow would take {path} for a pattern, as it has a '{character}' in it"
    return None
