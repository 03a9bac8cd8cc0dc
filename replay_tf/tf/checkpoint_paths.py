"""Which paths TensorFlow's checkpoints cannot have. Imports no TensorFlow."""

import glob
import os

from replay_tf.core import paths

# TensorFlow takes a checkpoint's path for a pattern. With these, it misses the path itself.
_UNREADABLE = "[" if os.sep == "\\" else "[\\"
# With these it can fit other folders, whose checkpoints a manager would delete along with its own.
_WILDCARDS = "*?"


def why_unreadable(path: str) -> str | None:
    """Why TensorFlow may fail to read checkpoints there, if it may."""
    if (shown := path.encode(errors="replace").decode()) != path:
        return f"TensorFlow cannot open {shown}, whose name is not UTF-8"
    return _as_pattern(path, _UNREADABLE)


def why_unsafe(path: str) -> str | None:
    """Why a `CheckpointManager` must not be given this folder, if that is so."""
    is_alone = not paths.is_url(path) and set(glob.glob(path)) <= {path}
    return why_unreadable(path) or (None if is_alone else _as_pattern(path, _WILDCARDS))


def _as_pattern(path: str, characters: str) -> str | None:
    for character in characters:
        if character in path:
            return f"TensorFlow would take {path} for a pattern, as it has a '{character}' in it"
    return None
