"""The frame index: a hash table from digest to frame id, reference counts and payload places."""

from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.jit.decorators import kernel, nogil_kernel, per_row, record, subroutine
from replay_tf.core.jit.vectors import address_of, bytes_at, copy_bytes, prefetch

IDENTITY = record(low="i8", high="i8", references="i8")  # The digest is two words.
# An unused id has a length of 0, and lends its offset's bytes to the list of unused ids.
PLACE = np.dtype(
    {
        "names": ["page", "offset", "length", "codec", "next_unused"],
        "formats": ["i4"] * 5,
        "offsets": [0, 4, 8, 12, 4],
    }
)
# The list of unused ids holds each as one more than it is, and ends in 0.
TOTALS = record(ids_issued="i8", first_unused="i8", frames="i8", references="i8", relisted="i8")
PAGE = record(address="i8", room="i8", filled="i8", live="i8")  # The last three count bytes.


class Index(NamedTuple):
    identities: np.ndarray  # IDENTITY [frame]
    places: np.ndarray  # PLACE [frame]
    table: np.ndarray  # int32, open addressing: a frame id plus one, or 0
    next_table: np.ndarray  # Empty, or a larger table that lists the ids below `relisted` so far.
    totals: np.ndarray  # TOTALS [1]
    codecs: np.ndarray  # CODEC [codec]
    pages: np.ndarray  # PAGE [page]
    open_page: int


MAX_LOAD = 0.6
MAX_LOAD_WHILE_GROWING = 0.75
_RELISTED_AT_ONCE = 16  # For each new frame, so that the next table is ready at a load of 0.64.


@subroutine
def _probe(identities: Any, table: Any, low: int, high: int) -> int:
    """The table cell that holds this digest, or else the empty one where it belongs."""
    mask = len(table) - 1
    cell = low & mask
    while table[cell]:
        identity = identities[table[cell] - 1]
        if identity.low == low and identity.high == high:
            break
        cell = (cell + 1) & mask
    return cell


@subroutine
def _cell_of(index: Index, table: Any, frame: int) -> int:
    return _probe(
        index.identities, table, index.identities[frame].low, index.identities[frame].high
    )


@subroutine
def _unlist(index: Index, table: Any, frame: int) -> None:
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
def _relist(index: Index, new_frame: int) -> None:
    """Keeps the next table up with a new frame, and lists a few more of the old ones in it."""
    table, start = index.next_table, index.totals[0].relisted
    if new_frame < start:
        table[_cell_of(index, table, new_frame)] = new_frame + 1
    index.totals[0].relisted = min(start + _RELISTED_AT_ONCE, index.totals[0].ids_issued)
    for frame in range(start, index.totals[0].relisted):
        if index.places[frame].length:
            table[_cell_of(index, table, frame)] = frame + 1


@subroutine
def _place(index: Index, frame: int, source: Any) -> None:
    page, place, length = index.pages[index.open_page], index.places[frame], source.length
    payload = bytes_at(source.address, length)
    copy_bytes(bytes_at(page.address, page.room), page.filled, payload, 0, length)
    place.page, place.offset = index.open_page, page.filled
    place.length, place.codec = length, source.codec
    page.filled += length
    page.live += length
    codec = index.codecs[source.codec]
    codec.users += 1
    codec.peak_users = max(codec.peak_users, codec.users)


@subroutine
def _unplace(index: Index, frame: int) -> None:
    place = index.places[frame]
    index.pages[place.page].live -= place.length
    index.codecs[place.codec].users -= 1


@subroutine
def has_room_for(index: Index, payload_refs: Any) -> bool:
    """Those that have a payload are new frames."""
    page, count, payload_bytes = index.pages[index.open_page], index.totals[0].frames, 0
    for source in payload_refs:
        count += source.length > 0
        payload_bytes += source.length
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
def acquire(index: Index, digest: Any, source: Any) -> Any:
    """Takes a reference to the frame with this digest, storing the payload if there is none.

    Returns its id.
    """
    totals, cell = index.totals[0], _probe(index.identities, index.table, digest[0], digest[1])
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
        _place(index, frame, source)
        if len(index.next_table):
            _relist(index, frame)
    retain(index, frame)
    return frame


@subroutine
def release(index: Index, frame: int) -> None:
    totals, place = index.totals[0], index.places[frame]
    totals.references -= 1
    index.identities[frame].references -= 1
    if index.identities[frame].references == 0:
        _unlist(index, index.table, frame)
        if len(index.next_table) and frame < totals.relisted:
            _unlist(index, index.next_table, frame)
        _unplace(index, frame)
        place.length, place.next_unused = 0, totals.first_unused
        totals.first_unused = frame + 1
        totals.frames -= 1


@subroutine
def renumber(index: Index, numbers: Any) -> None:
    """Closes the gaps between ids, and leaves each frame's new id at its old one in `numbers`."""
    totals, count, relisted = index.totals[0], 0, 0
    for frame in range(totals.ids_issued):
        if index.places[frame].length:
            index.identities[count] = index.identities[frame]
            index.places[count] = index.places[frame]
            numbers[frame] = count
            count += 1
            relisted += frame < totals.relisted
    for frame in range(count, totals.ids_issued):
        index.identities[frame].references = 0
    for table in (index.table, index.next_table):
        for cell in range(len(table)):
            if table[cell]:
                table[cell] = numbers[table[cell] - 1] + 1
    totals.ids_issued, totals.first_unused, totals.relisted = count, 0, relisted


@subroutine
def prefetch_place(index: Index, frame: int) -> None:
    prefetch(address_of(index.places) + frame * index.places.strides[0])


@per_row
def fill_payload_ref(index: Index, frame: int, source: Any) -> None:
    """Fills in the source of a frame. A negative id, or an unused one, has no payload."""
    source.address = JOINED if frame == JOINED else 0
    source.length = source.codec = 0
    if frame >= 0 and index.places[frame].length:
        place = index.places[frame]
        source.address = index.pages[place.page].address + place.offset
        source.length, source.codec = place.length, place.codec


@kernel
def find_missing(
    identities: np.ndarray,
    table: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    seen: np.ndarray,
    missing: np.ndarray,
) -> int:
    """Lists the first of each digest that is not stored, and blanks every source.

    `seen` is scratch space, a power of two long and longer than `digests`. It takes two of the
    index's arrays and not all, since passing each costs more than the search.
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
    """Gives missing frames the payload_refs that are `ready`. Lists the rest first, and counts them."""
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
    """Quicker than NumPy, for what a buffer with a budget asks at every add."""
    total = 0
    for page in pages:
        total += page.filled
    return total


@kernel
def acquire_all(
    index: Index, digests: np.ndarray, payload_refs: np.ndarray, out: np.ndarray
) -> None:
    for number in range(len(digests)):
        out[number] = acquire(index, digests[number], payload_refs[number])


@kernel
def release_all(index: Index, frames: np.ndarray) -> None:
    for frame in frames:
        release(index, frame)


@kernel
def describe_all(index: Index, frames: np.ndarray, payload_refs: np.ndarray) -> None:
    for number in range(len(frames)):
        fill_payload_ref(index, frames[number], payload_refs[number])


@kernel
def move(index: Index, frames: np.ndarray, payload_refs: np.ndarray) -> None:
    """Gives each frame a new payload, in the open page."""
    for number in range(len(frames)):
        _unplace(index, frames[number])
        _place(index, frames[number], payload_refs[number])


@nogil_kernel
def enter_all(index: Index, payload_refs: np.ndarray, pages: np.ndarray) -> None:
    """Gives an empty index an id for each source, whose payload is in its page of `pages`."""
    totals = index.totals[0]
    totals.ids_issued = len(payload_refs)
    for frame in range(
        len(payload_refs) - 1, -1, -1
    ):  # Backwards, to list the lowest unused id first.
        source, place = payload_refs[frame], index.places[frame]
        if not source.length:
            place.next_unused, totals.first_unused = totals.first_unused, frame + 1
            continue
        page, codec = index.pages[pages[frame]], index.codecs[source.codec]
        place.page, place.offset = pages[frame], source.address - page.address
        place.length, place.codec = source.length, source.codec
        page.live += source.length
        codec.users = codec.peak_users = codec.users + 1
        totals.frames += 1


@nogil_kernel
def fill_table(index: Index) -> bool:
    """Lists every frame in an empty table. Returns False if two have the same digest."""
    for frame in range(index.totals[0].ids_issued):
        if index.places[frame].length:
            cell = _cell_of(index, index.table, frame)
            if index.table[cell]:
                return False
            index.table[cell] = frame + 1
    return True
