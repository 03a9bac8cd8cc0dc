"""The frame index, which finds a frame's id by its digest, and its payload by its id.

A digest is a frame's 128-bit hash. The index is a few flat arrays, since a Python object for each
frame would cost more than its payload. `frame_index.py` makes and resizes them.
"""

from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.jit.decorators import (
    Record,
    inline_subroutine,
    kernel,
    nogil_kernel,
    record,
    subroutine,
)
from replay_tf.core.jit.vectors import address_of, bytes_at, copy_bytes, prefetch

IDENTITY = record(low="i8", high="i8", references="i8")  # The first two are the digest.
# Where a frame's payload is. An unused id has a length of 0, and `next_unused` for its `offset`.
PLACE = np.dtype(
    {
        "names": ["page", "offset", "length", "codec", "next_unused"],
        "formats": ["i4"] * 5,
        "offsets": [0, 4, 8, 12, 4],
    }
)
TOTALS = record(
    ids_issued="i8",  # Every id below this is a frame's, or is in the list of unused ids.
    first_unused="i8",  # The head of that list. Each link is an id plus one, and the last is 0.
    frames="i8",
    references="i8",
    rehashed="i8",  # The next table lists the ids below this.
)
PAGE = record(
    address="i8",
    room="i8",  # How many bytes it can take.
    filled="i8",  # How many have been appended.
    live="i8",  # How many of those are still in use. The rest are dead.
)


class Index(NamedTuple):
    """The arrays of the index, as kernels take them."""

    identities: np.ndarray  # An IDENTITY for each id.
    places: np.ndarray  # A PLACE for each id.
    table: np.ndarray  # A hash table with linear probing. An int32 cell is an id plus one, or 0.
    next_table: np.ndarray  # Empty, or a larger hash table that is being filled to replace it.
    totals: np.ndarray  # One TOTALS.
    codecs: np.ndarray  # A CODEC for each codec's number.
    pages: np.ndarray  # A PAGE for each page's number.
    open_page: int  # The page that new payloads are appended to.


MAX_LOAD = 0.6  # The share of a hash table's cells that may be taken.
MAX_LOAD_WHILE_GROWING = 0.75
_REHASHED_AT_ONCE = (
    16  # With so many for each new frame, the next table is ready at a load of 0.64.
)


@subroutine
def _probe(identities: np.ndarray, table: np.ndarray, low: int, high: int) -> int:
    """Returns the table cell that holds this digest, or else the empty one where it belongs."""
    mask = len(table) - 1
    cell = low & mask
    while table[cell]:
        identity = identities[table[cell] - 1]
        if identity.low == low and identity.high == high:
            break
        cell = (cell + 1) & mask
    return cell


@subroutine
def _cell_of(index: Index, table: np.ndarray, frame: int) -> int:
    identity = index.identities[frame]
    return _probe(index.identities, table, identity.low, identity.high)


@subroutine
def _remove_from_table(index: Index, table: np.ndarray, frame: int) -> None:
    """Empties a frame's cell, and shifts back the later ones that a probe would then miss."""
    mask = len(table) - 1
    hole = _cell_of(index, table, frame)
    cell = (hole + 1) & mask
    while table[cell]:
        home = index.identities[table[cell] - 1].low
        if (cell - home) & mask >= (cell - hole) & mask:
            table[hole] = table[cell]
            hole = cell
        cell = (cell + 1) & mask
    table[hole] = 0


@subroutine
def _rehash(index: Index, new_frame: int) -> None:
    """Keeps the next table up with a new frame, and lists a few more of the old ones in it."""
    table = index.next_table
    start = index.totals[0].rehashed
    if new_frame < start:
        table[_cell_of(index, table, new_frame)] = new_frame + 1
    index.totals[0].rehashed = min(start + _REHASHED_AT_ONCE, index.totals[0].ids_issued)
    for frame in range(start, index.totals[0].rehashed):
        if index.places[frame].length:
            table[_cell_of(index, table, frame)] = frame + 1


@inline_subroutine
def _set_place(index: Index, frame: int, page: int, offset: int, ref: Record) -> None:
    """Notes where a frame's payload is, and counts it for its page and its codec."""
    place = index.places[frame]
    place.page, place.offset = page, offset
    place.length, place.codec = ref.length, ref.codec
    index.pages[page].live += ref.length
    codec = index.codecs[ref.codec]
    codec.users += 1
    codec.peak_users = max(codec.peak_users, codec.users)


@subroutine
def _append_payload(index: Index, frame: int, ref: Record) -> None:
    page = index.pages[index.open_page]
    payload = bytes_at(ref.address, ref.length)
    copy_bytes(bytes_at(page.address, page.room), page.filled, payload, 0, ref.length)
    _set_place(index, frame, index.open_page, page.filled, ref)
    page.filled += ref.length


@subroutine
def _discard_payload(index: Index, frame: int) -> None:
    place = index.places[frame]
    index.pages[place.page].live -= place.length
    index.codecs[place.codec].users -= 1


@subroutine
def _mark_unused(index: Index, frame: int) -> None:
    index.places[frame].length = 0
    index.places[frame].next_unused = index.totals[0].first_unused
    index.totals[0].first_unused = frame + 1


@subroutine
def has_room_for(index: Index, payload_refs: np.ndarray) -> bool:
    """Tells whether the refs that have a payload can all be stored as new frames."""
    page = index.pages[index.open_page]
    count = index.totals[0].frames
    payload_bytes = 0
    for ref in payload_refs:
        count += 1 if ref.length else 0
        payload_bytes += ref.length
    load = MAX_LOAD_WHILE_GROWING if len(index.next_table) else MAX_LOAD
    return (
        page.filled + payload_bytes <= page.room
        and count <= len(index.places)
        and count <= load * len(index.table)
    )


@subroutine
def retain(index: Index, frame: int) -> None:
    index.identities[frame].references += 1
    index.totals[0].references += 1


@subroutine
def acquire(index: Index, digest: np.ndarray | tuple[int, int], ref: Record) -> int:
    """Takes a reference to the frame with this digest, and returns its id.

    If the frame is new, it is stored with the payload at `ref`. See `has_room_for` first.
    """
    totals = index.totals[0]
    cell: int = _probe(index.identities, index.table, digest[0], digest[1])
    frame = index.table[cell] - 1
    if frame < 0:
        frame = totals.first_unused - 1
        if frame < 0:
            frame = totals.ids_issued
            totals.ids_issued += 1
        else:
            totals.first_unused = index.places[frame].next_unused
        index.table[cell] = frame + 1
        index.identities[frame].low, index.identities[frame].high = digest[0], digest[1]
        totals.frames += 1
        _append_payload(index, frame, ref)
        if len(index.next_table):
            _rehash(index, frame)
    retain(index, frame)
    return frame


@subroutine
def release(index: Index, frame: int) -> None:
    """Gives up a reference to a frame. The frame goes with its last, and its id is used again."""
    totals = index.totals[0]
    totals.references -= 1
    index.identities[frame].references -= 1
    if index.identities[frame].references == 0:
        _remove_from_table(index, index.table, frame)
        if len(index.next_table) and frame < totals.rehashed:
            _remove_from_table(index, index.next_table, frame)
        _discard_payload(index, frame)
        _mark_unused(index, frame)
        totals.frames -= 1


@subroutine
def renumber(index: Index, numbers: np.ndarray) -> None:
    """Closes the gaps between ids, and leaves each frame's new id at its old one in `numbers`."""
    totals = index.totals[0]
    count = rehashed = 0
    for frame in range(totals.ids_issued):
        if index.places[frame].length:
            index.identities[count] = index.identities[frame]
            index.places[count] = index.places[frame]
            numbers[frame] = count
            count += 1
            rehashed += 1 if frame < totals.rehashed else 0
    for frame in range(count, totals.ids_issued):
        index.identities[frame].references = 0
    for table in (index.table, index.next_table):
        for cell in range(len(table)):
            if table[cell]:
                table[cell] = numbers[table[cell] - 1] + 1
    totals.ids_issued = count
    totals.first_unused = 0
    totals.rehashed = rehashed


@subroutine
def prefetch_place(index: Index, frame: int) -> None:
    prefetch(address_of(index.places) + frame * index.places.strides[0])


@inline_subroutine
def fill_payload_ref(index: Index, frame: int, ref: Record) -> None:
    """Sets `ref` to where a frame's payload is. A negative id, or an unused one, has no payload."""
    ref.address = JOINED if frame == JOINED else 0
    ref.length = ref.codec = 0
    if frame >= 0 and index.places[frame].length:
        place = index.places[frame]
        ref.address = index.pages[place.page].address + place.offset
        ref.length, ref.codec = place.length, place.codec


@kernel
def find_missing(
    identities: np.ndarray,
    table: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    seen: np.ndarray,
    missing: np.ndarray,
) -> int:
    """Lists in `missing` where each digest that is not stored first occurs, and counts those.

    It also empties every payload ref. `seen` is scratch space for a hash table of the new digests,
    so its length is a power of two above their number. The kernel takes only two of the index's
    arrays, since passing each costs more than the search.
    """
    for cell in range(len(seen)):
        seen[cell] = -1
    count = 0
    for number in range(len(digests)):
        payload_refs[number].length = 0
        low, high = digests[number, 0], digests[number, 1]
        if table[_probe(identities, table, low, high)]:
            continue
        cell = low & (len(seen) - 1)
        while seen[cell] >= 0 and (digests[seen[cell], 0] != low or digests[seen[cell], 1] != high):
            cell = (cell + 1) & (len(seen) - 1)
        if seen[cell] < 0:
            seen[cell] = missing[count] = number
            count += 1
    return count


@kernel
def take_ready(missing: np.ndarray, ready: np.ndarray, payload_refs: np.ndarray) -> int:
    """Gives missing frames their payloads that are `ready`, and returns how many have none.

    Those are moved to the front of `missing`.
    """
    count = 0
    for number in missing:
        if ready[number].length:
            payload_refs[number] = ready[number]
        else:
            missing[count] = number
            count += 1
    return count


@kernel
def filled_bytes(pages: np.ndarray) -> int:
    """Sums faster than NumPy does, since a buffer with a budget asks at every add."""
    total = 0
    for page in pages:
        total += page.filled
    return total


@kernel
def acquire_all(
    index: Index, digests: np.ndarray, payload_refs: np.ndarray, ids: np.ndarray
) -> None:
    for number in range(len(digests)):
        ids[number] = acquire(index, digests[number], payload_refs[number])


@kernel
def release_all(index: Index, frames: np.ndarray) -> None:
    for frame in frames:
        release(index, frame)


@kernel
def fill_payload_refs(index: Index, frames: np.ndarray, payload_refs: np.ndarray) -> None:
    for number in range(len(frames)):
        fill_payload_ref(index, frames[number], payload_refs[number])


@kernel
def move(index: Index, frames: np.ndarray, payload_refs: np.ndarray) -> None:
    """Gives each frame a new payload, in the open page."""
    for number in range(len(frames)):
        _discard_payload(index, frames[number])
        _append_payload(index, frames[number], payload_refs[number])


@nogil_kernel
def restore_places(index: Index, payload_refs: np.ndarray, pages: np.ndarray) -> None:
    """Gives an empty index an id for each payload ref, whose page's number is in `pages`."""
    index.totals[0].ids_issued = len(payload_refs)
    # It goes backwards, so that the lowest unused id is the first to be used again.
    for frame in range(len(payload_refs) - 1, -1, -1):
        ref = payload_refs[frame]
        if ref.length:
            offset = ref.address - index.pages[pages[frame]].address
            _set_place(index, frame, pages[frame], offset, ref)
            index.totals[0].frames += 1
        else:
            _mark_unused(index, frame)


@nogil_kernel
def fill_table(index: Index) -> None:
    """Lists every frame in an empty table.

    A snapshot can hold a frame twice, if its buffer did not know the first one's digest: that was
    in a mapped file, or was a restored JPEG. The second then gets a digest that no frame has.
    """
    for frame in range(index.totals[0].ids_issued):
        if index.places[frame].length:
            cell = _cell_of(index, index.table, frame)
            while index.table[cell]:
                index.identities[frame].low += frame
                cell = _cell_of(index, index.table, frame)
            index.table[cell] = frame + 1
