"""Draws windows uniformly, from a table with an entry for each gap and not for each step.

The gaps divide a stream into segments. The windows of a stream are numbered from its oldest, and
each segment records the number of its first window. So two binary searches lead from a window's
rank among all windows to its stream, and then to its segment.
"""

import copy
from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import Record, inline_subroutine, kernel, record, subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import local_words
from replay_tf.core.sampling.starts import OUTGROWN
from replay_tf.core.steps.blocks import ROWS_TYPE, Rows
from replay_tf.core.steps.gaps import has_gap_after, is_gapless
from replay_tf.core.steps.keys import key_of, stream_and_position

_SEGMENT = record(start="i8", first_window="i8")  # One that is too short for a window is left out.
# A stream's segments are segments[first:stop], with room up to `limit`. Its steps have been
# searched for gaps up to the position `searched`.
_STREAM = record(first="i8", stop="i8", limit="i8", searched="i8")
_AT_ONCE = 256  # So many samples are searched for together, with their state on the stack.


class _Arrays(NamedTuple):
    """The table as kernels take it."""

    streams: np.ndarray  # _STREAM [stream]
    segments: np.ndarray  # _SEGMENT [segment], stream by stream, oldest first.
    totals: np.ndarray  # int64 [stream + 1]: how many windows all the earlier streams have.
    width: int
    add_segments: int  # The address of `_add_segments`, which is compiled at the first cut, or 0.


_ARRAYS = Struct(_Arrays(np.zeros(0, _STREAM), np.zeros(0, _SEGMENT), np.zeros(0, np.int64), 0, 0))
_SEGMENT_ADDERS = Callbacks(types.boolean(ROWS_TYPE, _ARRAYS.type, types.int64))
_arrays_at = _ARRAYS.reader()
_call_add_segments = _SEGMENT_ADDERS.caller()


class WindowTable:
    """Counts and finds the windows of one width. It catches up with the rows when it is used."""

    def __init__(self, num_streams: int, width: int) -> None:
        streams = np.zeros(num_streams, _STREAM)
        streams["first"] = np.arange(num_streams)
        streams["stop"] = streams["limit"] = streams["first"] + 1
        totals = np.zeros(num_streams + 1, np.int64)
        self.packed = _ARRAYS.pack(
            _Arrays(streams, np.zeros(num_streams, _SEGMENT), totals, width, 0)
        )

    def copy(self) -> "WindowTable":
        """Returns a table that can follow the rows without changing this one."""
        twin = copy.copy(self)
        twin.packed = _ARRAYS.pack(copy.deepcopy(self.packed.value))
        return twin

    def bytes_used(self) -> int:
        """Returns the size of the part that grows with the gaps."""
        return (
            len(self.packed.value.segments) - len(self.packed.value.streams)
        ) * _SEGMENT.itemsize

    def count(self, rows: Rows) -> int:
        """Returns how many windows are stored, and enlarges the table if it must."""
        while (count := follow(rows, self.packed.address)) == OUTGROWN:
            if self.packed.value.add_segments:
                self._resize(self._wanted_sizes() + 1)
            else:
                address = _SEGMENT_ADDERS.address_of(_add_segments)
                self.packed = _ARRAYS.pack(self.packed.value._replace(add_segments=address))
        return count

    def probabilities(self, rows: Rows, keys: np.ndarray) -> np.ndarray:
        """Returns each key's probability of being drawn, or -1 if no window starts there."""
        is_start = np.empty(len(keys), np.bool_)
        _mark_starts(rows, self.packed.value.width, keys, is_start)
        return np.where(is_start, 1 / max(self.count(rows), 1), -1.0)

    def shrink(self, rows: Rows) -> None:
        """Gives back the room of evicted gaps, if that is most of the table."""
        self.count(rows)
        sizes = self._wanted_sizes()
        if len(self.packed.value.segments) > 2 * sizes.sum():
            self._resize(sizes)

    def _wanted_sizes(self) -> np.ndarray:
        """Returns how many segments each stream should have room for, so that it lasts a while."""
        gaps = self.packed.value.streams["stop"] - self.packed.value.streams["first"] - 1
        return 1 + 2 * gaps + int(gaps.mean())

    def _resize(self, sizes: np.ndarray) -> None:
        """Moves the segments to a new array, in which each stream has room for so many."""
        old = self.packed.value
        streams = old.streams.copy()
        streams["limit"] = np.cumsum(sizes)
        streams["first"] = streams["limit"] - sizes
        streams["stop"] = streams["first"] + old.streams["stop"] - old.streams["first"]
        segments = np.zeros(sizes.sum(), _SEGMENT)
        segments[_in_use(streams)] = old.segments[_in_use(old.streams)]
        self.packed = _ARRAYS.pack(old._replace(streams=streams, segments=segments))


def _in_use(streams: np.ndarray) -> np.ndarray:
    """Returns the indices of the segments that the streams have, without the room between."""
    counts = streams["stop"] - streams["first"]
    return np.arange(counts.sum()) + np.repeat(streams["stop"] - np.cumsum(counts), counts)


@inline_subroutine
def _windows_between(start: int, stop: int, width: int) -> int:
    return max(stop - start - width + 1, 0)


@inline_subroutine
def _follow_evictions(segments: np.ndarray, own: Record, oldest: int) -> None:
    """Takes the windows that start before `oldest` out of one stream's segments."""
    while own.first + 1 < own.stop and segments[own.first + 1].start <= oldest:
        own.first += 1
    first = segments[own.first]
    if first.start < oldest:
        first.first_window += oldest - first.start
        first.start = oldest
        if own.first + 1 < own.stop:
            first.first_window = min(first.first_window, segments[own.first + 1].first_window)


def _add_segments(rows: Rows, table: _Arrays, stream: int) -> bool:
    """Starts a segment after each new gap. Returns False if the room ran out before the last."""
    own = table.streams[stream]
    cursor = rows.cursors[stream]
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

    Returns OUTGROWN instead if a stream has no room for its gaps, or at the table's first cut.
    """
    table = _arrays_at(address)
    total = 0
    has_room = True
    for stream, own in enumerate(table.streams):
        cursor = rows.cursors[stream]
        _follow_evictions(table.segments, own, cursor.oldest)
        if own.searched < cursor.latest_cut and table.width > 1:
            has_room &= table.add_segments != 0 and _call_add_segments(
                table.add_segments, (rows, table, stream)
            )
        last = table.segments[own.stop - 1]
        total += last.first_window - table.segments[own.first].first_window
        total += _windows_between(last.start, cursor.next, table.width)
        table.totals[stream + 1] = total
    return total if has_room else OUTGROWN


@inline_subroutine
def _search(values: np.ndarray, targets: np.ndarray, lows: np.ndarray, highs: np.ndarray) -> None:
    """Raises each of `lows` to the last index, up to its high, whose value is within its target.

    The binary searches advance together and have no branches, so that their cache misses overlap.
    """
    longest = 0
    for sample in range(len(lows)):
        longest = max(longest, highs[sample] - lows[sample])
    while longest:
        step = (longest + 1) >> 1
        for sample in range(len(lows)):
            probe = min(lows[sample] + step, highs[sample])
            is_within = values[np.uint64(probe)] <= targets[sample]
            lows[sample] += (probe - lows[sample]) & -np.int64(is_within)
        longest -= step


def find(
    address: int, fractions: np.ndarray, keys_out: np.ndarray, probabilities_out: np.ndarray
) -> None:
    """Gives the starts at these fractions of all windows, from a table that has caught up."""
    table = _arrays_at(address)
    for first in range(0, len(fractions), _AT_ONCE):
        _find_some(table, fractions[first : first + _AT_ONCE], keys_out[first:])
    probabilities_out[:] = 1 / table.totals[-1]


@subroutine
def _find_some(table: _Arrays, fractions: np.ndarray, keys_out: np.ndarray) -> None:
    total = table.totals[-1]
    count = len(fractions)
    windows = local_words(_AT_ONCE)[:count]
    streams = local_words(_AT_ONCE)[:count]
    segments = local_words(_AT_ONCE)[:count]
    highs = local_words(_AT_ONCE)[:count]
    for sample in range(count):
        windows[sample] = min(int(fractions[sample] * total), total - 1)
        streams[sample], highs[sample] = 0, len(table.streams) - 1
    _search(table.totals, windows, streams, highs)

    for sample, stream in enumerate(streams):
        own = table.streams[stream]
        # A rank among all windows becomes a window's number in its own stream.
        windows[sample] += table.segments[own.first].first_window - table.totals[stream]
        segments[sample], highs[sample] = own.first, own.stop - 1
    _search(table.segments["first_window"], windows, segments, highs)

    for sample, stream in enumerate(streams):
        segment = table.segments[segments[sample]]
        position = segment.start + windows[sample] - segment.first_window
        keys_out[sample] = key_of(stream, position, len(table.streams))


@kernel
def _mark_starts(rows: Rows, width: int, keys: np.ndarray, is_start_out: np.ndarray) -> None:
    for number, key in enumerate(keys):
        stream, position = stream_and_position(key, len(rows.cursors))
        is_stored = rows.cursors[stream].oldest <= position <= rows.cursors[stream].next - width
        is_start_out[number] = is_stored and is_gapless(rows, stream, position, position + width)
