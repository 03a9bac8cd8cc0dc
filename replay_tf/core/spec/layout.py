"""Where each leaf of a data spec is kept: in the frame store, or as a column of the row."""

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
    choices_in,
    inferred_storage,
    may_be_colour,
    storage_of,
)

PRIORITY_BYTES = 8


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One leaf. Unless it is a column, it is sampled as `count` slices of `frame_bytes`.

    Each slice has a slot, and is a frame, unless a step's slices are joined into images. A shared
    vector, and each of a leaf's strings, is a frame that is never compressed.
    """

    path: str
    spec: ArraySpec
    storage: int | str  # A stack axis, WHOLE, COLUMN, SHARED or STRINGS.
    channels: int  # How many slices make one image.
    is_judged: bool  # Each step's content decides whether they are joined. Otherwise they are.
    history: int | None  # How many frames of the past make up the sampled leaf.
    field: str  # Its name in the row dtype, if it is a column.
    first_slot: int

    @property
    def is_column(self) -> bool:
        return self.storage == COLUMN

    @property
    def holds_numbers(self) -> bool:
        """That kernels can read."""
        return self.is_column and self.spec.dtype.kind not in "cO"

    @property
    def is_compressed(self) -> bool:
        return self.storage not in (COLUMN, SHARED, STRINGS)

    @property
    def is_image(self) -> bool:
        return self.is_compressed and len(self.spec.shape) > 1

    @property
    def is_one_colour_image(self) -> bool:
        return self.added_frames == self.channels > 1

    @property
    def added_frames(self) -> int:
        if isinstance(self.storage, int):
            return self.spec.shape[self.storage]
        return math.prod(self.spec.shape) if self.storage == STRINGS else int(not self.is_column)

    @property
    def count(self) -> int:
        return self.added_frames * (self.history or 1)

    @property
    def added_slots(self) -> range:
        """Those that a step brings frames for. History fills the others."""
        depth = self.history or 1
        return range(self.first_slot + depth - 1, self.first_slot + self.count, depth)

    @property
    def frame_bytes(self) -> int:
        return STRING if self.storage == STRINGS else self.spec.nbytes // self.added_frames

    @property
    def piece_bytes(self) -> int:
        """How many bytes of one frame lie side by side in the sampled leaf."""
        if self.count == 1:
            return self.frame_bytes
        after = self.spec.shape[self.storage + 1 :] if isinstance(self.storage, int) else ()
        return math.prod(after) * self.spec.dtype.itemsize

    @property
    def most_channels(self) -> int:
        """That a stored step may have joined: it may come from a buffer with another `frames=`."""
        fitting = max(limits.MAX_FRAME_BYTES // self.frame_bytes, 1)
        return min(self.added_frames, limits.MAX_CHANNELS, fitting)

    @property
    def frames_argument(self) -> Any:
        """As `frames=` would say it outright, or None if the content decides."""
        if self.is_judged:
            return None
        return self.storage if self.channels == 1 else (self.storage, self.channels)

    def frame_spec(self, channels: int) -> ArraySpec:
        """Of a frame of so many slices, whose bytes are in the leaf's own order."""
        shape = list(self.spec.shape)
        if isinstance(self.storage, int):
            shape[self.storage : self.storage + 1] = [channels] if channels > 1 else []
        return ArraySpec(tuple(shape), self.spec.dtype)

    @property
    def sampled_spec(self) -> ArraySpec:
        if self.history is None:
            return self.spec
        return ArraySpec((*self.spec.shape, self.history), self.spec.dtype)


class Layout:
    """A checked data spec, and the row that holds one step of it."""

    def __init__(self, data_spec: Any, frames: Any = None, history: Any = None) -> None:
        given: list = []
        self.data_spec = data_spec
        self.nest = Nest.of(data_spec, given)
        if not given:
            raise InvalidArgumentError(f"data_spec has no leaves: {data_spec!r}")
        self.history = None
        if history is not None:
            self.history = limits.whole_number("history", history, 1, limits.MAX_STACK)
        paths = self.nest.paths()
        if len(set(paths)) < len(paths):
            raise InvalidArgumentError(f"two leaves of data_spec have the same path: {paths}")
        observed = self.nest.children.get("observation")
        with_history = set(observed.paths() if observed and self.history else ())
        choices = choices_in(frames, paths)
        summed = (self.nest.children.get(field) for field in ("reward", "discount"))
        in_rows = {path for nest in summed if nest for path in nest.paths()}
        self.leaves: list[Leaf] = []
        self.slots, self._longest_string = 0, limits.MAX_STRING_BYTES
        for number, (path, leaf) in enumerate(zip(paths, given)):
            spec = spec_of(path, leaf)
            depth = self.history if path in with_history else None
            storage = storage_of(path, spec, choices.get(path), frames, depth, path in in_rows)
            self.leaves.append(Leaf(path, spec, *storage, depth, f"f{number}", self.slots))
            self.slots += self.leaves[-1].count
        self.step_bytes = sum(leaf.spec.nbytes for leaf in self.leaves)
        self.sampled_bytes = sum(leaf.sampled_spec.nbytes for leaf in self.leaves)
        self.check_add_size(1)
        self.frame_leaves = [leaf for leaf in self.leaves if not leaf.is_column]
        self.compressed = [leaf for leaf in self.leaves if leaf.is_compressed]
        self.added_slots = [slot for leaf in self.frame_leaves for slot in leaf.added_slots]
        self.columns = [leaf for leaf in self.leaves if leaf.is_column]
        self.offsets: dict[str, int] = {}
        self.row_bytes = IDS_OFFSET + 4 * self.slots
        for leaf in self.columns:
            self.offsets[leaf.path] = self.row_bytes
            self.row_bytes += leaf.spec.nbytes
        if self.history:
            self.require("history", "step_type", "observation")

    def row_dtype(self, with_priority: bool) -> np.dtype:
        """The columns of a row, which may have a priority after them."""
        return np.dtype(
            {
                "names": [leaf.field for leaf in self.columns],
                "formats": [  # Strings are a column only if the shape holds none.
                    (np.uint8 if leaf.spec.is_string else leaf.spec.dtype, leaf.spec.shape)
                    for leaf in self.columns
                ],
                "offsets": list(self.offsets.values()),
                "itemsize": self.row_bytes + PRIORITY_BYTES * with_priority,
            }
        )

    def slot_sizes(self) -> np.ndarray:
        sizes = [leaf.frame_bytes for leaf in self.frame_leaves for _ in range(leaf.count)]
        return np.array(sizes, np.int64)

    def slot_ranges(self) -> np.ndarray:
        """The frame leaves as kernels take them."""
        ranges = [
            (leaf.first_slot, leaf.count, leaf.frame_bytes, leaf.most_channels)
            for leaf in self.frame_leaves
        ]
        return np.array(ranges, SLOT_RANGE)

    def frame_specs(self) -> list[ArraySpec]:
        """Every kind of frame that an add may compress. A snapshot may bring others."""
        specs = (
            leaf.frame_spec(channels)
            for leaf in self.compressed
            for channels in [1] * leaf.is_judged + [leaf.channels]
        )
        return list(dict.fromkeys(specs))

    def sizes_at_once(self) -> set[int]:
        """Frames' sizes, for budgets: a leaf has one at a time, and this takes the larger."""
        return {leaf.frame_bytes * leaf.channels for leaf in self.compressed}

    def under(self, field: str) -> list[Leaf]:
        """The leaves of one top-level field."""
        paths = set(self.nest.children[field].paths() if field in self.nest.children else ())
        return [leaf for leaf in self.leaves if leaf.path in paths]

    def scalar(self, field: str) -> Leaf | None:
        """A top-level episode field, if it is there and is one number of a fitting dtype."""
        leaves = self.under(field)
        if len(leaves) != 1 or leaves[0].path != field or not leaves[0].is_column:
            return None
        spec = leaves[0].spec
        fits = spec.dtype.kind in "iu" if field.endswith("step_type") else spec.dtype.kind != "c"
        return leaves[0] if fits and math.prod(spec.shape) == 1 else None

    def numbers(self, leaf: Leaf) -> np.ndarray:
        """A column's numbers as kernels take them, in the leaf's shape."""
        dtype = leaf.spec.dtype
        found = np.empty(leaf.spec.shape, numbers.NUMBER)
        found["size"] = dtype.itemsize
        places = np.arange(found.size).reshape(found.shape)
        found["offset"] = self.offsets[leaf.path] + dtype.itemsize * places
        if is_float(dtype):
            found["kind"] = numbers.kind_of_float(dtype)
        else:
            found["kind"] = numbers.SIGNED if dtype.kind == "i" else numbers.UNSIGNED
        return found

    def moves(self, sources: "Layout", pairs: list[tuple[Leaf, Leaf]]) -> np.ndarray:
        """For kernels that copy leaves of `sources` to leaves here that are stored alike."""
        moves = []
        for source, target in pairs:
            if target.is_column:
                offsets = sources.offsets[source.path], self.offsets[target.path]
                moves.append((*offsets, target.spec.nbytes, True))
                continue
            length = target.history or target.count  # Each string has a history of its own.
            for at in range(0, target.count, length):
                moves.append((source.first_slot + at, target.first_slot + at, length, False))
        return np.array(moves, MOVE)

    def discounts(self) -> list[Leaf]:
        """The leaves of the field 'discount', if they are real columns of one dtype."""
        leaves = self.under("discount")
        fits = all(leaf.holds_numbers and leaf.spec.nbytes for leaf in leaves)
        return leaves if fits and len({leaf.spec.dtype for leaf in leaves}) == 1 else []

    def require(self, user: str, *fields: str) -> None:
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
        """So that those of one step take no more."""
        count = sum(leaf.added_frames for leaf in self.leaves if leaf.spec.is_string)
        self._longest_string = min(limits.MAX_STRING_BYTES, step_bytes // max(count, 1))

    def check_lengths(self, leaf: Leaf, values: np.ndarray) -> None:
        """For values that have been cast to the leaf's dtype."""
        length = max(map(len, values.flat), default=0) if leaf.spec.is_string else 0
        if length > (most := self._longest_string):
            why = " for this buffer's spec, streams and max_bytes" * (
                most < limits.MAX_STRING_BYTES
            )
            raise InvalidStepError(
                f"{named(leaf.path)} has a string of {length:,} bytes; the limit{why} is {most:,}"
            )

    def frames_argument(self) -> dict[str, Any]:
        """The value of `frames=` that gives this layout."""
        return {leaf.path: leaf.frames_argument for leaf in self.leaves}

    def to_dict(self) -> dict[str, Any]:
        return {
            "spec": self.nest.to_dict(leaf.spec.to_dict() for leaf in self.leaves),
            "frames": {leaf.path: leaf.storage for leaf in self.leaves},
            "channels": {
                leaf.path: leaf.channels
                for leaf in self.leaves
                if isinstance(leaf.storage, int) and not leaf.is_judged
            },
            "history": self.history,
        }

    @classmethod
    def from_dict(cls, description: Any, *, known: bool = False) -> "Layout":
        """With `known`, TF-Agents' classes come back as themselves, which loads TensorFlow."""
        spec = nests.rebuilt(description["spec"], ArraySpec.from_dict, known=known)
        frames, history = dict(description["frames"]), description["history"]
        said = dict(description.get("channels", {}))  # Format 1 has none: the content decides.
        for leaf in cls(spec, frames, history).leaves:
            if leaf.path in said:
                frames[leaf.path] = leaf.storage, said[leaf.path]
            elif may_be_colour(leaf.spec) and leaf.storage == inferred_storage(leaf.spec):
                frames[leaf.path] = None
        return cls(spec, frames, history)


def return_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of a discounted sum of values of `dtype`."""
    return dtype if is_float(dtype) else np.dtype(np.float32)
