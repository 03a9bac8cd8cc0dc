"""The frame store's part of a snapshot: a table of frames, the books, then the payloads."""

from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.compression.codec import CodecSet
from replay_tf.core.compression.copy_runs import Book
from replay_tf.core.compression.decoding import decoded_frames, packed_payloads
from replay_tf.core.compression.encoder import Scheme
from replay_tf.core.kernels import index as kernels
from replay_tf.core.kernels.index import BYTES, IDS_ISSUED, OFFSET, PAGE, SCHEME, USERS, Index
from replay_tf.core.kernels.runs import MAX_BOOK_BYTES, MAX_REFERENCES, SLACK
from replay_tf.core.kernels.stacks import SOURCE_FIELDS, count_invalid
from replay_tf.core.snapshots.stream import Body, Part, count_in, damaged
from replay_tf.core.store.frame_store import (
    NO_TABLE,
    FrameStore,
    Holdings,
    page_table,
    source_book,
    table_cells,
)
from replay_tf.core.support import memory

_CHUNK_BYTES = 1 << 22
_MAX_FRAMES = (1 << 31) - 1


def capture(store: FrameStore) -> tuple[dict[str, Any], list[Part]]:
    """Call it under the owner's lock. It copies only the table of places."""
    index, pages, schemes = store.holdings
    places = index.places[: index.totals[IDS_ISSUED]].copy()
    users = index.schemes[:, USERS].tolist()
    schemes = tuple(scheme if used else None for scheme, used in zip(schemes, users))
    books = [(book, book.count) for book in schemes if isinstance(book, Book)]
    counts = dict(books)
    manifest = {
        "ids": len(places),
        "schemes": [_described(scheme, counts) for scheme in schemes],
    }
    frozen = index._replace(places=places, pages=index.pages.copy())
    payload_bytes = int(frozen.pages[:, kernels.LIVE].sum())
    return manifest, [
        Part(8 * len(places), _table(places)),
        *(Part.of(book.array[: count * book.frame_bytes]) for book, count in books),
        Part(payload_bytes, _payloads(frozen, pages)),
    ]


class FrameReader:
    """Reads what `capture` wrote, and then checks every frame by decoding it."""

    def __init__(self, store: FrameStore, manifest: dict[str, Any], codecs: CodecSet) -> None:
        self._store, self._manifest, self._codecs = store, manifest, codecs
        self.ids = count_in(manifest, "ids", _MAX_FRAMES)
        self._schemes: list[Scheme] = []
        self._pages: list[np.ndarray] = []

    def read(self, body: Body) -> Generator[np.ndarray, None, None]:
        table = body.array((self.ids, 2), np.int32, "frame table")
        yield table
        for described in self._manifest["schemes"]:
            scheme = self._scheme(described, body)
            self._schemes.append(scheme)
            if isinstance(scheme, Book):
                yield scheme.array[: scheme.nbytes]
        if (
            self._schemes[0] is not None
            or self.ids
            and (table.min() < 0 or table[:, 1].max() >= len(self._schemes))
        ):
            raise damaged("its frame table is out of range")
        self._identities, self._places = self._store.entries_for(self.ids)
        places = self._places[: self.ids]
        places[:, [BYTES, SCHEME]] = table
        ends = np.cumsum(table[:, 0], dtype=np.int64)
        total = int(ends[-1]) if self.ids else 0
        body.claim(total, "frames")
        for first, stop in _groups(ends, self._store.page_bytes(total)):
            start = ends[first] - table[first, 0]
            self._pages.append(memory.lazy_zeros(int(ends[stop - 1] - start) + SLACK))
            places[first:stop, PAGE] = len(self._pages)
            places[first:stop, OFFSET] = ends[first:stop] - table[first:stop, 0] - start
            yield self._pages[-1][:-SLACK]

    def finish(self, references: np.ndarray, sizes: np.ndarray) -> None:
        """Fills the store, given how often its owner refers to each id, and as what size."""
        places = self._places[: self.ids]
        if not np.array_equal(references > 0, places[:, BYTES] > 0):
            raise damaged("its steps and its frames do not match")
        live, unused = np.flatnonzero(references), np.flatnonzero(references == 0)
        places[unused] = 0
        places[unused[:-1], OFFSET] = unused[1:] + 1
        totals = np.zeros(kernels.TOTALS, np.int64)
        totals[[IDS_ISSUED, kernels.FRAME_COUNT]] = self.ids, len(live)
        totals[kernels.FIRST_UNUSED] = unused[0] + 1 if len(unused) else 0
        totals[kernels.REFERENCE_COUNT] = references.sum()
        users = np.bincount(places[live, SCHEME], minlength=len(self._schemes))
        books = [source_book(scheme, number) for number, scheme in enumerate(self._schemes)]
        identities = self._identities
        identities[: self.ids, kernels.REFERENCES] = references
        counts = np.stack([books, users, users], axis=1).astype(np.int64)
        index = Index(
            identities,
            self._places,
            memory.lazy_zeros(table_cells(len(live)), np.int32),
            NO_TABLE,
            totals,
            page_table(self._pages),
            counts,
        )
        self._store.holdings = Holdings(index, (None, *self._pages), tuple(self._schemes))
        groups = sizes[live] * len(self._schemes) + places[live, SCHEME]
        order = np.argsort(groups, kind="stable")
        for frames in np.split(live[order], np.flatnonzero(np.diff(groups[order])) + 1):
            if len(frames):
                identities[frames, :2] = self._digests(frames, int(sizes[frames[0]]))
        if not kernels.fill_table(index):
            raise damaged("it holds a frame twice")

    def _digests(self, frames: np.ndarray, size: int) -> np.ndarray:
        """For frames of one size and one scheme."""
        number = self._places[frames[0], SCHEME]
        scheme, sources = self._schemes[number], self._store.sources(frames)
        if isinstance(scheme, Book):
            is_sound = scheme.frame_bytes == size and not count_invalid(
                sources, scheme.nbytes, size
            )
        else:
            is_raw = number == 0 and (self._places[frames, BYTES] == size).all()
            is_sound = is_raw or scheme is not None
        if not is_sound:
            raise damaged("a frame's payload is malformed")
        digests = bytearray()
        try:
            for portion in decoded_frames(sources, size, self._schemes):
                digests += b"".join(map(xxh3_128_digest, portion))
        except MemoryError:
            raise
        except Exception as error:  # Each codec has errors of its own.
            raise damaged(f"a frame cannot be decompressed: {error!r:.200}") from error
        return np.frombuffer(digests, np.int64).reshape(-1, 2)

    def _scheme(self, described: Any, body: Body) -> Scheme:
        if described is None:
            return None
        if "codec" in described:
            return self._codecs.named(described["codec"])
        count = count_in(described, "references", MAX_REFERENCES)
        size = count_in(described, "frame_bytes", MAX_BOOK_BYTES // count)
        body.claim(count * size, "reference frames")
        book = Book(size, count)
        book.count = count
        return book


def _described(scheme: Scheme, counts: dict[Book, int]) -> dict[str, Any] | None:
    if isinstance(scheme, Book):
        return {"frame_bytes": scheme.frame_bytes, "references": counts[scheme]}
    return None if scheme is None else {"codec": scheme.name}


def _table(places: np.ndarray) -> Iterator[np.ndarray]:
    yield places[:, [BYTES, SCHEME]] * (places[:, [BYTES]] > 0)


def _payloads(index: Index, _pages: Any) -> Iterator[np.ndarray]:
    """`_pages` is held here so that the payloads outlive their eviction."""
    live = np.flatnonzero(index.places[:, BYTES])
    for first, stop in _groups(np.cumsum(index.places[live, BYTES], dtype=np.int64), _CHUNK_BYTES):
        sources = np.empty((stop - first, SOURCE_FIELDS), np.int64)
        kernels.describe_all(index, live[first:stop], sources)
        yield packed_payloads(sources)


def _groups(ends: np.ndarray, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of items that take about `size` bytes, given where each item ends."""
    first = 0
    while first < len(ends):
        start = ends[first - 1] if first else 0
        stop = max(int(np.searchsorted(ends, start + size, "right")), first + 1)
        yield first, stop
        first = stop
