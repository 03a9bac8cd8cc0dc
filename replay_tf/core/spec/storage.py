"""Decides how each leaf is stored: as `frames=` says, or else as its spec suggests."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import named

# A leaf is a stack of compressed frames along an axis, or else is stored in one of these ways:
# as one compressed frame, in the row itself, as one uncompressed frame, or string by string.
WHOLE, COLUMN, SHARED, STRINGS = "whole", "column", "shared", "strings"
COLOURS = 3
# How `frames=` may have a leaf kept: as a stack along an axis, as (axis, channels), or by a name.
LeafChoice = int | Sequence[int] | str
FramesLike = LeafChoice | Mapping[str, LeafChoice | None]  # For all large leaves, or by path.

_SMALLEST_IMAGE, _SMALLEST_FLAT_IMAGE = 512, 4096
_SMALLEST_FRAME = 128  # Below this a frame's index entry outweighs what sharing saves.
_DEEPEST_INFERRED_STACK = 32
_WIDEST_INFERRED_COLUMN = 1024  # Past this, a vector that never repeats pays under 6% to be shared.


class Storage(NamedTuple):
    """How one leaf is stored. `Leaf` explains the fields."""

    kind: int | str
    channels: int = 1
    detects_colour: bool = False


def check_frames_paths(frames: FramesLike | None, paths: list[str]) -> None:
    """Raises if `frames=` names a path that is no leaf."""
    known = set(paths)
    for path in frames if isinstance(frames, Mapping) else ():
        if path not in known:
            raise InvalidArgumentError(
                f"frames names {path!r}, which is no leaf of data_spec; "
                f"did you mean {nearest(path, paths)!r}?"
            )


def storage_of(
    path: str, spec: ArraySpec, frames: FramesLike | None, *, has_history: bool, is_summed: bool
) -> Storage:
    """Decides how a leaf is stored. One that `is_summed` by views is by default never SHARED."""
    choice = frames.get(path) if isinstance(frames, Mapping) else None
    if spec.nbytes == 0:
        return Storage(COLUMN)
    if spec.is_string:
        return _string_storage(path, spec, choice)
    if _is_large(spec) and not isinstance(frames, Mapping):
        choice = frames
    if has_history and choice not in (None, WHOLE):
        raise InvalidArgumentError(
            f"with history, {named(path)} is one whole frame; frames cannot make it {choice!r}"
        )

    if has_history:
        storage = Storage(WHOLE)
    elif choice is None:
        storage = inferred_storage(spec, may_share=not is_summed and frames != COLUMN)
    elif choice in (WHOLE, COLUMN, SHARED):
        storage = Storage(str(choice))
    else:
        storage = _stack_storage(path, spec, choice)

    slices = spec.shape[storage.kind] if isinstance(storage.kind, int) else 1
    frame_bytes = spec.nbytes // slices * storage.channels
    if slices > limits.MAX_STACK or frame_bytes > limits.MAX_FRAME_BYTES:
        raise InvalidArgumentError(
            f"{named(path)} would be {slices // storage.channels:,} frame(s) of {frame_bytes:,} "
            f"bytes; the limit is {limits.MAX_STACK // storage.channels} frames of "
            f"{limits.MAX_FRAME_BYTES:,} bytes"
        )
    return storage


def inferred_storage(spec: ArraySpec, may_share: bool = False) -> Storage:
    """Returns the storage that a numeric leaf's shape and size suggest."""
    shape = spec.shape
    if not _is_large(spec):
        return Storage(SHARED if may_share and spec.nbytes > _WIDEST_INFERRED_COLUMN else COLUMN)
    if len(shape) < 3:
        return Storage(WHOLE)
    # Four axes are a stack of colour images, unless the first two look like an image's.
    stacks_colour_images = len(shape) > 3 and shape[0] < shape[1]
    axis = 0 if stacks_colour_images or shape[0] < shape[-1] else len(shape) - 1
    slice_bytes = spec.nbytes // shape[axis]
    if shape[axis] > _DEEPEST_INFERRED_STACK or slice_bytes < _SMALLEST_FRAME:
        return Storage(WHOLE)
    may_be_colour = len(shape) == 3 and shape[axis] % COLOURS == 0
    if may_be_colour and COLOURS * slice_bytes <= limits.MAX_FRAME_BYTES:
        return Storage(axis, COLOURS, detects_colour=True)
    return Storage(axis)


def _string_storage(path: str, spec: ArraySpec, choice: LeafChoice | None) -> Storage:
    if choice not in (None, STRINGS):
        raise InvalidArgumentError(
            f"{named(path)} holds strings, which are each kept once; frames cannot make it "
            f"{choice!r}"
        )
    name = f"the number of strings in {named(path)}"
    limits.whole_number(name, math.prod(spec.shape), 1, limits.MAX_STRINGS)
    return Storage(STRINGS)


def _stack_storage(path: str, spec: ArraySpec, choice: Any) -> Storage:
    """Checks a choice that should be an axis, or a pair of an axis and a number of channels."""
    is_pair = isinstance(choice, tuple | list) and len(choice) == 2
    axis, channels = choice if is_pair else (choice, 1)
    rank = len(spec.shape)
    if isinstance(axis, bool) or axis not in range(-rank, rank):
        raise InvalidArgumentError(
            f"frames for {named(path)} must be {WHOLE!r}, {SHARED!r}, {COLUMN!r}, an axis of "
            f"{spec.shape} or a pair (axis, channels); got {choice!r}"
        )
    axis = int(axis) % rank
    name = f"the channels in frames for {named(path)}"
    channels = limits.whole_number(name, channels, 1, limits.MAX_CHANNELS)
    if spec.shape[axis] % channels:
        raise InvalidArgumentError(
            f"{name} must divide {spec.shape[axis]}, the length of axis {axis} of {spec.shape}; "
            f"got {channels}"
        )
    return Storage(axis, channels)


def _is_large(spec: ArraySpec) -> bool:
    return spec.nbytes >= (_SMALLEST_IMAGE if len(spec.shape) > 1 else _SMALLEST_FLAT_IMAGE)
