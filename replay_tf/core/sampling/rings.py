"""Gives each stored step a cell, for its leaf in a sum tree and for its values in a view's cache.

Each stream has a ring of cells, which its positions go round, and the rings lie end to end. The
array `ring_offsets` says where each ring starts, and where the last one ends. A ring's *size*
counts its cells, and a stream's *length* its stored steps. With sizes of 4 and 3, the offsets are
0, 4 and 7, and position 5 of the second stream has the cell 4 + 5 % 3 = 6.

When a stream outgrows its ring, every table is built anew, in a pass over all the steps. The sizes
that are chosen here make that rare, and keep the tables in proportion to the steps.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import inline_subroutine, kernel
from replay_tf.core.jit.structs import Struct

HEADROOM = 1 / 8  # A ring usually has this much more room than its stream has steps.
_LEAST_HEADROOM_CELLS = 64  # All the streams together have at least this many free cells.
_SMALL_BURST = 1 / 32  # Growth by less than this part of all steps is not worth a pass over them.
_BURSTS_AHEAD = 4  # Each ring gets room for so many more bursts like the latest.
_MOST_BURST_ROOM = 3  # Room for bursts is at most this many times the mean length of a stream.


class CacheKey(NamedTuple):
    """Names a cache. Views that give equal keys share one."""

    name: Hashable
    width: int  # How many values it has for each step.


class Cache(NamedTuple):
    """What a view remembers about each step. It starts as zeros, and may be emptied at any time."""

    ring_offsets: np.ndarray  # int64 [stream + 1]
    values: np.ndarray  # float64 [cell, value]
    tags: np.ndarray  # int64 [cell]. Cells are reused, so a tag should say whose values they are.


CACHE = Struct(Cache(np.zeros(0, np.int64), np.zeros((0, 0)), np.zeros(0, np.int64)))


@inline_subroutine
def cell_of(ring_offsets: np.ndarray, stream: int, position: int) -> int:
    return ring_offsets[stream] + position % (ring_offsets[stream + 1] - ring_offsets[stream])


@kernel
def fits(cursors: np.ndarray, ring_offsets: np.ndarray) -> bool:
    """Tells whether every stream has a cell for each of its steps."""
    for stream, cursor in enumerate(cursors):
        if cursor.next - cursor.oldest > ring_offsets[stream + 1] - ring_offsets[stream]:
            return False
    return True


def room_for_bursts(sizes: np.ndarray, lengths: np.ndarray) -> int:
    """Returns how many cells to add to every ring, now that some streams have outgrown theirs.

    Actors send their steps in bursts, to one stream after another. If only the ring that is full
    grew, then each of the next bursts would have the tables built again.
    """
    overflow = np.maximum(lengths - sizes, 0)
    # Only a stream whose ring would grow by little, beside all the steps, needs such room: for
    # any other, the pass over all the steps is paid for by those that it has added.
    is_small = overflow + HEADROOM * lengths < _SMALL_BURST * lengths.sum()
    return _BURSTS_AHEAD * int(overflow.max(where=is_small, initial=0))


def grown(sizes: np.ndarray, lengths: np.ndarray, capacity: int, burst_room: int) -> np.ndarray:
    """Returns sizes for the rings that hold streams of these lengths. No ring gets smaller."""
    usual = _usual_sizes(lengths, capacity)
    for_bursts = np.minimum(sizes + burst_room, lengths + _most_burst_room(lengths))
    # A short stream that overflows may be catching up with the others, so its ring doubles.
    for_catching_up = np.where(lengths > sizes, 2 * lengths, 0)
    # Neither reason makes a ring larger than the longest stream's usual one.
    generous = np.minimum(np.maximum(for_bursts, for_catching_up), usual.max())
    return np.maximum.reduce([sizes, usual, generous])


def shrunk(sizes: np.ndarray, lengths: np.ndarray, capacity: int, burst_room: int) -> np.ndarray:
    """Returns sizes for the rings after evictions. A ring keeps the room that it has for bursts."""
    for_bursts = np.minimum(sizes, lengths + min(burst_room, _most_burst_room(lengths)))
    return np.maximum(_usual_sizes(lengths, capacity), for_bursts)


def _usual_sizes(lengths: np.ndarray, capacity: int) -> np.ndarray:
    """Gives each stream headroom for its own length or for the mean, whichever is more."""
    least = max(HEADROOM * lengths.sum(), _LEAST_HEADROOM_CELLS) / len(lengths)
    headroom = np.ceil(np.maximum(HEADROOM * lengths, least)).astype(np.int64)
    return np.minimum(lengths + headroom, capacity)


def _most_burst_room(lengths: np.ndarray) -> int:
    return int(_MOST_BURST_ROOM * lengths.mean())
