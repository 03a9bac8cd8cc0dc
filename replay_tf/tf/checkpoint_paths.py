"""Detects paths that TensorFlow's checkpoints cannot have, without importing TensorFlow."""

import glob
import os

from replay_tf.core import paths

# TensorFlow takes a checkpoint's path for a pattern. With these, it misses the path itself.
_UNREADABLE = "[" if os.sep == "\\" else "[\\"
# With these it can fit other folders, whose checkpoints a manager would delete along with its own.
_WILDCARDS = "*?"


def why_unreadable(path: str) -> str | None:
    """Returns why TensorFlow may fail to read checkpoints there, or None."""
    shown = path.encode(errors="replace").decode()
    if shown != path:
        return f"TensorFlow cannot open {shown}, whose name is not UTF-8"
    return _as_pattern(path, _UNREADABLE)


def why_unsafe(path: str) -> str | None:
    """Returns why a `CheckpointManager` must not be given this folder, or None."""
    matches_no_other = not paths.is_url(path) and set(glob.glob(path)) <= {path}
    return why_unreadable(path) or (None if matches_no_other else _as_pattern(path, _WILDCARDS))


def _as_pattern(path: str, characters: str) -> str | None:
    for character in characters:
        if character in path:
            return f"TensorFlow would take {path} for a pattern, as it has a '{character}' in it"
    return None
