"""How a snapshot holds payloads, and how they are read back into pages and checked.

Most snapshots have them end to end, in the order of their ids, between the checksums of
`regions.py`. A checkpoint of a buffer with a directory instead has each frame's page and offset,
the names of the pages that are files, and the bytes of the other pages.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.codecs import packing, strings
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.jpeg.stored import StoredJpeg
from replay_tf.core.codecs.payloads import Payloads, lay_end_to_end, total_length
from replay_tf.core.frames import regions
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.frames.pages import Page, PageAllocator, PageFile, page_bytes
from replay_tf.core.snapshots.saving import (
    CHECKSUM_BYTES,
    Body,
    Manifest,
    Part,
    Reading,
    SavedState,
    count_in,
    damaged,
)
from replay_tf.core.spec.row_format import STRING

_SAVED_PLACE = np.dtype([("page", "<i4"), ("offset", "<i4")])
_MAX_PAGE_BYTES = (1 << 31) - 1


def refer(pages: Sequence[Page | None], index: Index, allocator: PageAllocator) -> SavedState:
    """Returns a checkpoint's list of pages and its parts, and has the allocator keep the files."""
    live_numbers = np.flatnonzero(index.pages["live"])
    saved_numbers = np.cumsum(index.pages["live"] > 0) - 1  # Only the live pages are counted.
    is_used = index.places["length"] > 0
    places = np.zeros(len(index.places), _SAVED_PLACE)
    places["page"][is_used] = saved_numbers[index.places["page"][is_used]]
    places["offset"][is_used] = index.places["offset"][is_used]
    listed: list[Manifest] = []
    sealed = []
    saved = [Part.of(places)]
    for number in live_numbers:
        page = pages[number]
        assert page, "a live page is never dropped"
        if file := page.file:  # It may have been filled further since the index was copied.
            listed.append({"bytes": file.size, "file": file.name, "checksum": file.checksum})
            sealed.append(page)
        else:
            size = int(index.pages["filled"][number])
            listed.append({"bytes": size})
            saved.append(Part.of(page.data[:size]))
    allocator.keep(sealed)
    return {"pages": listed, "directory": allocator.directory}, saved


def files_named(manifest: Manifest) -> list[str]:
    """Returns the names of the page files that a frame store's manifest refers to."""
    return [page["file"] for page in manifest.get("pages", ()) if "file" in page]


def read_pages(
    manifest: Manifest,
    body: Body,
    payload_refs: np.ndarray,
    allocator: PageAllocator,
    largest_page: int,
) -> Reading[tuple[list[Page], np.ndarray]]:
    """Reads the payloads of either kind of snapshot, and gives `payload_refs` their addresses.

    Returns the pages, which are full, and for each payload the number of its page in that list.
    """
    if "pages" in manifest:
        return (yield from _read_listed(manifest, body, payload_refs, allocator))
    if allocator.is_mapping:
        pages = yield from allocator.map_payloads(manifest, body, payload_refs, largest_page)
    else:
        pages = yield from _read_end_to_end(manifest, body, payload_refs, allocator, largest_page)
    page_ends = np.cumsum([page.room for page in pages], dtype=np.int64)
    payload_ends = np.cumsum(payload_refs["length"], dtype=np.int64)
    return pages, np.searchsorted(page_ends, payload_ends).astype(np.int32)


def checked_digests(frames: Payloads, size: int) -> np.ndarray:
    """Checks and hashes frames of one codec and one size, and returns their digests."""
    if not frames.is_sound(size):
        raise damaged("a frame's payload is malformed")
    digests = bytearray()
    codec = frames.codecs[frames.payload_refs["codec"][0]]
    try:
        if size == STRING:
            places = frames.payload_refs[["address", "length"]].tolist()
            digests += b"".join(strings.digests_of(strings.string_at(*place) for place in places))
        elif isinstance(codec, StoredJpeg):
            places = frames.payload_refs[["address", "length"]].tolist()
            digests += b"".join(codec.digest(ctypes.string_at(*place)) for place in places)
        else:
            for portion in decoded_frames(frames, size):
                digests += b"".join(map(xxh3_128_digest, portion))
    except MemoryError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise damaged(f"a frame cannot be decompressed: {error!r:.200}") from error
    return np.frombuffer(digests, np.int64).reshape(-1, 2) ^ salts(size)


def _read_end_to_end(
    manifest: Manifest,
    body: Body,
    payload_refs: np.ndarray,
    allocator: PageAllocator,
    largest_page: int,
) -> Reading[list[Page]]:
    """Reads payloads into new pages. It passes over their checksums, since the last covers all."""
    all_bytes = total_length(payload_refs)
    region_bytes = regions.region_bytes_in(manifest)
    if region_bytes:
        yield body.array((CHECKSUM_BYTES,), np.uint8, "checksums")
    body.claim(all_bytes, "frames")
    pages = []
    for portion in packing.portions(payload_refs, page_bytes(all_bytes, largest_page)):
        page = allocator.allocate(total_length(portion))
        pages.append(page)
        lay_end_to_end(portion, page.data)
        yield page.data[: page.room]
        allocator.close(page, page.room)
        allocator.flush()  # So a snapshot that is larger than memory can be read into a directory.
    if region_bytes:
        count = regions.count_regions(all_bytes, region_bytes)
        yield body.array((count,), regions.REGION_CHECKSUM, "checksums")
    return pages


def _read_listed(
    manifest: Manifest, body: Body, payload_refs: np.ndarray, allocator: PageAllocator
) -> Reading[tuple[list[Page], np.ndarray]]:
    places = body.array((len(payload_refs),), _SAVED_PLACE, "places")
    yield places
    pages = []
    for listed in manifest["pages"]:
        size = count_in(listed, "bytes", _MAX_PAGE_BYTES)
        if "file" in listed:
            file = PageFile(listed["file"], size, listed["checksum"])
            page = allocator.reopen(file, manifest["directory"])
        else:
            body.claim(size, "a page")
            page = allocator.allocate(size)
            yield page.data[:size]
            allocator.close(page, size)
        pages.append(page)
    used = np.flatnonzero(payload_refs["length"])
    payload_refs["address"] = 0
    payload_refs["address"][used] = _addresses(pages, places[used], payload_refs["length"][used])
    return pages, places["page"].copy()


def _addresses(pages: list[Page], places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns the addresses of saved places, which must lie apart and within their pages."""
    numbers = places["page"]
    offsets = places["offset"].astype(np.int64)
    sizes = np.array([page.room for page in pages], np.int64)
    if (numbers < 0).any() or (offsets < 0).any() or (offsets + lengths > sizes[numbers]).any():
        raise damaged("a frame lies outside its page")
    addresses = np.array([page.address for page in pages], np.int64)[numbers] + offsets
    order = np.argsort(addresses)
    if (np.diff(addresses[order]) < lengths[order][:-1]).any():
        raise damaged("two frames overlap")
    return addresses
