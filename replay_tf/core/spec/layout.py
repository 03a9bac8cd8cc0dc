"""Says where each leaf of a data spec is kept: in the frame store, or as a column of the row.

A row has a byte of flags, then the slots, and then the columns. A *column* is a small leaf's own
bytes. A *slot* holds the id of a frame, and each other leaf has one for every slice of its stack.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec import nests, numbers
from replay_tf.core.spec.arrays import ArraySpec, is_float, spec_of
from replay_tf.core.spec.nests import Nest, named
from replay_tf.core.spec.row_format import IDS_OFFSET, MOVE, SLOT_RANGE, STRING
from replay_tf.core.spec.storage import (
    COLUMN,
    SHARED,
    STRINGS,
    FramesLike,
    LeafChoice,
    check_frames_paths,
    inferred_storage,
    storage_of,
)

PRIORITY_BYTES = 8


@dataclasses.dataclass(unsafe_hash=True)  # Nothing changes a leaf once it is made.
class Leaf:
    """One array of a step, and how it is stored.

    Unless it is a column, it is sampled as `count` slices of `frame_bytes`, each with a slot. A
    slice is a frame, except that the `channels` slices of a colour image are one frame together.
    A shared vector, and each of a leaf's strings, is a frame that is never compressed.
    """

    path: str
    spec: ArraySpec
    storage: int | str  # A stack axis, WHOLE, COLUMN, SHARED or STRINGS.
    channels: int  # How many slices make one image.
    detects_colour: (
        bool  # Each add detects whether the slices are colours, or grey frames after all.
    )
    history: int | None  # How many consecutive steps' frames make up the sampled leaf.
    first_slot: int

    def __post_init__(self) -> None:
        shape, dtype = self.spec.shape, self.spec.dtype
        self.is_column = self.storage == COLUMN
        self.holds_numbers = self.is_column and dtype.kind not in "cO"  # Kernels can read those.
        self.is_compressed = self.storage not in (COLUMN, SHARED, STRINGS)
        self.is_image = self.is_compressed and len(shape) > 1
        self.sampled_spec = ArraySpec((*shape, self.history), dtype) if self.history else self.spec

        # An added step brings so many slices, or strings. With history, earlier steps give more.
        self.added_slices = 0 if self.is_column else 1
        inner_shape: tuple[int, ...] = ()
        if isinstance(self.storage, int):
            self.added_slices = shape[self.storage]
            inner_shape = shape[self.storage + 1 :]
        elif self.storage == STRINGS:
            self.added_slices = math.prod(shape)
        depth = self.history or 1
        self.count = self.added_slices * depth
        self.added_slots = range(self.first_slot + depth - 1, self.first_slot + self.count, depth)

        slice_bytes = self.spec.nbytes // max(self.added_slices, 1)
        self.frame_bytes = STRING if self.storage == STRINGS else slice_bytes
        # So many bytes of one slice lie side by side in the sampled leaf.
        self.piece_bytes = (
            self.frame_bytes if self.count == 1 else math.prod(inner_shape) * dtype.itemsize
        )

    @property
    def most_channels(self) -> int:
        """Returns the most slices in a stored frame, which another `frames=` may have made."""
        fitting = max(limits.MAX_FRAME_BYTES // self.frame_bytes, 1)
        return min(self.added_slices, limits.MAX_CHANNELS, fitting)

    @property
    def frames_argument(self) -> LeafChoice | None:
        """Returns the choice in `frames=` that stores a leaf like this one."""
        if isinstance(self.storage, int) and self.channels > 1:
            return None if self.detects_colour else (self.storage, self.channels)
        return self.storage

    def frame_spec(self, channels: int) -> ArraySpec:
        """Returns the spec of a frame of so many slices, with its axes in the leaf's order."""
        shape = list(self.spec.shape)
        if isinstance(self.storage, int):
            shape[self.storage : self.storage + 1] = [channels] if channels > 1 else []
        return ArraySpec(shape, self.spec.dtype)


class Layout:
    """A checked data spec, and the format of the row that holds one step of it."""

    def __init__(
        self, data_spec: Any, frames: FramesLike | None = None, history: int | None = None
    ) -> None:
        specs: list = []
        self.data_spec = data_spec
        self.nest = Nest.of(data_spec, specs)
        if not specs:
            raise InvalidArgumentError(f"data_spec has no leaves: {data_spec!r}")
        if history is not None:
            history = limits.whole_number("history", history, 1, limits.MAX_STACK)
        self.history = history
        self.leaves = self._leaves_of(specs, frames)
        self.frame_leaves = [leaf for leaf in self.leaves if not leaf.is_column]
        self.compressed = [leaf for leaf in self.leaves if leaf.is_compressed]
        self.step_bytes = sum(leaf.spec.nbytes for leaf in self.leaves)
        self.sampled_bytes = sum(leaf.sampled_spec.nbytes for leaf in self.leaves)
        self.check_add_size(1)
        self._longest_string = limits.MAX_STRING_BYTES

        self.slots = sum(leaf.count for leaf in self.leaves)
        self.added_slots = [slot for leaf in self.leaves for slot in leaf.added_slots]
        self.offsets: dict[str, int] = {}  # Where each column starts in a row, by its path.
        self.row_bytes = IDS_OFFSET + 4 * self.slots
        for leaf in (leaf for leaf in self.leaves if leaf.is_column):
            self.offsets[leaf.path] = self.row_bytes
            self.row_bytes += leaf.spec.nbytes
        if history:
            self.require("history", "step_type", "observation")

    def bytes_of(self, leaf: Leaf) -> slice:
        """Returns the bytes of a row that hold a leaf's column, or else its slots."""
        start = self.offsets[leaf.path] if leaf.is_column else IDS_OFFSET + 4 * leaf.first_slot
        return slice(start, start + (leaf.spec.nbytes if leaf.is_column else 4 * leaf.count))

    def column_in(self, rows: np.ndarray, leaf: Leaf) -> np.ndarray:
        """Returns a view of a numeric column of rows[row, byte], as [row, ...]."""
        values = rows[:, self.bytes_of(leaf)].view(leaf.spec.dtype)
        return values.reshape(len(rows), *leaf.spec.shape)

    def slot_sizes(self) -> np.ndarray:
        """Returns the size of the slice that each slot stands for."""
        sizes = [leaf.frame_bytes for leaf in self.frame_leaves for _ in range(leaf.count)]
        return np.array(sizes, np.int64)

    def slot_ranges(self) -> np.ndarray:
        """Returns a SLOT_RANGE for each leaf that has slots."""
        ranges = [
            (leaf.first_slot, leaf.count, leaf.frame_bytes, leaf.most_channels)
            for leaf in self.frame_leaves
        ]
        return np.array(ranges, SLOT_RANGE)

    def frame_specs(self) -> list[ArraySpec]:
        """Returns every kind of frame that an add may compress. A snapshot may bring others."""
        specs = (
            leaf.frame_spec(channels)
            for leaf in self.compressed
            for channels in ([1, leaf.channels] if leaf.detects_colour else [leaf.channels])
        )
        return list(dict.fromkeys(specs))

    def largest_frame_sizes(self) -> set[int]:
        """Returns the sizes of compressed frames, taking for colour every leaf that may be."""
        return {leaf.frame_bytes * leaf.channels for leaf in self.compressed}

    def under(self, field: str) -> list[Leaf]:
        """Returns the leaves of a top-level field, or none if the spec lacks it."""
        paths = self._paths_under(field)
        return [leaf for leaf in self.leaves if leaf.path in paths]

    def scalar(self, field: str) -> Leaf | None:
        """Returns a top-level field if it is one real number, or one integer for a step type."""
        leaves = self.under(field)
        if len(leaves) != 1 or leaves[0].path != field or not leaves[0].is_column:
            return None
        spec = leaves[0].spec
        fits = spec.dtype.kind in "iu" if field.endswith("step_type") else spec.dtype.kind != "c"
        return leaves[0] if fits and math.prod(spec.shape) == 1 else None

    def discounts(self) -> list[Leaf]:
        """Returns the leaves of the field 'discount', if they are real columns of one dtype."""
        leaves = self.under("discount")
        fits = all(leaf.holds_numbers and leaf.spec.nbytes for leaf in leaves)
        return leaves if fits and len({leaf.spec.dtype for leaf in leaves}) == 1 else []

    def numbers(self, leaf: Leaf) -> np.ndarray:
        """Returns a NUMBER for each element of a column, which tells kernels how to read it."""
        dtype = leaf.spec.dtype
        records = np.empty(leaf.spec.shape, numbers.NUMBER)
        elements = np.arange(records.size).reshape(records.shape)
        records["offset"] = self.offsets[leaf.path] + dtype.itemsize * elements
        records["size"] = dtype.itemsize
        integer_kind = numbers.SIGNED if dtype.kind == "i" else numbers.UNSIGNED
        records["kind"] = numbers.kind_of_float(dtype) if is_float(dtype) else integer_kind
        return records

    def moves(self, origin: "Layout", pairs: list[tuple[Leaf, Leaf]]) -> np.ndarray:
        """Returns MOVEs from each pair's leaf of `origin` to its leaf here, both stored alike."""
        moves = []
        for source, target in pairs:
            if target.is_column:
                offsets = origin.offsets[source.path], self.offsets[target.path]
                moves.append((*offsets, target.spec.nbytes, True))
                continue
            length = target.history or target.count  # Each string has a history of its own.
            for at in range(0, target.count, length):
                moves.append((source.first_slot + at, target.first_slot + at, length, False))
        return np.array(moves, MOVE)

    def require(self, user: str, *fields: str) -> None:
        """Raises unless the spec has these top-level fields. `user` names who needs them."""
        missing = [field for field in fields if field not in self.nest.children]
        if missing:
            raise InvalidArgumentError(
                f"{user} needs the fields {list(fields)} at the top of data_spec, "
                f"which lacks {missing}"
            )
        if "step_type" in fields and self.scalar("step_type") is None:
            raise InvalidArgumentError(f"{user} needs the field 'step_type' to be one integer")
        if "discount" in fields and not self.discounts():
            raise InvalidArgumentError(
                f"{user} needs the field 'discount' to hold a few real numbers of one dtype"
            )

    def check_add_size(self, streams: int) -> None:
        if streams * self.step_bytes > limits.MAX_ADD_BYTES:
            raise InvalidArgumentError(
                f"one step of {streams:,} stream(s) takes {streams * self.step_bytes:,} bytes; "
                f"the limit is {limits.MAX_ADD_BYTES:,}"
            )

    def limit_strings(self, step_bytes: int) -> None:
        """Limits the length of a string, so that all those of one step fit in `step_bytes`."""
        count = sum(leaf.added_slices for leaf in self.leaves if leaf.spec.is_string)
        self._longest_string = min(limits.MAX_STRING_BYTES, step_bytes // max(count, 1))

    def check_lengths(self, leaf: Leaf, values: np.ndarray) -> None:
        """Raises if a string is too long. The values must have been cast to the leaf's dtype."""
        length = max(map(len, values.flat), default=0) if leaf.spec.is_string else 0
        if length > self._longest_string:
            is_lowered = self._longest_string < limits.MAX_STRING_BYTES
            why = " for this buffer's spec, streams and max_bytes" if is_lowered else ""
            raise InvalidStepError(
                f"{named(leaf.path)} has a string of {length:,} bytes; "
                f"the limit{why} is {self._longest_string:,}"
            )

    def frames_argument(self) -> dict[str, LeafChoice | None]:
        """Returns the value of `frames=` that gives this layout."""
        return {leaf.path: leaf.frames_argument for leaf in self.leaves}

    def to_dict(self) -> dict[str, Any]:
        return {
            "spec": self.nest.to_dict(leaf.spec.to_dict() for leaf in self.leaves),
            "frames": {leaf.path: leaf.storage for leaf in self.leaves},
            "channels": {
                leaf.path: leaf.channels
                for leaf in self.leaves
                if isinstance(leaf.storage, int) and not leaf.detects_colour
            },
            "history": self.history,
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any], *, known: bool = False) -> "Layout":
        """Reads `to_dict`'s result. `known` restores TF-Agents' classes, and loads TensorFlow."""
        spec = nests.rebuilt(saved["spec"], ArraySpec.from_dict, known=known)
        frames = dict(saved["frames"])
        channels = dict(saved.get("channels", {}))  # Format 1 has none, so colour is detected.
        for leaf in cls(spec, frames, saved["history"]).leaves:
            inferred = inferred_storage(leaf.spec)
            if leaf.path in channels:
                frames[leaf.path] = leaf.storage, channels[leaf.path]
            elif inferred.detects_colour and leaf.storage == inferred.kind:
                frames[leaf.path] = None
        return cls(spec, frames, saved["history"])

    def _leaves_of(self, specs: list, frames: FramesLike | None) -> list[Leaf]:
        """Checks each leaf's spec, decides how it is stored, and gives it its slots."""
        paths = self.nest.paths()
        if len(set(paths)) < len(paths):
            raise InvalidArgumentError(f"two leaves of data_spec have the same path: {paths}")
        check_frames_paths(frames, paths)
        observed = self._paths_under("observation")
        summed = self._paths_under("reward") | self._paths_under("discount")
        leaves = []
        first_slot = 0
        for path, given in zip(paths, specs):
            spec = spec_of(path, given)
            history = self.history if path in observed else None
            kind, channels, detects_colour = storage_of(
                path, spec, frames, has_history=history is not None, is_summed=path in summed
            )
            leaves.append(Leaf(path, spec, kind, channels, detects_colour, history, first_slot))
            first_slot += leaves[-1].count
        return leaves

    def _paths_under(self, field: str) -> set[str]:
        return set(self.nest.children[field].paths() if field in self.nest.children else ())


def return_dtype(dtype: np.dtype) -> np.dtype:
    """Returns the dtype of a discounted sum of values of `dtype`."""
    return dtype if is_float(dtype) else np.dtype(np.float32)
