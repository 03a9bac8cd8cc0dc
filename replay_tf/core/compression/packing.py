"""Compressed frames as bytes: the one encoding that snapshots, actors and Ray's shards share.

It is a description of each codec, for a manifest, and then an entry for each frame, the codecs'
books, each after its palette if it has one, and the payloads. Over a connection, the references
that have crossed before are left out.
"""

import io
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from replay_tf.core.compression.choice import WITH_BOOKS
from replay_tf.core.compression.codec import UNCOMPRESSED, Book, Codec
from replay_tf.core.compression.palette import FORMATS, Palette
from replay_tf.core.compression.paletted import WITH_PALETTES
from replay_tf.core.compression.payloads import Payloads, joined, lay_end_to_end, total_length
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.stacks import MAX_BOOK_BYTES, MAX_REFERENCES, SOURCE
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.support.saving import Body, Part, as_bytes, count_in, damaged

_Named = Callable[[str], Codec]  # Finds a codec that has no book.
_ENTRY = np.dtype([("length", "<i4"), ("codec", "<i4")])
_UNNAMED = "runs"  # What a book with no codec's name is for.
_PORTION_BYTES = 1 << 22


def pack(frames: Payloads, known: Mapping[str, int] | None = None) -> tuple[list, list[Part]]:
    """The codecs' descriptions, and parts of which the last is the payloads.

    Over a connection, `known` says how many references the other end has of each book, by its id.
    """
    descriptions: list = []
    parts = [Part(_ENTRY.itemsize * len(frames.sources), _entries(frames.sources))]
    firsts: dict[Book, int] = {}  # The number of the codec that each book is described with.
    for number, codec in enumerate(frames.codecs):
        descriptions.append(None if codec is UNCOMPRESSED else {"codec": codec.name})
        if (book := codec.book) and firsts.setdefault(book, number) < number:
            descriptions[-1]["book_of"] = firsts[book]
        elif book:
            first, count, size = (known or {}).get(book.id, 0), book.count, book.frame_bytes
            descriptions[-1].update(frame_bytes=size, references=count)
            if codec.name == _UNNAMED:
                del descriptions[-1]["codec"]
            if known is not None:
                descriptions[-1].update(id=book.id, capacity=book.capacity, known=first)
            if book.palette:
                descriptions[-1]["palette"] = book.palette.format.name
                entries = book.palette.entries.tobytes()  # A copy, since more may be set meanwhile.
                parts.append(Part(len(entries), [entries]))
            parts.append(Part.of(book.array[first * size : count * size]))
    return descriptions, [*parts, Part(total_length(frames.sources), _payloads(frames))]


def unpack_message(
    descriptions: list, count: int, data: bytes, named: _Named, held: dict[str, Book]
) -> Payloads:
    """The `count` frames of a message. Their one owner has them end to end.

    `held` has the books that have crossed before, by their ids, and gets the new ones.
    """
    body, file = Body(len(data)), io.BytesIO(data)
    reading = read_tables(descriptions, count, body, named, held)
    try:
        while True:
            file.readinto(as_bytes(next(reading)))
    except StopIteration as stop:
        body.claim(total_length(stop.value.sources), "frames")
        body.check_finished()
        space = np.frombuffer(bytearray(file.read() + bytes(SLACK)), np.uint8)
        lay_end_to_end(stop.value.sources, space)
        return stop.value._replace(owners=space)


def read_tables(
    descriptions: list, count: int, body: Body, named: _Named, held: dict[str, Book] | None
) -> Generator[np.ndarray, None, Payloads]:
    """All but the payloads, whose sources have no addresses yet.

    No frame is safe to decode before `Payloads.is_sound` says so.
    """
    yield (entries := body.array((count,), _ENTRY, "frame table"))
    codecs: list[Codec] = []
    for described in descriptions:
        book = None
        if described is None:
            codecs.append(UNCOMPRESSED)
            continue
        if "references" in described:
            book = yield from _read_book(described, body, held)
        elif "book_of" in described:
            book = codecs[count_in(described, "book_of")].book
        name = described.get("codec", _UNNAMED)
        kinds = WITH_PALETTES if book and book.palette else WITH_BOOKS
        codecs.append(book.codec(kinds[name]) if book else named(name))
    usable = np.array([(codec is UNCOMPRESSED) == (at == 0) for at, codec in enumerate(codecs)])
    if not (usable[0] and _copy_if_sound(entries, usable, sources := np.empty(count, SOURCE))):
        raise damaged("its frame table is out of range")
    return Payloads(sources, codecs, [])


@kernel
def _copy_if_sound(entries: np.ndarray, usable: np.ndarray, sources: np.ndarray) -> bool:
    for entry, source in zip(entries, sources):
        if entry.length < 0 or not (0 <= entry.codec < len(usable) and usable[entry.codec]):
            return False
        source.length, source.codec = entry.length, entry.codec
    return True


def _read_book(
    described: Any, body: Body, held: dict[str, Book] | None
) -> Generator[np.ndarray, None, Book]:
    capacity = count_in(described, "references" if held is None else "capacity", MAX_REFERENCES)
    size = count_in(described, "frame_bytes", MAX_BOOK_BYTES // capacity)
    book = None if held is None else held.get(described["id"])
    if book is None:
        book = Book(size, capacity, None if held is None else described["id"])
        if "palette" in described:
            book.palette = Palette(FORMATS[described["palette"]])
    if palette := book.palette:
        yield (entries := body.array(palette.entries.shape, palette.entries.dtype, "palette"))
        palette.merge(entries)
    count = count_in(described, "references", book.capacity)
    first = 0 if held is None else count_in(described, "known", min(count, book.count))
    body.claim((count - first) * book.frame_bytes, "reference frames")
    # Another message in flight may have brought some of them already.
    yield np.empty((min(count, book.count) - first) * book.frame_bytes, np.uint8)
    yield book.array[book.nbytes : count * book.frame_bytes]
    book.count = max(count, book.count)
    if held is not None:
        held[book.id] = book
    return book


def _entries(sources: np.ndarray) -> Iterator[np.ndarray]:
    yield sources[["length", "codec"]].astype(_ENTRY)


def _payloads(frames: Payloads) -> Iterator[np.ndarray]:
    """It holds the frames' owners, so that the payloads outlive their eviction."""
    for portion in portions(frames.sources, _PORTION_BYTES):
        if frames.read_ahead:
            frames.read_ahead(portion)
        yield joined(portion)


def portions(sources: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Slices whose payloads take about `size` bytes."""
    ends, first = np.cumsum(sources["length"], dtype=np.int64), 0
    while first < len(ends):
        start = ends[first - 1] if first else 0
        stop = max(int(np.searchsorted(ends, start + size, "right")), first + 1)
        yield sources[first:stop]
        first = stop
