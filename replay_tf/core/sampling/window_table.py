"""Draws windows uniformly, from a table with a line for each gap and not for each step."""

import copy
from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import kernel, per_row, record, subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import local_words
from replay_tf.core.sampling.starts import OUTGROWN
from replay_tf.core.steps.blocks import ROWS_TYPE, Rows
from replay_tf.core.steps.gaps import has_gap_after, is_gapless
from replay_tf.core.steps.keys import key_of, stream_and_position

# Consecutive steps with no gap among them. One that is too short for a window is left out.
# Each window of a stream has a number, and those of a segment count up from `first_window`.
_SEGMENT = record(start="i8", first_window="i8")
# A stream's segments are segments[first:stop], with room up to `limit`. Its steps have been
# searched for gaps up to the position `searched`.
_STREAM = record(first="i8", stop="i8", limit="i8", searched="i8")
_AT_ONCE = 256  # Samples whose searches overlap.


class _Arrays(NamedTuple):
    """The table as kernels take it."""

    streams: np.ndarray  # _STREAM [stream]
    segments: np.ndarray  # _SEGMENT [segment], stream by stream, oldest first.
    totals: np.ndarray  # int64 [stream + 1]: how many windows all the earlier streams have.
    width: int
    search: int  # The address of `_search_stream`. It is 0, and not compiled, until the first cut.


_ARRAYS = Struct(_Arrays(np.zeros(0, _STREAM), np.zeros(0, _SEGMENT), np.zeros(0, np.int64), 0, 0))
_SEARCHERS = Callbacks(types.boolean(ROWS_TYPE, _ARRAYS.type, types.int64))
_arrays_at, _search_for_gaps = _ARRAYS.reader(), _SEARCHERS.caller()


class WindowTable:
    """Counts and finds the windows of one width. It follows the rows lazily. Not thread-safe."""

    def __init__(self, num_streams: int, width: int) -> None:
        streams = np.zeros(num_streams, _STREAM)
        streams["first"] = np.arange(num_streams)
        streams["stop"] = streams["limit"] = streams["first"] + 1
        segments, totals = np.zeros(num_streams, _SEGMENT), np.zeros(num_streams + 1, np.int64)
        self.packed = _ARRAYS.pack(_Arrays(streams, segments, totals, width, 0))

    @property
    def _arrays(self) -> _Arrays:
        return self.packed.value

    def copy(self) -> "WindowTable":
        """Returns a table that can follow the rows without changing this one."""
        twin = copy.copy(self)
        twin.packed = _ARRAYS.pack(copy.deepcopy(self._arrays))
        return twin

    def bytes_used(self) -> int:
        """Returns the size of the part that grows with the gaps."""
        return (len(self._arrays.segments) - len(self._arrays.streams)) * _SEGMENT.itemsize

    def count(self, rows: Rows) -> int:
        """Returns how many windows are stored."""
        while (count := follow(rows, self.packed.address)) == OUTGROWN:
            if self._arrays.search:
                self._divide(self._wanted_rooms() + 1)
            else:
                search = _SEARCHERS.address_of(_search_stream)
                self.packed = _ARRAYS.pack(self._arrays._replace(search=search))
        return count

    def probabilities(self, rows: Rows, keys: np.ndarray) -> np.ndarray:
        """Returns each key's chance of being drawn, or -1 for one where no window starts."""
        is_start = np.empty(len(keys), np.bool_)
        _mark_starts(rows, self._arrays.width, keys, is_start)
        return np.where(is_start, 1 / max(self.count(rows), 1), -1.0)

    def shrink(self, rows: Rows) -> None:
        """Gives back the room of evicted gaps, if that is most of the table."""
        self.count(rows)
        rooms = self._wanted_rooms()
        if len(self._arrays.segments) > 2 * rooms.sum():
            self._divide(rooms)

    def _wanted_rooms(self) -> np.ndarray:
        """Returns room for each stream's segments, with enough to spare that it lasts a while."""
        streams = self._arrays.streams
        gaps = streams["stop"] - streams["first"] - 1
        return 1 + 2 * gaps + int(gaps.mean())

    def _divide(self, rooms: np.ndarray) -> None:
        """Moves the segments to a new array, in which each stream has room for so many."""
        old = self._arrays
        streams = old.streams.copy()
        streams["limit"] = np.cumsum(rooms)
        streams["first"] = streams["limit"] - rooms
        streams["stop"] = streams["first"] + old.streams["stop"] - old.streams["first"]
        segments = np.zeros(rooms.sum(), _SEGMENT)
        segments[_in_use(streams)] = old.segments[_in_use(old.streams)]
        self.packed = _ARRAYS.pack(old._replace(streams=streams, segments=segments))


def _in_use(streams: np.ndarray) -> np.ndarray:
    """Returns the index of every stream's every segment."""
    counts = streams["stop"] - streams["first"]
    return np.arange(counts.sum()) + np.repeat(streams["stop"] - np.cumsum(counts), counts)


@per_row
def _windows_between(start: int, stop: int, width: int) -> int:
    return max(stop - start - width + 1, 0)


@per_row
def _follow_evictions(table: _Arrays, stream: int, oldest: int) -> None:
    """Takes the windows that start before `oldest` out of the stream's segments."""
    own, segments = table.streams[stream], table.segments
    while own.first + 1 < own.stop and segments[own.first + 1].start <= oldest:
        own.first += 1
    first = segments[own.first]
    if first.start >= oldest:
        return
    first.first_window += oldest - first.start
    first.start = oldest
    if own.first + 1 < own.stop:
        first.first_window = min(first.first_window, segments[own.first + 1].first_window)


def _search_stream(rows: Rows, table: _Arrays, stream: int) -> bool:
    """Starts a segment after each new gap. Returns False if the room ran out before the last."""
    own, cursor = table.streams[stream], rows.cursors[stream]
    for position in range(max(own.searched, cursor.oldest), cursor.latest_cut):
        if has_gap_after(rows, stream, position):
            last = table.segments[own.stop - 1]
            windows = _windows_between(last.start, position + 1, table.width)
            if windows:  # Otherwise the new segment takes the place of the last.
                if own.stop == own.limit:
                    own.searched = position
                    return False
                table.segments[own.stop].first_window = last.first_window + windows
                own.stop += 1
            table.segments[own.stop - 1].start = position + 1
    own.searched = cursor.latest_cut
    return True


@kernel
def follow(rows: Rows, address: int) -> int:
    """Follows the new gaps and the evictions, and returns how many windows are stored.

    Returns OUTGROWN instead if a stream has no room for its gaps, or the table cannot search yet.
    """
    table, total, has_room = _arrays_at(address), 0, True
    for stream in range(len(rows.cursors)):
        own, cursor = table.streams[stream], rows.cursors[stream]
        _follow_evictions(table, stream, cursor.oldest)
        if own.searched < cursor.latest_cut and table.width > 1:
            has_room &= table.search != 0 and _search_for_gaps(table.search, (rows, table, stream))
        first, last = table.segments[own.first], table.segments[own.stop - 1]
        total += last.first_window - first.first_window
        total += _windows_between(last.start, cursor.next, table.width)
        table.totals[stream + 1] = total
    return total if has_room else OUTGROWN


@per_row
def _search(values: np.ndarray, targets: np.ndarray, found: np.ndarray, lasts: np.ndarray) -> None:
    """Moves each of `found` on, as far as `lasts` allows, while `values` stay within its target.

    The binary searches go step by step together and have no branches, so that they overlap.
    """
    longest = 0
    for sample in range(len(found)):
        longest = max(longest, lasts[sample] - found[sample])
    while longest:
        step = longest + 1 >> 1
        for sample in range(len(found)):
            probe = min(found[sample] + step, lasts[sample])
            is_within = values[np.uint64(probe)] <= targets[sample]
            found[sample] += (probe - found[sample]) & -np.int64(is_within)
        longest -= step


def find(address: int, fractions: np.ndarray, keys: np.ndarray) -> None:
    """Gives the starts at these fractions of all windows, and leaves their chances there."""
    table = _arrays_at(address)
    for first in range(0, len(keys), _AT_ONCE):
        _find_some(table, fractions[first : first + _AT_ONCE], keys[first : first + _AT_ONCE])


@subroutine
def _find_some(table: _Arrays, fractions: np.ndarray, keys: np.ndarray) -> None:
    total, count = table.totals[len(table.streams)], len(keys)
    ranks, streams = local_words(_AT_ONCE)[:count], local_words(_AT_ONCE)[:count]
    segments, lasts = local_words(_AT_ONCE)[:count], local_words(_AT_ONCE)[:count]
    for sample in range(len(keys)):
        ranks[sample] = min(int(fractions[sample] * total), total - 1)
        streams[sample], lasts[sample] = 0, len(table.streams) - 1
    _search(table.totals, ranks, streams, lasts)

    windows = ranks  # A rank among all windows now becomes a window's number in its stream.
    for sample, stream in enumerate(streams):
        own = table.streams[stream]
        windows[sample] += table.segments[own.first].first_window - table.totals[stream]
        segments[sample], lasts[sample] = own.first, own.stop - 1
    _search(table.segments["first_window"], windows, segments, lasts)

    for sample, stream in enumerate(streams):
        segment = table.segments[segments[sample]]
        position = segment.start + windows[sample] - segment.first_window
        keys[sample] = key_of(stream, position, len(table.streams))
        fractions[sample] = 1 / total


@kernel
def _mark_starts(rows: Rows, width: int, keys: np.ndarray, is_start: np.ndarray) -> None:
    for number, key in enumerate(keys):
        stream, position = stream_and_position(key, len(rows.cursors))
        cursor = rows.cursors[stream]
        is_stored = cursor.oldest <= position <= cursor.next - width
        is_start[number] = is_stored and is_gapless(rows, stream, position, position + width)
