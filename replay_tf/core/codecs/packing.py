"""Compressed frames as bytes: the one encoding that snapshots, actors and Ray's shards share.

It is a description of each codec, for a manifest, and then an entry for each frame, the codecs'
dictionaries, each after its palette if it has one, and the payloads. Over a connection, the references
that have crossed before are left out.
"""

import io
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import Any

import numpy as np

from replay_tf.core.codecs.choice import WITH_DICTIONARIES
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary
from replay_tf.core.codecs.palettes.codec import WITH_PALETTES
from replay_tf.core.codecs.palettes.palette import FORMATS, Palette
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads, joined, lay_end_to_end, total_length
from replay_tf.core.codecs.stacks import MAX_DICTIONARY_BYTES, MAX_REFERENCES
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.snapshots.saving import Body, Part, as_bytes, count_in, damaged

_Named = Callable[[str], Codec]  # Finds a codec that has no dictionary.
_ENTRY = np.dtype([("length", "<i4"), ("codec", "<i4")])
_UNNAMED = "runs"  # What a dictionary with no codec's name is for.
_PORTION_BYTES = 1 << 22


def pack(frames: Payloads, known: Mapping[str, int] | None = None) -> tuple[list, list[Part]]:
    """The codecs' descriptions, and parts of which the last is the payloads.

    Over a connection, `known` says how many references the other end has of each dictionary, by its id.
    """
    descriptions: list = []
    parts = [Part(_ENTRY.itemsize * len(frames.payload_refs), _entries(frames.payload_refs))]
    firsts: dict[
        Dictionary, int
    ] = {}  # The number of the codec that each dictionary is described with.
    for number, codec in enumerate(frames.codecs):
        descriptions.append(None if codec is UNCOMPRESSED else {"codec": codec.name})
        if (dictionary := codec.dictionary) and firsts.setdefault(dictionary, number) < number:
            descriptions[-1]["book_of"] = firsts[dictionary]
        elif dictionary:
            first, count, size = (
                (known or {}).get(dictionary.id, 0),
                dictionary.count,
                dictionary.frame_bytes,
            )
            descriptions[-1].update(frame_bytes=size, references=count)
            if codec.name == _UNNAMED:
                del descriptions[-1]["codec"]
            if known is not None:
                descriptions[-1].update(id=dictionary.id, capacity=dictionary.capacity, known=first)
            if dictionary.palette:
                descriptions[-1]["palette"] = dictionary.palette.format.name
                entries = (
                    dictionary.palette.entries.tobytes()
                )  # A copy, since more may be set meanwhile.
                parts.append(Part(len(entries), [entries]))
            parts.append(Part.of(dictionary.array[first * size : count * size]))
    return descriptions, [*parts, Part(total_length(frames.payload_refs), _payloads(frames))]


def unpack_message(
    descriptions: list, count: int, data: bytes, named: _Named, held: dict[str, Dictionary]
) -> Payloads:
    """The `count` frames of a message. Their one owner has them end to end.

    `held` has the dictionaries that have crossed before, by their ids, and gets the new ones.
    """
    body, file = Body(len(data)), io.BytesIO(data)
    reading = read_tables(descriptions, count, body, named, held)
    try:
        while True:
            file.readinto(as_bytes(next(reading)))
    except StopIteration as stop:
        body.claim(total_length(stop.value.payload_refs), "frames")
        body.check_finished()
        space = np.frombuffer(bytearray(file.read() + bytes(SLACK)), np.uint8)
        lay_end_to_end(stop.value.payload_refs, space)
        return stop.value._replace(owners=space)


def read_tables(
    descriptions: list, count: int, body: Body, named: _Named, held: dict[str, Dictionary] | None
) -> Generator[np.ndarray, None, Payloads]:
    """All but the payloads, whose payload_refs have no addresses yet.

    No frame is safe to decode before `Payloads.is_sound` says so.
    """
    yield (entries := body.array((count,), _ENTRY, "frame table"))
    codecs: list[Codec] = []
    for described in descriptions:
        dictionary = None
        if described is None:
            codecs.append(UNCOMPRESSED)
            continue
        if "references" in described:
            dictionary = yield from _read_dictionary(described, body, held)
        elif "book_of" in described:
            dictionary = codecs[count_in(described, "book_of")].dictionary
        name = described.get("codec", _UNNAMED)
        kinds = WITH_PALETTES if dictionary and dictionary.palette else WITH_DICTIONARIES
        codecs.append(dictionary.codec(kinds[name]) if dictionary else named(name))
    usable = np.array([(codec is UNCOMPRESSED) == (at == 0) for at, codec in enumerate(codecs)])
    if not (
        usable[0] and _copy_if_sound(entries, usable, payload_refs := np.empty(count, PAYLOAD_REF))
    ):
        raise damaged("its frame table is out of range")
    return Payloads(payload_refs, codecs, [])


@kernel
def _copy_if_sound(entries: np.ndarray, usable: np.ndarray, payload_refs: np.ndarray) -> bool:
    for entry, source in zip(entries, payload_refs):
        if entry.length < 0 or not (0 <= entry.codec < len(usable) and usable[entry.codec]):
            return False
        source.length, source.codec = entry.length, entry.codec
    return True


def _read_dictionary(
    described: Any, body: Body, held: dict[str, Dictionary] | None
) -> Generator[np.ndarray, None, Dictionary]:
    capacity = count_in(described, "references" if held is None else "capacity", MAX_REFERENCES)
    size = count_in(described, "frame_bytes", MAX_DICTIONARY_BYTES // capacity)
    dictionary = None if held is None else held.get(described["id"])
    if dictionary is None:
        dictionary = Dictionary(size, capacity, None if held is None else described["id"])
        if "palette" in described:
            dictionary.palette = Palette(FORMATS[described["palette"]])
    if palette := dictionary.palette:
        yield (entries := body.array(palette.entries.shape, palette.entries.dtype, "palette"))
        palette.merge(entries)
    count = count_in(described, "references", dictionary.capacity)
    first = 0 if held is None else count_in(described, "known", min(count, dictionary.count))
    body.claim((count - first) * dictionary.frame_bytes, "reference frames")
    # Another message in flight may have brought some of them already.
    yield np.empty((min(count, dictionary.count) - first) * dictionary.frame_bytes, np.uint8)
    yield dictionary.array[dictionary.nbytes : count * dictionary.frame_bytes]
    dictionary.count = max(count, dictionary.count)
    if held is not None:
        held[dictionary.id] = dictionary
    return dictionary


def _entries(payload_refs: np.ndarray) -> Iterator[np.ndarray]:
    yield payload_refs[["length", "codec"]].astype(_ENTRY)


def _payloads(frames: Payloads) -> Iterator[np.ndarray]:
    """It holds the frames' owners, so that the payloads outlive their eviction."""
    for portion in portions(frames.payload_refs, _PORTION_BYTES):
        if frames.read_ahead:
            frames.read_ahead(portion)
        yield joined(portion)


def portions(payload_refs: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Slices whose payloads take about `size` bytes."""
    ends, first = np.cumsum(payload_refs["length"], dtype=np.int64), 0
    while first < len(ends):
        start = ends[first - 1] if first else 0
        stop = max(int(np.searchsorted(ends, start + size, "right")), first + 1)
        yield payload_refs[first:stop]
        first = stop
