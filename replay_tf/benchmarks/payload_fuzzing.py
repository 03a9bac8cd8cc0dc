"""Mutated payloads, for the compiled decoders. Run it with every kernel's bounds checks on."""

import collections
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core.compression.books import BookWriter
from replay_tf.core.compression.codec import Codec, StagedFrame
from replay_tf.core.compression.differences import Predictor
from replay_tf.core.compression.payloads import Payloads
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.spec.arrays import ArraySpec

_SPECS = [
    *(ArraySpec(shape, np.uint8) for shape in [(13, 37), (13, 37, 3), (13, 37, 4), (3, 13, 37)]),
    ArraySpec((13, 37), np.uint16),
]
_MARGIN = 1 << 12
Mutate = Callable[[bytes, np.random.Generator], bytes]


def fuzz_payloads(trials: int, mutate: Mutate) -> dict[str, int]:
    """Raises if a payload passes `is_sound` and then touches memory that is not its own."""
    random, counts = np.random.default_rng(0), collections.Counter[str]()
    originals = [payload for spec in _SPECS for payload in _payloads(spec, random)]
    decoders = {type(codec): codec.decode for _, codec in originals}
    compiled = {kind: kernel(decode) for kind, decode in decoders.items()}
    for trial in range(trials):
        payload, codec = originals[trial % len(originals)]
        assert codec.book
        payload = mutate(payload, random) or payload
        is_sound = Payloads.of([(payload, codec)]).is_sound(codec.book.frame_bytes)
        counts["payloads decoded" if is_sound else "payloads refused"] += 1
        # Predictions are read by address, which no check sees: what lies around must not matter.
        if (
            is_sound
            and len({_decoded(compiled[type(codec)], payload, codec, fill) for fill in (0, 0xA5)})
            > 1
        ):
            raise AssertionError(f"{codec.name} read beyond its frame or its book: {payload!r}")
    return counts


def _payloads(spec: ArraySpec, random: np.random.Generator) -> list[tuple[bytes, Codec]]:
    """Of an image that repeats itself, and is partly new, by both codecs."""
    size, predictor = spec.nbytes, Predictor.of(spec)
    assert predictor
    writer, frame = BookWriter(size, 3), StagedFrame.blank(size)
    pixels = np.resize(random.integers(0, 30, 21, np.uint8), size)
    for start in (size // 2, 0, size - size // 4):
        frame.data[:] = pixels.data
        writer.add_reference(frame)
        pixels[start : start + size // 5] = np.resize(random.integers(0, 9, 12), size // 5)
    frame.data[:] = pixels.data
    writer.runs.search_frames_too()
    codecs: dict[Any, Codec] = {
        writer.runs: writer.runs.codec,
        predictor: predictor.codec(writer.book),
    }
    return [
        (bytes(frame.payload[: encoder.encode(frame, writer.references, size)]), codec)
        for encoder, codec in codecs.items()
    ]


def _decoded(decode: Callable, payload: bytes, codec: Codec, fill: int) -> bytes:
    def surrounded(data: bytes) -> np.ndarray:
        margin = bytes([fill]) * _MARGIN
        return np.frombuffer(bytearray(margin + data + margin), np.uint8)[_MARGIN : SLACK - _MARGIN]

    assert codec.book
    size, book = codec.book.frame_bytes, codec.book.array[: codec.book.nbytes].tobytes()
    decode(surrounded(payload), surrounded(book), frame := surrounded(bytes([fill]) * size), size)
    return frame[:size].tobytes()
