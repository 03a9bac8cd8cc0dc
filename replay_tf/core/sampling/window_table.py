"""Draws windows uniformly, from a table with a line for each gap and not for each step."""

from typing import NamedTuple

import numpy as np

from replay_tf.core.kernels.blocks import Rows
from replay_tf.core.kernels.gaps import has_gap_after, is_gapless
from replay_tf.core.kernels.jit import kernel, per_row, record, subroutine
from replay_tf.core.kernels.keys import key_of, stream_and_position

# Consecutive steps with no gap among them. One that is too short for a window is left out.
# Each window of a stream has a number, and those of a segment count up from `first_window`.
_SEGMENT = record(start="i8", first_window="i8")
# A stream's segments are segments[first:stop], with room up to `limit`. Its steps have been
# searched for gaps up to the position `searched`.
_STREAM = record(first="i8", stop="i8", limit="i8", searched="i8")
_NO_ROOM = -1


class _Arrays(NamedTuple):
    """The table as kernels take it."""

    streams: np.ndarray  # _STREAM [stream]
    segments: np.ndarray  # _SEGMENT [segment], stream by stream, oldest first.
    totals: np.ndarray  # int64 [stream + 1]: how many windows all the earlier streams have.
    width: int


class WindowTable:
    """Counts and finds the windows of one width. It follows the rows lazily. Not thread-safe."""

    def __init__(self, num_streams: int, width: int) -> None:
        streams = np.zeros(num_streams, _STREAM)
        streams["first"] = np.arange(num_streams)
        streams["stop"] = streams["limit"] = streams["first"] + 1
        segments = np.zeros(num_streams, _SEGMENT)
        self._arrays = _Arrays(streams, segments, np.zeros(num_streams + 1, np.int64), width)

    def bytes_used(self) -> int:
        """Returns the size of the part that grows with the gaps."""
        return (len(self._arrays.segments) - len(self._arrays.streams)) * _SEGMENT.itemsize

    def count(self, rows: Rows) -> int:
        """Returns how many windows are stored."""
        return self.draw(rows, np.empty(0), np.empty(0, np.int64))

    def draw(self, rows: Rows, fractions: np.ndarray, keys: np.ndarray) -> int:
        """Fills `keys` with the starts at these fractions of all windows, and returns `count`."""
        while (count := _draw(rows[:], self._arrays[:], fractions, keys)) == _NO_ROOM:
            self._divide(self._wanted_rooms() + 1)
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
        self._arrays = old._replace(streams=streams, segments=segments)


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


@subroutine
def _follow_adds(rows: Rows, table: _Arrays, stream: int) -> bool:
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


@per_row
def _catch_up(rows: Rows, table: _Arrays) -> int:
    """Follows the adds and evictions since the last call, and returns the number of windows."""
    total, has_room = 0, True
    for stream in range(len(rows.cursors)):
        own, cursor = table.streams[stream], rows.cursors[stream]
        _follow_evictions(table, stream, cursor.oldest)
        if table.width > 1 and own.searched < cursor.latest_cut:
            has_room &= _follow_adds(rows, table, stream)
        first, last = table.segments[own.first], table.segments[own.stop - 1]
        total += last.first_window - first.first_window
        total += _windows_between(last.start, cursor.next, table.width)
        table.totals[stream + 1] = total
    return total if has_room else _NO_ROOM


@per_row
def _last_at_most(values: np.ndarray, first: int, stop: int, target: int) -> int:
    """Returns the last index in a range of ascending values whose value is at most `target`.

    It is a binary search with no branch to mispredict, so the searches of a batch overlap.
    """
    count = stop - first
    while count > 1:
        half = count >> 1
        first += half & (values[np.uint64(first + half)] - target - 1) >> 63
        count -= half
    return first


@per_row
def _key_at(table: _Arrays, rank: int) -> int:
    """Returns the start of the window that has this rank among all of them."""
    num_streams, first_windows = len(table.streams), table.segments["first_window"]
    stream = _last_at_most(table.totals, 0, num_streams, rank)
    first, stop = table.streams["first"][stream], table.streams["stop"][stream]
    window = first_windows[first] + rank - table.totals[stream]
    segment = _last_at_most(first_windows, first, stop, window)
    position = table.segments["start"][segment] + window - first_windows[segment]
    return key_of(stream, position, num_streams)


@kernel
def _draw(row_fields: tuple, table_fields: tuple, fractions: np.ndarray, keys: np.ndarray) -> int:
    rows, table = Rows(*row_fields), _Arrays(*table_fields)
    total = _catch_up(rows, table)
    if total > 0:
        for sample in range(len(keys)):
            keys[sample] = _key_at(table, min(int(fractions[sample] * total), total - 1))
    return total


@kernel
def _mark_starts(rows: Rows, width: int, keys: np.ndarray, is_start: np.ndarray) -> None:
    for number, key in enumerate(keys):
        stream, position = stream_and_position(key, len(rows.cursors))
        cursor = rows.cursors[stream]
        is_stored = cursor.oldest <= position <= cursor.next - width
        is_start[number] = is_stored and is_gapless(rows, stream, position, position + width)
