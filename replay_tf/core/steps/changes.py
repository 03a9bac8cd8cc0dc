"""Checks new values for stored steps, and stages them as an add would."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError, nearest
from replay_tf.core.spec.arrays import as_values, cast_to
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import Nest, named
from replay_tf.core.steps.colour import ColourDetector
from replay_tf.core.steps.staging import Frames, Stage

_LARGEST_KEPT = 1 << 25  # Bytes of values whose stage serves the next update too.


class StagedChange(NamedTuple):
    leaves: tuple[Leaf, ...]
    moves: np.ndarray  # MOVE [leaf]
    rows: np.ndarray  # uint8 [key, byte], with these leaves alone.
    frames: Frames


class Changes:
    """For one layout. Only `staged` is not thread-safe."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._leaves = {leaf.path: leaf for leaf in layout.leaves}
        self._parts = {part.path: part for part in layout.nest.descendants()}
        self._fixed = {*layout.under("step_type"), *layout.under("next_step_type")}
        self._latest: tuple[Any, Stage, np.ndarray] | None = None

    def by_leaf(self, values: Any) -> dict[Leaf, Any]:
        """From a dict by path, in which a path may also name a nest of leaves."""
        if not isinstance(values, Mapping) or not values:
            raise InvalidArgumentError(
                f'update takes a dict such as {{"policy_info/state": values}}; got {values!r:.80}'
            )
        found: dict[Leaf, Any] = {}
        for path, value in self._flattened(values, ""):
            leaf = self._leaves[path]
            if leaf in found:
                raise InvalidArgumentError(f"update names {named(path)} twice")
            if leaf in self._fixed or leaf.history:
                why = "it has history" if leaf.history else "episodes are told apart by it"
                raise InvalidArgumentError(f"{named(path)} cannot be updated: {why}")
            found[leaf] = value
        return found

    def staged(self, arrays: dict[Leaf, np.ndarray], count: int) -> StagedChange:
        """For what `checked_values` gave. It is valid until the next call."""
        leaves = tuple(arrays)
        if self._latest and self._latest[0] == (leaves, count):
            _, stage, moves = self._latest
        else:
            storage = {str(at): leaf.frames_argument for at, leaf in enumerate(leaves)}
            own = Layout([leaf.spec for leaf in leaves], storage)
            stage = Stage(own, count, ColourDetector(own, count))
            moves = self._layout.moves(own, list(zip(own.leaves, leaves)))
            is_small = count * own.step_bytes <= _LARGEST_KEPT
            self._latest = ((leaves, count), stage, moves) if is_small else None
        return StagedChange(leaves, moves, stage.rows[:, 0], stage.fill(list(arrays.values())))

    def _flattened(self, values: Mapping, prefix: str) -> list[tuple[str, Any]]:
        pairs = []
        for key, value in values.items():
            part: Nest | None = self._parts.get(path := f"{prefix}{key}")
            if part is None:
                raise InvalidArgumentError(
                    f"update names {path!r}, which is not in data_spec; "
                    f"did you mean {nearest(path, self._parts)!r}?"
                )
            if isinstance(value, Mapping) and not part.is_leaf:
                pairs += self._flattened(value, f"{path}/" if path else "")
            else:
                pairs += zip(part.paths(), part.flatten(value))
        return pairs


def check_shape(leaf: Leaf, shape: tuple, keys_shape: tuple) -> None:
    if shape != (expected := (*keys_shape, *leaf.spec.shape)):
        raise InvalidStepError(
            f"for keys of shape {keys_shape}, {named(leaf.path)} must have shape {expected}; "
            f"got {shape}"
        )


def checked_values(
    values: dict[Leaf, Any], keys_shape: tuple, layouts: list[Layout]
) -> dict[Leaf, np.ndarray]:
    """Each as [key, ...] in its leaf's dtype, for buffers of any of these layouts."""
    count, arrays = math.prod(keys_shape), {}
    if (size := count * sum(leaf.spec.nbytes for leaf in values)) > limits.MAX_ADD_BYTES:
        raise InvalidArgumentError(
            f"this update takes {size:,} bytes; the limit is {limits.MAX_ADD_BYTES:,}"
        )
    for leaf, value in values.items():
        array = as_values(leaf.path, leaf.spec, value)
        check_shape(leaf, array.shape, keys_shape)
        array = cast_to(leaf.path, leaf.spec, array, leaf.is_image)
        for layout in layouts:
            layout.check_lengths(leaf, array)
        arrays[leaf] = array.reshape(count, *leaf.spec.shape)
    return arrays
