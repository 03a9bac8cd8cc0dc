"""Stores steps and their frames together, within a capacity and a memory budget."""

import copy
from collections.abc import Sequence

import numpy as np

from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.codecs.dictionaries import largest_dictionary_bytes
from replay_tf.core.codecs.encoder import encoder_for
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.frames import frame_index
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.frames.pages import LARGEST_PAGE, PageAllocator
from replay_tf.core.snapshots.saving import damaged
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.steps import store_kernels
from replay_tf.core.steps.changes import StagedChange
from replay_tf.core.steps.rows import count_references
from replay_tf.core.steps.staging import EncodedSteps, StagedSteps, frame_ids_in
from replay_tf.core.steps.step_table import StepTable

# The fractions of `max_bytes` that some things may take.
_FOR_A_PAGE = 1 / 64  # One page, or one block of every stream.
_FOR_DICTIONARIES = 3 / 16  # Those that are being written. A snapshot's may take as much again.
_FOR_ACTORS_DICTIONARIES = 1 / 16
_FRAMES_PER_BYTE = 1 / 32  # No budget holds more, since each has an entry in the index.
_EVICTION_MARGIN = 1 / 32  # Evicting aims this far below the budget, so that it is seldom needed.
_MOST_UNUSED_INDEX = 3 / 64  # As a fraction of the memory in use.
_MOST_IN_A_CHUNK = 1 << 16  # Frames that arrive before those that they replace are evicted.


class StepStore:
    """A `StepTable` of rows, and the `FrameStore` that they refer to. It is not thread-safe.

    Each stream keeps up to `capacity` steps. `max_bytes` only sizes pages and dictionaries here:
    the owner measures the store, and calls `evict_to_fit`.
    """

    def __init__(
        self,
        layout: Layout,
        streams: int,
        capacity: int,
        max_bytes: int | None,
        prioritized: bool,
        codecs: CodecChoice,
        allocator: PageAllocator,
    ) -> None:
        def capped(wanted: int, fraction: float) -> int:
            return min(wanted, int(max_bytes * fraction)) if max_bytes else wanted

        self._layout = layout
        self.needs_compacting = False  # It has grown since it last looked for dead space.
        encoder = encoder_for(
            layout, codecs, int(max_bytes * _FOR_DICTIONARIES) if max_bytes else None
        )
        largest_page = capped(LARGEST_PAGE, _FOR_A_PAGE)
        most_frames = streams * (capacity + 1) * layout.slots + _MOST_IN_A_CHUNK
        self.frames = FrameStore(
            encoder, allocator, largest_page, capped(most_frames, _FRAMES_PER_BYTE)
        )
        self.steps = StepTable(layout, streams, capacity, prioritized, largest_page)
        # Each stream's actor writes dictionaries of its own, for which a small budget has no room.
        needed = streams * sum(map(largest_dictionary_bytes, layout.largest_frame_sizes()))
        self._takes_actors_dictionaries = capped(needed, _FOR_ACTORS_DICTIONARIES) == needed

    def bytes_used(self) -> int:
        return self.frames.bytes_used() + self.steps.bytes_used()

    def frozen(self) -> "StepStore":
        """Returns a store, only for reading, that keeps what this one holds now."""
        frozen = copy.copy(self)
        frozen.steps = self.steps.frozen()
        frozen.frames = self.frames.frozen()
        return frozen

    def adopt(self, stream: np.ndarray, steps: EncodedSteps, count: int) -> StagedSteps:
        """Stages the first `count` of an actor's steps, with the frames that they use."""
        rows = steps.rows[None, :count].copy()
        slots = frame_ids_in(rows, self._layout)
        used, renumbered = np.unique(slots[slots >= 0], return_inverse=True)
        slots[slots >= 0] = renumbered
        digests = steps.digests[used]
        frames = self.frames.adopt(digests, steps.frames.at(used), self._takes_actors_dictionaries)
        return StagedSteps(stream, rows, digests, frames.payload_refs, frames.owners)

    def append(self, steps: StagedSteps) -> np.ndarray:
        """Stores steps, all or none, and returns their keys: stream by stream, oldest first."""
        times = steps.rows.shape[1]
        keys = np.empty(len(steps.streams) * times, np.int64)
        has_reserved = False
        while not store_kernels.commit(
            self.steps.rows[:],  # A slice of a named tuple is a plain one.
            self.frames.index[:],
            steps.streams,
            steps.rows,
            steps.digests,
            steps.payload_refs,
            keys,
        ):
            assert not has_reserved, "room was reserved"
            self.frames.reserve(steps.payload_refs)
            self.steps.reserve(steps.streams, times)
            self.needs_compacting = has_reserved = True
        return keys

    def rewrite(self, keys: np.ndarray, change: StagedChange) -> None:
        """Gives stored steps new leaves, all or none."""
        self.steps.unshare(keys)
        has_reserved = False
        while not store_kernels.rewrite(
            self.steps.rows[:],
            self.frames.index[:],
            keys,
            change.moves,
            change.rows,
            change.frames.digests,
            change.frames.payload_refs,
            np.empty(len(change.frames.digests), np.int32),
        ):
            assert not has_reserved, "room was reserved"
            self.frames.reserve(change.frames.payload_refs)
            self.needs_compacting = has_reserved = True

    def compact(self, *, thoroughly: bool = False) -> None:
        """Frees dead space. `thoroughly`, it frees more of it, and shrinks the frame index too."""
        self.needs_compacting = False
        self.steps.compact(thoroughly=thoroughly)
        self.frames.compact(thoroughly=thoroughly)
        if thoroughly and (
            frame_index.reclaimable_bytes(self.frames.index)
            > self.bytes_used() * _MOST_UNUSED_INDEX
        ):
            self.steps.unshare()
            new_ids = np.empty(len(self.frames.identities), np.int32)
            store_kernels.renumber_frames(self.steps.rows, self.frames.index, new_ids)
            self.frames.shrink_index()

    def keep_newest(self, steps: int) -> None:
        """Evicts all but so many steps of each stream, and frees their memory."""
        store_kernels.evict(self.steps.rows, self.frames.index, steps)
        self.compact(thoroughly=True)

    def evict_to_fit(self, used: int, budget: int, inherited: Sequence[Dictionary]) -> bool:
        """Frees some memory, to get from `used` bytes nearer to the budget, and tells if it could.

        It evicts up to half of the steps, or else drops one of the `inherited` dictionaries. Those
        came with a snapshot, and may have been made for a larger budget.
        """
        users = {
            dictionary: count
            for dictionary, count, _ in self.frames.closed_dictionaries()
            if dictionary in inherited
        }
        excess = sum(dictionary.nbytes for dictionary in users) - budget * _FOR_DICTIONARIES
        longest = int(self.steps.lengths().max())
        # Dictionaries go only once the steps are few, since all their frames are encoded anew.
        if excess > 0 and (used - excess <= 2 * budget or longest <= 1):
            self.frames.retire(min(users, key=lambda one: users[one] / one.nbytes))
            self.compact(thoroughly=True)
        elif longest > 1:
            kept_fraction = max(budget / used - _EVICTION_MARGIN, 0.5)
            self.keep_newest(max(int(longest * kept_fraction), 1))
        return excess > 0 or longest > 1

    def strings_of(self, leaf: Leaf) -> tuple[Payloads, np.ndarray]:
        """Returns a leaf's distinct strings, and how often the stored steps have each."""
        counts = np.zeros(len(self.frames.identities), np.int64)
        for rows in self.steps.read_later():
            np.add.at(counts, frame_ids_in(rows, self._layout)[:, leaf.added_slots], 1)
        return self.frames.payloads_of(np.flatnonzero(counts)), counts[counts > 0]

    def verify(self) -> None:
        """Checks a snapshot's rows and frames against each other, which completes their reading."""
        references, sizes = self._count_references()
        self.frames.verify(references, sizes)

    def _count_references(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each frame's reference count and its size, as the rows have them."""
        references, sizes = np.zeros((2, len(self.frames.identities)), np.int64)
        if not count_references(self.steps.rows, self._layout.slot_ranges(), references, sizes):
            raise damaged("a step is malformed")
        return references, sizes
