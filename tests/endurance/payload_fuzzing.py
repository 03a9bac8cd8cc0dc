"""Mutated payloads, for the compiled decoders. Run it with every kernel's bounds checks on."""

import collections
import ctypes
import functools
import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, StagedFrame
from replay_tf.core.codecs.dictionaries import DictionaryWriter
from replay_tf.core.codecs.differences.codec import Predictor
from replay_tf.core.codecs.palettes import codec as paletted
from replay_tf.core.codecs.palettes.kernels import ADDRESSES
from replay_tf.core.codecs.palettes.palette import FORMATS, Palette, PaletteFormat
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.codecs.snappy import Snappy
from replay_tf.core.codecs.zstd import Zstd
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.spec.arrays import ArraySpec

_SPECS = [
    *(ArraySpec(shape, np.uint8) for shape in [(13, 37), (13, 37, 3), (13, 37, 4), (3, 13, 37)]),
    ArraySpec((13, 37), np.uint16),
]
_MARGIN = 1 << 12
_compiled = functools.cache(kernel)
Mutate = Callable[[bytes, np.random.Generator], bytes]


class _Original(NamedTuple):
    """A sound payload, to be mutated."""

    payload: bytes
    codec: Codec
    size: int  # Its frame has this many bytes.


def fuzz_payloads(trials: int, mutate: Mutate) -> dict[str, int]:
    """Raises if a payload passes `is_sound` and then touches memory that is not its own."""
    random = np.random.default_rng(0)
    counts = collections.Counter[str]()
    originals = [one for spec in _SPECS for one in _with_dictionaries(spec, random)]
    originals += [one for format in FORMATS.values() for one in _with_palette(format, random)]
    originals += _without_dictionaries(random)
    originals = [one for one in originals if one.codec.decode]
    for trial in range(trials):
        payload, codec, size = originals[trial % len(originals)]
        payload = mutate(payload, random) or payload
        is_sound = Payloads.of([(payload, codec)]).is_sound(size)
        counts["payloads decoded" if is_sound else "payloads refused"] += 1
        # Predictions are read by address, which no check sees: what lies around must not matter.
        if is_sound and len({_decoded(payload, codec, size, fill) for fill in (0, 0xA5)}) > 1:
            raise AssertionError(
                f"{codec.name} read beyond its frame or its dictionary: {payload!r}"
            )
    return counts


def _with_dictionaries(spec: ArraySpec, random: np.random.Generator) -> list[_Original]:
    """Returns both codecs' payloads of an image that repeats itself and is partly new."""
    size = spec.nbytes
    predictor = Predictor.of(spec)
    assert predictor
    writer = DictionaryWriter(size, 3)
    frame = StagedFrame.blank(size)
    pixels = np.resize(random.integers(0, 30, 21, np.uint8), size)
    for start in (size // 2, 0, size - size // 4):
        frame.data[:] = pixels.data
        writer.add_reference(frame)
        pixels[start : start + size // 5] = np.resize(random.integers(0, 9, 12), size // 5)
    frame.data[:] = pixels.data
    writer.runs.search_frames_too()
    codecs: dict[Any, Codec] = {
        writer.runs: writer.runs.codec,
        predictor: predictor.codec(writer.dictionary),
    }
    originals = []
    for encoder, codec in codecs.items():
        length = encoder.encode(frame, writer.references, size)
        originals.append(_Original(bytes(frame.payload[:length]), codec, size))
    return originals


def _with_palette(format: PaletteFormat, random: np.random.Generator) -> list[_Original]:
    """Returns payloads of a palette's codes, in each kind of inner codec."""
    shape = (13, 37) if format.tables == 1 else (3, 13, 37) if format.is_planar else (13, 37, 3)
    inner = _with_dictionaries(ArraySpec(shape, np.uint8), random)
    dictionary = inner[0].codec.dictionary
    assert dictionary
    dictionary.palette = Palette(format)
    dictionary.palette.entries[:] = random.integers(1 << 16, size=dictionary.palette.entries.shape)
    codes = dictionary.array[: dictionary.frame_bytes].data
    inner.append(_Original(bytes(codes), UNCOMPRESSED, len(codes)))
    inner.append(_Original(Zstd().compress(codes), Zstd(), len(codes)))
    return [
        _Original(payload, paletted.wrapping(codec, dictionary), dictionary.decoded_bytes)
        for payload, codec, _ in inner
    ]


def _without_dictionaries(random: np.random.Generator) -> list[_Original]:
    """Returns payloads of frames that repeat themselves at several distances."""
    codecs = [Zstd(), Snappy()] if importlib.util.find_spec("cramjam") else [Zstd()]
    originals = []
    for periods in [(1, 3, 21), (7, 100, 2), (300, 40, 5)]:
        parts = [np.resize(random.integers(0, 30, period, np.uint8), 400) for period in periods]
        frame = np.concatenate(parts).data
        originals += [_Original(codec.compress(frame), codec, len(frame)) for codec in codecs]
    return originals


def _decoded(payload: bytes, codec: Codec, size: int, fill: int) -> bytes:
    """Decodes with `fill` all around the payload, the frame, and a dictionary with no palette."""

    def surrounded(data: bytes) -> np.ndarray:
        margin = bytes([fill]) * _MARGIN
        return np.frombuffer(bytearray(margin + data + margin), np.uint8)[_MARGIN : SLACK - _MARGIN]

    if codec.dictionary and codec.dictionary.palette:
        dictionary = ctypes.string_at(codec.dictionary_address, ADDRESSES.itemsize)
    else:
        dictionary = (
            codec.dictionary.array[: codec.dictionary.nbytes].tobytes() if codec.dictionary else b""
        )
    frame = surrounded(bytes([fill]) * size)
    _compiled(codec.decode)(surrounded(payload), surrounded(dictionary), frame, size)
    if not codec.spills and (frame[size:] != fill).any():
        raise AssertionError(f"{codec.name} wrote past its frame: {payload!r}")
    return frame[:size].tobytes()
