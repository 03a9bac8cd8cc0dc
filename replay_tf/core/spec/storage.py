"""How each leaf is kept: as `frames=` says, or else as its spec suggests."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import named

WHOLE, COLUMN, SHARED, STRINGS = "whole", "column", "shared", "strings"
COLOURS = 3
# How `frames=` may have a leaf kept: as a stack along an axis, as (axis, channels), or by a name.
LeafChoice = int | Sequence[int] | str
FramesLike = LeafChoice | Mapping[str, LeafChoice | None]  # For all large leaves, or by path.

_SMALLEST_IMAGE, _SMALLEST_FLAT_IMAGE = 512, 4096
_SMALLEST_FRAME = 128  # Below this a frame's index entry outweighs what sharing saves.
_DEEPEST_INFERRED_STACK = 32
_WIDEST_INFERRED_COLUMN = 1024  # Past this, a vector that never repeats pays under 6% to be shared.


def choices_in(frames: Any, paths: list[str]) -> Mapping[str, Any]:
    if not isinstance(frames, Mapping):
        return {}
    known = set(paths)
    for path in frames:
        if path not in known:
            meant = nearest(path, paths)
            raise InvalidArgumentError(
                f"frames names {path!r}, which is no leaf of data_spec; did you mean {meant!r}?"
            )
    return frames


def storage_of(
    path: str, spec: ArraySpec, choice: Any, frames: Any, history: int | None, is_summed: bool
) -> tuple[int | str, int, bool]:
    """A `Leaf`'s `storage`, `channels` and `is_judged`."""
    channels, is_judged = 1, False
    if spec.nbytes == 0:
        return COLUMN, channels, is_judged
    if spec.is_string:
        _check_strings(path, spec, choice)
        return STRINGS, channels, is_judged
    if choice is None and _is_large(spec) and not isinstance(frames, Mapping):
        choice = frames
    if history:
        if choice not in (None, WHOLE):
            raise InvalidArgumentError(
                f"with history, {named(path)} is one whole frame; frames cannot make it {choice!r}"
            )
        choice = WHOLE
    elif choice is None:
        choice, is_judged = inferred_storage(spec), may_be_colour(spec)
        channels = COLOURS if is_judged else 1
        is_wide = spec.nbytes > _WIDEST_INFERRED_COLUMN
        if choice == COLUMN and is_wide and not is_summed and frames != COLUMN:
            choice = SHARED
    elif choice not in (WHOLE, COLUMN, SHARED):
        choice, channels = _axis_and_channels(path, spec, choice)
    count = spec.shape[choice] if isinstance(choice, int) else 1
    size = spec.nbytes // count * channels
    if count > limits.MAX_STACK or size > limits.MAX_FRAME_BYTES:
        raise InvalidArgumentError(
            f"{named(path)} would be {count // channels:,} frame(s) of {size:,} bytes; the limit "
            f"is {limits.MAX_STACK // channels} frames of {limits.MAX_FRAME_BYTES:,} bytes"
        )
    return choice, channels, is_judged


def _check_strings(path: str, spec: ArraySpec, choice: Any) -> None:
    if choice not in (None, STRINGS):
        raise InvalidArgumentError(
            f"{named(path)} holds strings, which are each kept once; frames cannot make it "
            f"{choice!r}"
        )
    name = f"the number of strings in {named(path)}"
    limits.whole_number(name, math.prod(spec.shape), 1, limits.MAX_STRINGS)


def _axis_and_channels(path: str, spec: ArraySpec, choice: Any) -> tuple[int, int]:
    is_pair = isinstance(choice, tuple | list) and len(choice) == 2
    (axis, channels), rank = choice if is_pair else (choice, 1), len(spec.shape)
    if isinstance(axis, bool) or axis not in range(-rank, rank):
        raise InvalidArgumentError(
            f"frames for {named(path)} must be {WHOLE!r}, {SHARED!r}, {COLUMN!r}, an axis of "
            f"{spec.shape} or a pair (axis, channels); got {choice!r}"
        )
    axis, name = int(axis) % rank, f"the channels in frames for {named(path)}"
    channels = limits.whole_number(name, channels, 1, limits.MAX_CHANNELS)
    if spec.shape[axis] % channels:
        raise InvalidArgumentError(
            f"{name} must divide {spec.shape[axis]}, the length of axis {axis} of {spec.shape}; "
            f"got {channels}"
        )
    return axis, channels


def _is_large(spec: ArraySpec) -> bool:
    return spec.nbytes >= (_SMALLEST_IMAGE if len(spec.shape) > 1 else _SMALLEST_FLAT_IMAGE)


def may_be_colour(spec: ArraySpec) -> bool:
    axis = inferred_storage(spec)
    if len(spec.shape) != 3 or not isinstance(axis, int):
        return False
    images, rest = divmod(spec.shape[axis], COLOURS)
    return not rest and spec.nbytes // images <= limits.MAX_FRAME_BYTES


def inferred_storage(spec: ArraySpec) -> int | str:
    if not _is_large(spec):
        return COLUMN
    shape = spec.shape
    if len(shape) < 3:
        return WHOLE
    # Four axes are a stack of colour images, unless the first two look like an image's.
    stacks_colour_images = len(shape) > 3 and shape[0] < shape[1]
    axis = 0 if stacks_colour_images or shape[0] < shape[-1] else len(shape) - 1
    if shape[axis] > _DEEPEST_INFERRED_STACK or spec.nbytes // shape[axis] < _SMALLEST_FRAME:
        return WHOLE
    return axis
