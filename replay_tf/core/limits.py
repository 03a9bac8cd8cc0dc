"""The stated limits, and checks for the numbers that users pass."""

import math
import numbers
import operator
import sys
from typing import Any

import numpy as np

from replay_tf.core.errors import InvalidArgumentError

MAX_FRAME_BYTES = 1 << 28
MAX_STRING_BYTES = 1 << 26
MAX_STRINGS = 1 << 16  # In one leaf of one step.
MAX_STACK = 256
MAX_CHANNELS = 16  # Slices of a stack that make one image.
MAX_LEAVES = 4096
MAX_NESTING = 32
MAX_RANK = 16
MAX_STREAMS = 1 << 20
MAX_CAPACITY = 1 << 40
MAX_ADD_BYTES = 1 << 30  # One step of every stream.
MAX_BATCH_BYTES = 1 << 33
MAX_VIEW_STEPS = 1 << 24
MAX_OFFSETS = 1 << 16  # For one path of a `Chunk`.
MAX_ITEMS = 1_000_000_000  # A table has an int32 cell for each, and for as many that wait.
MAX_KEPT_STEPS = 1 << 28  # The steps that one writer of items may hold.
MAX_STEP_LAYOUTS = 1 << 16  # The different specs of step in one server.
MAX_EPOCHS = 1 << 31
MAX_VIEWS_IN_USE = 16  # Past this, sampling is slow but not refused.
# Together these two keep the sum of priority ** alpha finite.
MAX_PRIORITY = float(np.finfo(np.float32).max)
MAX_ALPHA = 5.0


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """Checks the argument called `name`, and returns it as an int. A float such as 1e6 will do."""
    if type(value) is int and least <= value <= most:  # Every batch's size comes this way.
        return value
    try:
        is_whole_float = isinstance(value, float | np.floating) and float(value).is_integer()
        number = int(value) if is_whole_float else operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise InvalidArgumentError(f"{name} must be a whole number; got {value!r}")
    if not least <= number <= most:
        bound = f"at least {least:,}" if number < least else f"at most {most:,} (the limit)"
        raise InvalidArgumentError(f"{name} must be {bound}; got {number:,}")
    return number


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    """Checks a number, or a scalar array, tensor or variable, and returns it as a finite float."""
    plain = value.numpy() if hasattr(value, "numpy") else value
    if isinstance(plain, np.ndarray) and plain.ndim == 0:
        plain = plain.item()
    is_real = isinstance(plain, numbers.Real)
    if not (is_real and least <= plain <= most and abs(plain) <= sys.float_info.max):
        bounds = f"of at least {least:g}" if math.isinf(most) else f"from {least:g} to {most:g}"
        raise InvalidArgumentError(f"{name} must be a finite number {bounds}; got {value!r}")
    return float(plain)


def flag(name: str, value: Any) -> bool:
    """Checks that the argument called `name` is true or false, and returns it as a bool."""
    if np.ndim(value) or value not in (True, False):
        raise InvalidArgumentError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def readable_bytes(count: float) -> str:
    for unit in ("B", "KB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
