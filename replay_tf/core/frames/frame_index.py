"""Makes, measures and resizes the `Index` of `index_kernels.py`.

Each `with_` function returns a new `Index`, which shares the arrays that it does not replace.

A small index grows by copying. A large one must not stall an add, so its entries set address space
aside and never move again, and its next hash table is filled a little with each new frame.
"""

import contextlib
import secrets

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core import memory
from replay_tf.core.codecs.payload_refs import CODEC
from replay_tf.core.frames.index_kernels import (
    IDENTITY,
    MAX_LOAD,
    MAX_LOAD_WHILE_GROWING,
    PAGE,
    PLACE,
    TOTALS,
    Index,
    fill_table,
)
from replay_tf.core.snapshots.saving import damaged

_MOST_SET_ASIDE = 1 << 26
_ENTRY_BYTES = IDENTITY.itemsize + PLACE.itemsize
# Up to this many frames, an add can afford to copy the whole index, or to fill a new table.
_MOST_REBUILT = 1 << 18
_NO_TABLE = np.zeros(0, np.int32)
_SECRET = secrets.randbits(63) | 1


def salts(sizes: ArrayLike) -> np.ndarray:
    """Returns what the digests of frames of these sizes are xored with, before they are looked up.

    No digest that an actor sends can then stand for a stored frame of another size.
    """
    return np.multiply.outer(np.asarray(sizes, np.int64), [0, _SECRET])


def empty() -> Index:
    return Index(
        identities=np.zeros(0, IDENTITY),
        places=np.zeros(0, PLACE),
        table=_new_table(0),
        next_table=_NO_TABLE,
        totals=np.zeros(1, TOTALS),
        codecs=np.zeros(1, CODEC),
        pages=np.zeros(1, PAGE),
        open_page=0,  # It has no room, so the first frame opens a real page.
    )


def total(index: Index, field: str) -> int:
    return index.totals[field].item()


def bytes_used(index: Index) -> int:
    return total(index, "ids_issued") * _ENTRY_BYTES + index.table.nbytes + index.next_table.nbytes


def reclaimable_bytes(index: Index) -> int:
    """Returns how much would be won back by renumbering the frames and then calling `shrunk`."""
    unused_ids = total(index, "ids_issued") - total(index, "frames")
    return unused_ids * _ENTRY_BYTES + _excess_cells(index) * index.table.itemsize


def shrunk(index: Index, most_frames: int) -> Index:
    """Returns the index at the size that its frames need. Their ids must have no gaps."""
    index = with_entries_for(index, total(index, "frames"), most_frames)
    return with_table_for(index, _frames_with_margin(index)) if _excess_cells(index) else index


def with_room_for(index: Index, frames: int, most_frames: int) -> Index:
    """Returns an index that can hold so many frames.

    It may reset `rehashed` in the totals, so a next table that is ready must be put in use first.
    """
    if frames > len(index.places):
        index = with_entries_for(index, frames, most_frames)
    load = frames / len(index.table)
    if load > (MAX_LOAD_WHILE_GROWING if frames > _MOST_REBUILT else MAX_LOAD):
        return with_table_for(index, frames)
    if load > MAX_LOAD and not len(index.next_table):
        index.totals["rehashed"] = 0
        return index._replace(next_table=_new_table(frames))
    return index


def with_next_table_if_ready(index: Index) -> Index:
    if len(index.next_table) and total(index, "rehashed") == total(index, "ids_issued"):
        return index._replace(table=index.next_table, next_table=_NO_TABLE)
    return index


def with_entries_for(index: Index, frames: int, most_frames: int) -> Index:
    """Returns an index with entries for so many frames, or for `most_frames` if they are many."""
    most_frames = min(most_frames, _MOST_SET_ASIDE)
    if _MOST_REBUILT < frames < most_frames:
        with contextlib.suppress(MemoryError):  # The system may limit address space.
            return _with_entries(index, most_frames)
    return _with_entries(index, memory.power_of_two(max(frames, 64)))


def with_table_for(index: Index, frames: int) -> Index:
    index = index._replace(table=_new_table(frames), next_table=_NO_TABLE)
    fill_table(index)
    return index


def restore_references(index: Index, references: np.ndarray) -> None:
    """Sets each id's reference count, which must be above 0 exactly where there is a payload."""
    issued = total(index, "ids_issued")
    if not np.array_equal(references > 0, index.places["length"][:issued] > 0):
        raise damaged("its steps and its frames do not match")
    index.identities["references"][:issued] = references
    index.totals["references"] = references.sum()


def _with_entries(index: Index, length: int) -> Index:
    issued = total(index, "ids_issued")
    return index._replace(
        identities=memory.grown(index.identities, length, issued),
        places=memory.grown(index.places, length, issued),
    )


def _frames_with_margin(index: Index) -> int:
    return total(index, "frames") * 9 // 8


def _excess_cells(index: Index) -> int:
    return max(len(index.table) + len(index.next_table) - _cells(_frames_with_margin(index)), 0)


def _cells(frames: int) -> int:
    return memory.power_of_two(max(frames / MAX_LOAD, 128))


def _new_table(frames: int) -> np.ndarray:
    return memory.lazy_zeros(_cells(frames), np.int32)
