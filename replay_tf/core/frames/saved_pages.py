"""The two ways in which a snapshot has payloads: end to end, or in pages that may be files."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.packing import portions
from replay_tf.core.codecs.payloads import lay_end_to_end, total_length
from replay_tf.core.frames.pages import Page, PageAllocator, PageFile
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.snapshots.saving import Body, Manifest, Part, SavedState, count_in, damaged

_PLACE = np.dtype([("page", "<i4"), ("offset", "<i4")])
_LARGEST_PAGE = (1 << 31) - 1


class Filled(NamedTuple):
    """What has been read. The payload_refs have their addresses now."""

    pages: list[Page]  # Each is full, but for SLACK.
    numbers: np.ndarray  # Of each source's page.


def refer(
    pages: Sequence[Page | None],
    table: np.ndarray,
    places: np.ndarray,
    allocator: PageAllocator,
) -> SavedState:
    """Each frame's place, the names of the sealed pages, and the bytes of the others."""
    is_live, is_used = table["live"] > 0, places["length"] > 0
    saved = np.zeros(len(places), _PLACE)
    saved["page"] = (np.cumsum(is_live) - 1)[places["page"] * is_used] * is_used
    saved["offset"] = places["offset"] * is_used
    described: list[Manifest] = []
    sealed, parts = [], [Part.of(saved)]
    for page, size, is_wanted in zip(pages, table["filled"].tolist(), is_live):
        if page and is_wanted:
            if file := page.file:  # It may have been filled further, and sealed, since the capture.
                described.append({"bytes": file.size, "file": file.name, "checksum": file.checksum})
                sealed.append(page)
            else:
                described.append({"bytes": size})
                parts.append(Part.of(page.data[:size]))
    allocator.keep(sealed)
    return {"pages": described, "directory": allocator.directory}, parts


def files_named(manifest: Manifest) -> list[str]:
    return [page["file"] for page in manifest.get("pages", ()) if "file" in page]


def read_referred(
    manifest: Manifest, body: Body, payload_refs: np.ndarray, allocator: PageAllocator
) -> Generator[np.ndarray, None, Filled]:
    yield (places := body.array((len(payload_refs),), _PLACE, "places"))
    pages = []
    for described in manifest["pages"]:
        size = count_in(described, "bytes", _LARGEST_PAGE)
        if "file" in described:
            file = PageFile(described["file"], size, described["checksum"])
            pages.append(allocator.reopen(file, manifest["directory"]))
        else:
            body.claim(size, "a page")
            pages.append(page := allocator.allocate(size + SLACK))
            yield page.data[:size]
            allocator.close(page, size)
    payload_refs["address"] = 0
    used = np.flatnonzero(payload_refs["length"])
    payload_refs["address"][used] = _addresses(pages, places[used], payload_refs["length"][used])
    return Filled(pages, places["page"].copy())


def read_end_to_end(
    body: Body, payload_refs: np.ndarray, allocator: PageAllocator, page_bytes: Callable[[int], int]
) -> Generator[np.ndarray, None, Filled]:
    """Into pages of about `page_bytes(all payloads' bytes)`, each of which is sealed in turn."""
    body.claim(total := total_length(payload_refs), "frames")
    pages, counts = [], []
    for portion in portions(payload_refs, page_bytes(total)):
        pages.append(page := allocator.allocate((size := total_length(portion)) + SLACK))
        counts.append(len(portion))
        lay_end_to_end(portion, page.data)
        yield page.data[:size]
        allocator.close(page, size)
        allocator.flush()
    return Filled(pages, np.repeat(np.arange(len(pages), dtype=np.int32), counts))


def _addresses(pages: list[Page], places: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    numbers, offsets = places["page"], places["offset"].astype(np.int64)
    sizes = np.array([len(page.data) - SLACK for page in pages], np.int64)
    if (numbers < 0).any() or (offsets < 0).any() or (offsets + lengths > sizes[numbers]).any():
        raise damaged("a frame lies outside its page")
    addresses = np.array([locate_array(page.data) for page in pages], np.int64)[numbers] + offsets
    order = np.argsort(addresses)
    if (np.diff(addresses[order]) < lengths[order][:-1]).any():
        raise damaged("two frames overlap")
    return addresses
