"""Selections on their way from shards to the learner, with their frames still compressed."""

import collections
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.compression.codec import CodecSet
from replay_tf.core.compression.copy_runs import Book
from replay_tf.core.compression.decoding import packed_payloads
from replay_tf.core.kernels.runs import SLACK
from replay_tf.core.kernels.stacks import ADDRESS, BOOK, LENGTH, SOURCE_FIELDS, locate_array
from replay_tf.core.sampling.plans import Selection
from replay_tf.core.store.frame_store import source_book

_SHELF_BYTES = 1 << 30


class BookUpdate(NamedTuple):
    name: str
    frame_bytes: int
    capacity: int
    known: int  # How many references the learner said it has.
    references: bytes  # Those after them.


class Shipment(NamedTuple):
    selection: Selection  # Without its sources.
    frames: np.ndarray  # int32 [sample, time, slot]: a number into `table`.
    table: np.ndarray  # int32 [frame, (payload bytes, a number into `schemes`)]
    payloads: np.ndarray
    schemes: list[BookUpdate | str | None]


def ship(selection: Selection, name_of: Callable[[Book], str], known: dict[str, int]) -> Shipment:
    sources = selection.sources.reshape(-1, SOURCE_FIELDS)
    _, firsts, frames = np.unique(sources[:, ADDRESS], return_index=True, return_inverse=True)
    distinct = sources[firsts]
    books, numbers = np.unique(distinct[:, BOOK], return_inverse=True)
    held = {source_book(scheme, at): scheme for at, scheme in enumerate(selection.owners.schemes)}
    schemes: list = []
    for scheme in map(held.get, books.tolist()):
        if isinstance(scheme, Book):
            name, size = name_of(scheme), scheme.frame_bytes
            count = known.get(name, 0)
            added = scheme.array[count * size : scheme.nbytes].tobytes()
            schemes.append(BookUpdate(name, size, scheme.capacity, count, added))
        else:
            schemes.append(scheme and scheme.name)
    return Shipment(
        selection._replace(sources=np.empty(0), schemes=None, owners=None),
        frames.astype(np.int32).reshape(selection.sources.shape[:-1]),
        np.stack([distinct[:, LENGTH], numbers], axis=1).astype(np.int32),
        packed_payloads(distinct),
        schemes,
    )


class Shelf:
    """The learner's copies of one shard's books, so that each reference crosses once."""

    def __init__(self, codecs: CodecSet, shards: int) -> None:
        self._codecs, self._room = codecs, _SHELF_BYTES // shards
        self._books: collections.OrderedDict[str, Book] = collections.OrderedDict()

    def contents(self) -> dict[str, Book]:
        """Keep it until the shipment that was asked for with it has been unpacked."""
        return dict(self._books)

    def scheme(self, shipped: BookUpdate | str | None, lent: dict[str, Book]) -> Any:
        if not isinstance(shipped, BookUpdate):
            return shipped and self._codecs.named(shipped)
        book = lent.get(shipped.name) or self._books.get(shipped.name)
        book = book or Book(shipped.frame_bytes, shipped.capacity)
        # Another request in flight may have brought some of these already.
        book.extend(shipped.references[(book.count - shipped.known) * book.frame_bytes :])
        self._books[shipped.name] = book
        self._books.move_to_end(shipped.name)
        if shipped.references:
            while sum(kept.nbytes for kept in self._books.values()) > self._room:
                self._books.popitem(last=False)
        return book


def merged(shipments: Sequence[Shipment], schemes: Sequence[list], order: np.ndarray) -> Selection:
    """One selection of all shipments' samples, given each one's schemes, rearranged by `order`."""
    payloads = np.concatenate([*(part.payloads for part in shipments), np.zeros(SLACK, np.uint8)])
    address = locate_array(payloads)
    all_schemes: list = [None]
    sources = []
    for part, own in zip(shipments, schemes):
        books = [source_book(scheme, len(all_schemes) + at) for at, scheme in enumerate(own)]
        all_schemes += own
        lengths = part.table[:, 0].astype(np.int64)
        table = np.empty((len(lengths), SOURCE_FIELDS), np.int64)
        table[:, ADDRESS] = (address + np.cumsum(lengths) - lengths) * (lengths > 0)
        table[:, LENGTH], table[:, BOOK] = lengths, np.array(books, np.int64)[part.table[:, 1]]
        sources.append(table[part.frames])
        address += len(part.payloads)

    def joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays)[order]

    keys, masses, rows, counts, returns, *_ = zip(*(part.selection for part in shipments))
    has_codecs = any(scheme and not isinstance(scheme, Book) for scheme in all_schemes)
    return Selection(
        joined(keys),
        joined(masses),
        joined(rows),
        joined(counts),
        [joined(arrays) for arrays in zip(*returns)],
        joined(sources),
        all_schemes if has_codecs else None,
        (payloads, all_schemes),
        max(part.selection.batches_drawn for part in shipments),
    )
