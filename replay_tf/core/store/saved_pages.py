"""The two ways in which a snapshot has payloads: end to end, or in pages that may be files."""

from collections.abc import Callable, Generator, Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core.compression.packing import portions
from replay_tf.core.compression.payloads import lay_end_to_end, total_length
from replay_tf.core.kernels.stacks import locate_array
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.store.pages import Page, PageAllocator, PageFile
from replay_tf.core.support.saving import Body, Captured, Manifest, Part, count_in, damaged

_PLACE = np.dtype([("page", "<i4"), ("offset", "<i4")])
_LARGEST_PAGE = (1 << 31) - 1


class Filled(NamedTuple):
    """What has been read. The sources have their addresses now."""

    pages: list[Page]  # Each is full, but for SLACK.
    numbers: np.ndarray  # Of each source's page.


def refer(
    pages: Sequence[Page | None],
    table: np.ndarray,
    places: np.ndarray,
    allocator: PageAllocator,
) -> Captured:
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
    manifest: Manifest, body: Body, sources: np.ndarray, allocator: PageAllocator
) -> Generator[np.ndarray, None, Filled]:
    yield (places := body.array((len(sources),), _PLACE, "places"))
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
    sources["address"] = 0
    used = np.flatnonzero(sources["length"])
    sources["address"][used] = _addresses(pages, places[used], sources["length"][used])
    return Filled(pages, places["page"].copy())


def read_end_to_end(
    body: Body, sources: np.ndarray, allocator: PageAllocator, page_bytes: Callable[[int], int]
) -> Generator[np.ndarray, None, Filled]:
    """Into pages of about `page_bytes(all payloads' bytes)`, each of which is sealed in turn."""
    body.claim(total := total_length(sources), "frames")
    pages, counts = [], []
    for portion in portions(sources, page_bytes(total)):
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
