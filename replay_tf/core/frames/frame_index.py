"""Sizes the frame index. A large one must not stall an add as it grows."""

import contextlib
import secrets
from typing import Any

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.payload_refs import CODEC
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.index_kernels import IDENTITY, PAGE, PLACE, TOTALS, Index
from replay_tf.core.snapshots.saving import damaged

MOST_SET_ASIDE = 1 << 26
_ENTRY_BYTES = IDENTITY.itemsize + PLACE.itemsize
# Up to this many frames, an add can afford to copy the whole index, or to fill a new table.
_MOST_REBUILT = 1 << 18
_NO_TABLE = np.zeros(0, np.int32)
_SECRET = secrets.randbits(63) | 1


def salts(sizes: Any) -> np.ndarray:
    """What the digests of frames of these sizes are xored with, before they meet an index.

    No digest that an actor sends can then stand for a stored frame of another size.
    """
    return np.multiply.outer(np.asarray(sizes, np.int64), [0, _SECRET])


def empty() -> Index:
    entries, table = (np.zeros(0, IDENTITY), np.zeros(0, PLACE)), _new_table(0)
    tables = (np.zeros(1, kind) for kind in (TOTALS, CODEC, PAGE))
    return Index._make([*entries, table, _NO_TABLE, *tables, 0])


def total(index: Index, field: str) -> int:
    return index.totals[field].item()


def bytes_used(index: Index) -> int:
    return total(index, "ids_issued") * _ENTRY_BYTES + index.table.nbytes + index.next_table.nbytes


def spare_bytes(index: Index) -> int:
    """What renumbering the frames and then `shrunk` would win back."""
    spare_cells = len(index.table) + len(index.next_table) - _cells(_few_more(index))
    spare_ids = total(index, "ids_issued") - total(index, "frames")
    return spare_ids * _ENTRY_BYTES + max(spare_cells, 0) * index.table.itemsize


def shrunk(index: Index, most_frames: int) -> Index:
    """For ids that have no gaps."""
    index = with_entries_for(index, total(index, "frames"), most_frames)
    if len(index.table) + len(index.next_table) > _cells(_few_more(index)):
        return with_table_for(index, _few_more(index))
    return index


def with_room_for(index: Index, frames: int, most_frames: int) -> Index:
    """It may reset the totals' `relisted`, so a next table that is ready must be in use first."""
    if frames > len(index.places):
        index = with_entries_for(index, frames, most_frames)
    load = frames / len(index.table)
    if load > (
        index_kernels.MAX_LOAD_WHILE_GROWING if frames > _MOST_REBUILT else index_kernels.MAX_LOAD
    ):
        return with_table_for(index, frames)
    if load > index_kernels.MAX_LOAD and not len(index.next_table):
        index.totals["relisted"] = 0
        return index._replace(next_table=_new_table(frames))
    return index


def with_next_table_if_ready(index: Index) -> Index:
    if len(index.next_table) and total(index, "relisted") == total(index, "ids_issued"):
        return index._replace(table=index.next_table, next_table=_NO_TABLE)
    return index


def with_entries_for(index: Index, frames: int, most_frames: int) -> Index:
    """Large entries set address space aside for `most_frames`, so as not to move again."""

    def of_length(length: int) -> Index:
        issued = total(index, "ids_issued")
        identities, places = (memory.grown(array, length, issued) for array in index[:2])
        return index._replace(identities=identities, places=places)

    if _MOST_REBUILT < frames < most_frames:
        with contextlib.suppress(MemoryError):  # The system may limit address space.
            return of_length(most_frames)
    return of_length(memory.power_of_two(max(frames, 64)))


def with_table_for(index: Index, frames: int) -> Index:
    index = index._replace(table=_new_table(frames), next_table=_NO_TABLE)
    if not index_kernels.fill_table(index):
        raise damaged("it holds a frame twice")
    return index


def check_invariants(index: Index, references: np.ndarray) -> None:
    """`references` is how often the owner refers to each frame id."""
    identities, places = (array[: total(index, "ids_issued")] for array in index[:2])
    live = places["length"] > 0
    assert np.array_equal(references, identities["references"]), "wrong counts"
    assert np.array_equal(references > 0, live), "a leaked or dangling frame"
    totals = total(index, "frames"), total(index, "references")
    assert totals == (live.sum(), references.sum()), "wrong totals"
    listed = np.sort(index.table[index.table > 0] - 1)
    assert np.array_equal(listed, np.flatnonzero(live)), "the table lists the wrong frames"
    if len(index.next_table):
        relisted = np.sort(index.next_table[index.next_table > 0] - 1)
        assert np.array_equal(relisted, listed[listed < total(index, "relisted")]), "a wrong table"
    live_bytes = np.bincount(places["page"][live], places["length"][live], len(index.pages))
    assert np.array_equal(live_bytes, index.pages["live"]), "wrong page totals"
    users = np.bincount(places["codec"][live], minlength=len(index.codecs))
    assert np.array_equal(users, index.codecs["users"]), "wrong codec totals"


def _few_more(index: Index) -> int:
    return total(index, "frames") * 9 // 8


def _cells(frames: int) -> int:
    return memory.power_of_two(max(frames / index_kernels.MAX_LOAD, 128))


def _new_table(frames: int) -> np.ndarray:
    return memory.lazy_zeros(_cells(frames), np.int32)
