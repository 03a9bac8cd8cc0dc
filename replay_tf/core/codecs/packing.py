"""Compressed frames as bytes: the one encoding that snapshots, actors and Ray's shards share.

A manifest has a description of each codec. The bytes are an entry for each frame, then the codecs'
dictionaries, each after its palette if it has one, and then the payloads. Over a connection, the
references that have crossed before are left out.

A description is None for UNCOMPRESSED. Otherwise it is a dict with some of these keys:

    codec                     The codec's name. Copy runs leave it out beside a dictionary's keys.
    book_of                   The number of an earlier codec whose dictionary this one shares.
    frame_bytes, references   The size and the count of its dictionary's references.
    palette                   The name of the format of its dictionary's palette.
    id, capacity, known       Over a connection: which dictionary it is, how many references it has
                              room for, and how many are left out.
"""

from collections.abc import Callable, Generator, Iterator, Mapping

import numpy as np

from replay_tf.core.codecs.choice import WITH_DICTIONARIES
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary
from replay_tf.core.codecs.palettes.codec import WITH_PALETTES
from replay_tf.core.codecs.palettes.palette import FORMATS, Palette
from replay_tf.core.codecs.payload_refs import MAX_DICTIONARY_BYTES, MAX_REFERENCES, PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads, lay_end_to_end, total_length
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.snapshots.saving import Body, BytesLike, Part, as_bytes, count_in, damaged

_FindCodec = Callable[[str], Codec]  # It finds a codec that has no dictionary, by its name.
_ENTRY = np.dtype([("length", "<i4"), ("codec", "<i4")])
_DEFAULT_CODEC = "runs"
_PORTION_BYTES = 1 << 22


def pack(frames: Payloads, known: Mapping[str, int] | None = None) -> tuple[list, list[Part]]:
    """Returns what `pack_tables` does, with the payloads as one more part."""
    descriptions, parts = pack_tables(frames, known)
    return descriptions, [*parts, Part(total_length(frames.payload_refs), _payloads(frames))]


def pack_tables(
    frames: Payloads, known: Mapping[str, int] | None = None
) -> tuple[list, list[Part]]:
    """Returns the codecs' descriptions, and the parts that come before the payloads.

    Over a connection, `known` gives by a dictionary's id how many references the other end has.
    """
    descriptions: list = []
    parts = [Part(_ENTRY.itemsize * len(frames.payload_refs), _entries(frames.payload_refs))]
    described_with: dict[Dictionary, int] = {}  # The number of each dictionary's first codec.
    for number, codec in enumerate(frames.codecs):
        description: dict[str, object] = {"codec": codec.name}
        dictionary = codec.dictionary
        if dictionary in described_with:
            description["book_of"] = described_with[dictionary]
        elif dictionary:
            described_with[dictionary] = number
            fields, dictionary_parts = _pack_dictionary(dictionary, known)
            description = fields if codec.name == _DEFAULT_CODEC else description | fields
            parts += dictionary_parts
        descriptions.append(None if codec is UNCOMPRESSED else description)
    return descriptions, parts


def _pack_dictionary(
    dictionary: Dictionary, known: Mapping[str, int] | None
) -> tuple[dict[str, object], list[Part]]:
    """Returns a dictionary's keys for a description, and its parts."""
    # Another thread may be adding references and palette entries. So the count is read once, and
    # before the palette is copied.
    count, size = dictionary.count, dictionary.frame_bytes
    first = known.get(dictionary.id, 0) if known else 0
    fields: dict[str, object] = {"frame_bytes": size, "references": count}
    parts = [Part.of(dictionary.array[first * size : count * size])]
    if known is not None:
        fields.update(id=dictionary.id, capacity=dictionary.capacity, known=first)
    if dictionary.palette:
        fields["palette"] = dictionary.palette.format.name
        entries = dictionary.palette.entries.tobytes()
        parts.insert(0, Part(len(entries), [entries]))
    return fields, parts


def unpack_message(
    descriptions: list, count: int, data: BytesLike, named: _FindCodec, held: dict[str, Dictionary]
) -> Payloads:
    """Returns the `count` frames of a message. Their one owner has the payloads end to end.

    `held` has the dictionaries that have crossed before, by their ids, and gets the new ones.
    """
    body = Body(len(data))
    rest = as_bytes(data)
    reading = read_tables(descriptions, count, body, named, held)
    try:
        while True:
            target = as_bytes(next(reading))
            target[:], rest = rest[: len(target)], rest[len(target) :]
    except StopIteration as stop:
        frames: Payloads = stop.value
    body.claim(total_length(frames.payload_refs), "frames")
    body.check_finished()
    space = np.frombuffer(bytearray().join([rest, bytes(SLACK)]), np.uint8)
    lay_end_to_end(frames.payload_refs, space)
    return frames._replace(owners=space)


def read_tables(
    descriptions: list,
    count: int,
    body: Body,
    named: _FindCodec,
    held: dict[str, Dictionary] | None,
) -> Generator[np.ndarray, None, Payloads]:
    """Reads all but the payloads, by yielding arrays to be filled. A snapshot has no `held`.

    The frames that it returns have no addresses yet, and none is safe to decode before
    `Payloads.is_sound` says so.
    """
    entries = body.array((count,), _ENTRY, "frame table")
    yield entries
    codecs: list[Codec] = []
    for description in descriptions:
        if description is None:
            codecs.append(UNCOMPRESSED)
            continue
        dictionary = None
        if "references" in description:
            dictionary = yield from _read_dictionary(description, body, held)
        elif "book_of" in description:
            dictionary = codecs[count_in(description, "book_of")].dictionary
        name = description.get("codec", _DEFAULT_CODEC)
        makers = WITH_PALETTES if dictionary and dictionary.palette else WITH_DICTIONARIES
        codecs.append(dictionary.codec(makers[name]) if dictionary else named(name))
    # UNCOMPRESSED must be the first codec. Anywhere else, it fills a number that is not in use.
    usable = np.array([(codec is UNCOMPRESSED) == (at == 0) for at, codec in enumerate(codecs)])
    payload_refs = np.empty(count, PAYLOAD_REF)
    if not (usable[0] and _copy_if_sound(entries, usable, payload_refs)):
        raise damaged("its frame table is out of range")
    return Payloads(payload_refs, codecs, [])


@kernel
def _copy_if_sound(entries: np.ndarray, usable: np.ndarray, payload_refs: np.ndarray) -> bool:
    for entry, ref in zip(entries, payload_refs):
        if entry.length < 0 or not (0 <= entry.codec < len(usable) and usable[entry.codec]):
            return False
        ref.length, ref.codec = entry.length, entry.codec
    return True


def _read_dictionary(
    description: dict, body: Body, held: dict[str, Dictionary] | None
) -> Generator[np.ndarray, None, Dictionary]:
    """Reads a new dictionary, or what is new in one of those `held`."""
    capacity = count_in(description, "references" if held is None else "capacity", MAX_REFERENCES)
    size = count_in(description, "frame_bytes", MAX_DICTIONARY_BYTES // capacity)
    dictionary = None if held is None else held.get(description["id"])
    if dictionary is None:
        dictionary = Dictionary(size, capacity, None if held is None else description["id"])
        if "palette" in description:
            dictionary.palette = Palette(FORMATS[description["palette"]])
    if palette := dictionary.palette:
        entries = body.array(palette.entries.shape, palette.entries.dtype, "palette")
        yield entries
        palette.merge(entries)
    count = count_in(description, "references", dictionary.capacity)
    first = 0 if held is None else count_in(description, "known", min(count, dictionary.count))
    body.claim((count - first) * dictionary.frame_bytes, "reference frames")
    # Another message in flight may have brought some of them already. Those are skipped.
    yield np.empty((min(count, dictionary.count) - first) * dictionary.frame_bytes, np.uint8)
    yield dictionary.array[dictionary.nbytes : count * dictionary.frame_bytes]
    dictionary.count = max(count, dictionary.count)
    if held is not None:
        held[dictionary.id] = dictionary
    return dictionary


def _entries(payload_refs: np.ndarray) -> Iterator[np.ndarray]:
    """Yields the frames' entries, which are copied only when the part is written."""
    yield payload_refs[["length", "codec"]].astype(_ENTRY)


def _payloads(frames: Payloads) -> Iterator[np.ndarray]:
    """Yields the payloads. It holds the frames' owners, so that they outlive their eviction."""
    for portion in portions(frames.payload_refs, _PORTION_BYTES):
        yield frames._replace(payload_refs=portion).end_to_end()


def portions(payload_refs: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Yields slices of a list of payload refs, whose payloads take about `size` bytes each."""
    ends = np.cumsum(payload_refs["length"], dtype=np.int64)
    first = 0
    while first < len(ends):
        start = ends[first - 1] if first else 0
        stop = max(int(np.searchsorted(ends, start + size, "right")), first + 1)
        yield payload_refs[first:stop]
        first = stop
