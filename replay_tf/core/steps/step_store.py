"""Steps and their frames together, within a capacity and a memory budget."""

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
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps import rows as kernels
from replay_tf.core.steps.changes import StagedChange
from replay_tf.core.steps.rewriting import rewrite
from replay_tf.core.steps.staging import EncodedSteps, StagedSteps, frame_ids_in
from replay_tf.core.steps.step_table import StepTable

_BUDGET_SHARES = 64  # A page, and a block for every stream, each take at most one share.
_DICTIONARY_SHARES = (
    12  # For the dictionaries that are being written, and as many for a snapshot's.
)
_ACTORS_DICTIONARY_SHARES = 4
_SPARE_INDEX_SHARES = 3
_MOST_IN_A_CHUNK = 1 << 16  # Frames that arrive before those that they replace are evicted.


class StepStore:
    """Not thread-safe. Its `capacity` is that of one stream."""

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
        def share(most: int, shares: float = 1) -> int:
            return min(most, int(max_bytes * shares / _BUDGET_SHARES)) if max_bytes else most

        self._layout = layout
        self.needs_compacting = False  # It has grown since it last looked for dead space.
        encoder = encoder_for(layout, codecs, max_bytes and share(max_bytes, _DICTIONARY_SHARES))
        most_frames = streams * (capacity + 1) * layout.slots + _MOST_IN_A_CHUNK
        self.frames = FrameStore(encoder, allocator, share(LARGEST_PAGE), share(most_frames, 2))
        self.steps = StepTable(layout, streams, capacity, prioritized, share(LARGEST_PAGE))
        # Each stream's actor writes dictionaries of its own, for which a small budget has no room.
        needed = streams * sum(map(largest_dictionary_bytes, layout.sizes_at_once()))
        self._takes_actors_dictionaries = share(needed, _ACTORS_DICTIONARY_SHARES) == needed

    def bytes_used(self) -> int:
        return self.frames.bytes_used() + self.steps.bytes_used()

    def tables(self) -> tuple:
        """The `Rows` and the `Index`, for a kernel that works on both."""
        return self.steps.rows[:], self.frames.index[:]

    def frozen(self) -> "StepStore":
        """Returns a store, only for reading, that keeps what this one holds now."""
        frozen = copy.copy(self)
        frozen.steps, frozen.frames = self.steps.frozen(), self.frames.frozen()
        return frozen

    def adopt(self, stream: np.ndarray, steps: EncodedSteps, count: int) -> StagedSteps:
        """Stages the first `count` of an actor's steps, with the frames that they use."""
        rows = steps.rows[None, :count].copy()
        ids = frame_ids_in(rows, self._layout)
        used, ids[ids >= 0] = np.unique(ids[ids >= 0], return_inverse=True)
        digests = steps.digests[used]
        frames = self.frames.adopt(digests, steps.frames.at(used), self._takes_actors_dictionaries)
        return StagedSteps(stream, rows, digests, frames.payload_refs, frames.owners)

    def append(self, steps: StagedSteps) -> np.ndarray:
        """Stores steps, all or none, and returns their keys: stream by stream, oldest first."""
        streams, rows, digests, payload_refs, _ = steps
        times = rows.shape[1]
        keys = np.empty(len(streams) * times, np.int64)
        if not kernels.commit(self.tables(), streams, rows, digests, payload_refs, keys):
            self.frames.reserve(payload_refs)
            self.steps.reserve(streams, times)
            self.needs_compacting = True
            is_stored = kernels.commit(self.tables(), streams, rows, digests, payload_refs, keys)
            assert is_stored, "room was reserved"
        return keys

    def rewrite(self, keys: np.ndarray, change: StagedChange) -> None:
        """Gives stored steps new leaves, all or none."""
        self.steps.unshare(keys)
        frames = change.frames
        scratch = np.empty(len(frames.digests), np.int32)
        arguments = keys, change.moves, change.rows, frames.digests, frames.payload_refs, scratch
        if not rewrite(self.tables(), *arguments):
            self.frames.reserve(frames.payload_refs)
            self.needs_compacting = True
            is_stored = rewrite(self.tables(), *arguments)
            assert is_stored, "room was reserved"

    def compact(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space and, `thoroughly`, the index's spare room."""
        self.needs_compacting = False
        self.steps.compact(thoroughly=thoroughly)
        self.frames.compact(thoroughly=thoroughly)
        if thoroughly and (
            frame_index.spare_bytes(self.frames.index)
            > self.bytes_used() * _SPARE_INDEX_SHARES / _BUDGET_SHARES
        ):
            self.steps.unshare()
            numbers = np.empty(len(self.frames.identities), np.int32)
            kernels.renumber_frames(self.steps.rows, self.frames.index, numbers)
            self.frames.shrink_index()

    def keep_newest(self, steps: int) -> None:
        """Of each stream."""
        kernels.evict(self.steps.rows, self.frames.index, steps)
        self.compact(thoroughly=True)

    def evict_to_fit(self, used: int, budget: int, inherited: Sequence[Dictionary]) -> bool:
        """Takes one step from `used` bytes towards the budget. Returns whether there was one.

        `inherited` are the dictionaries of a snapshot, which may have been made for a larger budget.
        """
        users = {
            dictionary: count
            for dictionary, count, _ in self.frames.closed_dictionaries()
            if dictionary in inherited
        }
        excess = (
            sum(dictionary.nbytes for dictionary in users)
            - budget * _DICTIONARY_SHARES / _BUDGET_SHARES
        )
        longest = int(self.steps.lengths().max())
        # Dictionaries go once the steps are few enough, since every frame of theirs is encoded anew.
        if excess > 0 and (used - excess <= 2 * budget or longest <= 1):
            self.frames.retire(
                min(users, key=lambda dictionary: users[dictionary] / dictionary.nbytes)
            )
            self.compact(thoroughly=True)
        elif longest > 1:
            share = budget / used - 2 / _BUDGET_SHARES
            self.keep_newest(max(int(longest * max(share, 0.5)), 1))
        return excess > 0 or longest > 1

    def strings_of(self, leaf: Leaf) -> tuple[Payloads, np.ndarray]:
        """Each that the leaf's steps were added with, and how often."""
        counts = np.zeros(len(self.frames.identities), np.int64)
        for rows in self.steps.read_later():
            np.add.at(counts, frame_ids_in(rows, self._layout)[:, leaf.added_slots], 1)
        return self.frames.payloads_of(np.flatnonzero(counts)), counts[counts > 0]

    def verify(self) -> None:
        """Completes the reading of a snapshot's rows and frames."""
        self.frames.verify(*self._count_references())

    def check_invariants(self) -> None:
        lengths = self.steps.lengths()
        assert ((0 <= lengths) & (lengths <= self.steps.rows.capacity)).all(), "a wrong length"
        self.frames.check_invariants(self._count_references()[0])
        self.steps.check_invariants()
        total = priority_sum.value_of(self.steps.rows.priority_sum)
        assert np.isclose(total, self.steps.priorities().sum(), 1e-9, 0), "a wrong priority sum"

    def _count_references(self) -> np.ndarray:
        """By the rows: each frame id's reference count, and each one's size."""
        counted = np.zeros((2, len(self.frames.identities)), np.int64)
        if not kernels.count_references(self.steps.rows, self._layout.slot_ranges(), *counted):
            raise damaged("a step is malformed")
        return counted
