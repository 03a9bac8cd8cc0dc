"""The frame index: a hash table from digest to frame id, reference counts and payload places."""

from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.kernels.jit import kernel, nogil_kernel, subroutine
from replay_tf.core.kernels.stacks import ADDRESS, BOOK, LENGTH
from replay_tf.core.kernels.vectors import address_of, bytes_at, copy_bytes, prefetch


class Index(NamedTuple):
    identities: np.ndarray  # int64 [frame, (two words of digest, REFERENCES)]
    places: np.ndarray  # int32 [frame, (PAGE, OFFSET, BYTES, SCHEME)]
    table: np.ndarray  # int32, open addressing: a frame id plus one, or 0
    next_table: np.ndarray  # Empty, or a larger table that lists the ids below RELISTED so far.
    totals: np.ndarray  # int64 [TOTALS]
    pages: np.ndarray  # int64 [page, (BASE, ROOM, FILLED, LIVE)]
    schemes: np.ndarray  # int64 [scheme, (what a source has as its BOOK, USERS, PEAK_USERS)]


REFERENCES = 2
# An unused id has 0 BYTES, and as its OFFSET the next unused id plus one.
PAGE, OFFSET, BYTES, SCHEME = range(4)
IDS_ISSUED, FIRST_UNUSED, FRAME_COUNT, REFERENCE_COUNT, OPEN_PAGE, RELISTED = range(6)
TOTALS = 6
BASE, ROOM, FILLED, LIVE = range(4)
USERS, PEAK_USERS = 1, 2
# A payload on its way in is a source with a scheme's number in place of its BOOK.
PAYLOAD_SCHEME = BOOK

MAX_LOAD = 0.6
MAX_LOAD_WHILE_GROWING = 0.75
_RELISTED_AT_ONCE = 16  # For each new frame, so that the next table is ready at a load of 0.64.


@subroutine
def _probe(index: Index, table: Any, low: int, high: int) -> int:
    """The table cell that holds this digest, or else the empty one where it belongs."""
    mask = len(table) - 1
    cell = low & mask
    while table[cell]:
        frame = table[cell] - 1
        if index.identities[frame, 0] == low and index.identities[frame, 1] == high:
            break
        cell = (cell + 1) & mask
    return cell


@subroutine
def _cell_of(index: Index, table: Any, frame: int) -> int:
    return _probe(index, table, index.identities[frame, 0], index.identities[frame, 1])


@subroutine
def _unlist(index: Index, table: Any, frame: int) -> None:
    mask = len(table) - 1
    hole = _cell_of(index, table, frame)
    cell = (hole + 1) & mask
    while table[cell]:
        home = index.identities[table[cell] - 1, 0]
        if (cell - home) & mask >= (cell - hole) & mask:
            table[hole] = table[cell]
            hole = cell
        cell = (cell + 1) & mask
    table[hole] = 0


@subroutine
def _relist(index: Index, new_frame: int) -> None:
    """Keeps the next table up with a new frame, and lists a few more of the old ones in it."""
    table, start = index.next_table, index.totals[RELISTED]
    if new_frame < start:
        table[_cell_of(index, table, new_frame)] = new_frame + 1
    index.totals[RELISTED] = min(start + _RELISTED_AT_ONCE, index.totals[IDS_ISSUED])
    for frame in range(start, index.totals[RELISTED]):
        if index.places[frame, BYTES]:
            table[_cell_of(index, table, frame)] = frame + 1


@subroutine
def _place(index: Index, frame: int, address: int, length: int, scheme: int) -> None:
    number = index.totals[OPEN_PAGE]
    page = index.pages[number]
    copy_bytes(bytes_at(page[BASE], page[ROOM]), page[FILLED], bytes_at(address, length), 0, length)
    place = index.places[frame]
    place[PAGE], place[OFFSET], place[BYTES], place[SCHEME] = number, page[FILLED], length, scheme
    page[FILLED] += length
    page[LIVE] += length
    counts = index.schemes[scheme]
    counts[USERS] += 1
    counts[PEAK_USERS] = max(counts[PEAK_USERS], counts[USERS])


@subroutine
def _unplace(index: Index, frame: int) -> None:
    index.pages[index.places[frame, PAGE], LIVE] -= index.places[frame, BYTES]
    index.schemes[index.places[frame, SCHEME], USERS] -= 1


@subroutine
def has_room(index: Index, frames: int, payload_bytes: int) -> bool:
    page, count = index.pages[index.totals[OPEN_PAGE]], index.totals[FRAME_COUNT] + frames
    load = MAX_LOAD_WHILE_GROWING if len(index.next_table) else MAX_LOAD
    return (
        page[FILLED] + payload_bytes <= page[ROOM]
        and count <= len(index.places)
        and count <= load * len(index.table)
    )


@subroutine
def retain(index: Index, frame: int) -> None:
    index.identities[frame, REFERENCES] += 1
    index.totals[REFERENCE_COUNT] += 1


@subroutine
def acquire(index: Index, digest: Any, payload: Any) -> Any:
    """Takes a reference to the frame with this digest, storing `payload` if there is none.

    Returns its id.
    """
    cell = _probe(index, index.table, digest[0], digest[1])
    frame = index.table[cell] - 1
    if frame < 0:
        frame = index.totals[FIRST_UNUSED] - 1
        if frame < 0:
            frame = index.totals[IDS_ISSUED]
            index.totals[IDS_ISSUED] += 1
        else:
            index.totals[FIRST_UNUSED] = index.places[frame, OFFSET]
        index.table[cell] = frame + 1
        index.identities[frame, 0], index.identities[frame, 1] = digest[0], digest[1]
        index.totals[FRAME_COUNT] += 1
        _place(index, frame, payload[ADDRESS], payload[LENGTH], payload[PAYLOAD_SCHEME])
        if len(index.next_table):
            _relist(index, frame)
    retain(index, frame)
    return frame


@subroutine
def release(index: Index, frame: int) -> None:
    index.totals[REFERENCE_COUNT] -= 1
    index.identities[frame, REFERENCES] -= 1
    if index.identities[frame, REFERENCES] == 0:
        _unlist(index, index.table, frame)
        if len(index.next_table) and frame < index.totals[RELISTED]:
            _unlist(index, index.next_table, frame)
        _unplace(index, frame)
        index.places[frame, BYTES] = 0
        index.places[frame, OFFSET] = index.totals[FIRST_UNUSED]
        index.totals[FIRST_UNUSED] = frame + 1
        index.totals[FRAME_COUNT] -= 1


@subroutine
def renumber(index: Index, numbers: Any) -> None:
    """Closes the gaps between ids, and leaves each frame's new id at its old one in `numbers`."""
    count, relisted = 0, 0
    for frame in range(index.totals[IDS_ISSUED]):
        if index.places[frame, BYTES]:
            for field in range(index.identities.shape[1]):
                index.identities[count, field] = index.identities[frame, field]
            for field in range(index.places.shape[1]):
                index.places[count, field] = index.places[frame, field]
            numbers[frame] = count
            count += 1
            relisted += frame < index.totals[RELISTED]
    for frame in range(count, index.totals[IDS_ISSUED]):
        index.identities[frame, REFERENCES] = 0
    for table in (index.table, index.next_table):
        for cell in range(len(table)):
            if table[cell]:
                table[cell] = numbers[table[cell] - 1] + 1
    index.totals[IDS_ISSUED], index.totals[FIRST_UNUSED] = count, 0
    index.totals[RELISTED] = relisted


@subroutine
def prefetch_place(index: Index, frame: int) -> None:
    prefetch(address_of(index.places) + frame * index.places.strides[0])


@subroutine
def describe(index: Index, frame: int, source: Any) -> None:
    """Fills in the source of a frame. A negative id stands for a frame of zeros."""
    if frame < 0:
        source[ADDRESS] = source[LENGTH] = source[BOOK] = 0
    else:
        place = index.places[frame]
        source[ADDRESS] = index.pages[place[PAGE], BASE] + place[OFFSET]
        source[LENGTH] = place[BYTES]
        source[BOOK] = index.schemes[place[SCHEME], 0]


@kernel
def find_missing(
    index: Index, digests: np.ndarray, payloads: np.ndarray, seen: np.ndarray, missing: np.ndarray
) -> int:
    """Lists the first of each digest that is not stored, and blanks every payload.

    `seen` is scratch space, a power of two long and longer than `digests`.
    """
    for cell in range(len(seen)):
        seen[cell] = -1
    count = 0
    for number in range(len(digests)):
        payloads[number, LENGTH] = 0
        low, high = digests[number, 0], digests[number, 1]
        if index.table[_probe(index, index.table, low, high)]:
            continue
        cell = low & (len(seen) - 1)
        while seen[cell] >= 0 and (digests[seen[cell], 0] != low or digests[seen[cell], 1] != high):
            cell = (cell + 1) & (len(seen) - 1)
        if seen[cell] < 0:
            seen[cell] = missing[count] = number
            count += 1
    return count


@kernel
def filled_bytes(pages: np.ndarray) -> int:
    """Quicker than NumPy, for what a buffer with a budget asks at every add."""
    total = 0
    for page in pages:
        total += page[FILLED]
    return total


@kernel
def acquire_all(index: Index, digests: np.ndarray, payloads: np.ndarray, out: np.ndarray) -> None:
    for number in range(len(digests)):
        out[number] = acquire(index, digests[number], payloads[number])


@kernel
def release_all(index: Index, frames: np.ndarray) -> None:
    for frame in frames:
        release(index, frame)


@kernel
def describe_all(index: Index, frames: np.ndarray, sources: np.ndarray) -> None:
    for number in range(len(frames)):
        describe(index, frames[number], sources[number])


@kernel
def move(index: Index, frames: np.ndarray, payloads: np.ndarray) -> None:
    """Gives each frame a new payload, in the open page."""
    for number in range(len(frames)):
        payload = payloads[number]
        _unplace(index, frames[number])
        _place(index, frames[number], payload[ADDRESS], payload[LENGTH], payload[PAYLOAD_SCHEME])


@nogil_kernel
def fill_table(index: Index) -> bool:
    """Lists every frame in an empty table. Returns False if two have the same digest."""
    for frame in range(index.totals[IDS_ISSUED]):
        if index.places[frame, BYTES]:
            cell = _cell_of(index, index.table, frame)
            if index.table[cell]:
                return False
            index.table[cell] = frame + 1
    return True
