"""Frames as a palette's codes, which another codec compresses."""

import functools
from collections.abc import Callable

import numpy as np

from replay_tf.core.compression import differences, palette_kernels
from replay_tf.core.compression.codec import UNCOMPRESSED, Book, Codec
from replay_tf.core.compression.copy_runs import CopyRuns
from replay_tf.core.compression.zstd import Zstd
from replay_tf.core.kernels.jit import Kernel, kernel
from replay_tf.core.kernels.residuals import WORDS
from replay_tf.core.kernels.stacks import DECODERS

_PREFIX = "palette, "
_compiled = functools.cache(kernel)


class Paletted(Codec):
    """Wraps an inner codec, whose frames are codes. Their book has the palette."""

    book: Book

    def __init__(self, make_inner: Callable[[Book], Codec], book: Book) -> None:
        assert book.palette
        self.book = book
        self._palette = book.palette
        self._inner = make_inner(book)
        self.name = _PREFIX + self._inner.name
        self.spills = self._inner.spills
        self._addresses = np.zeros(1, palette_kernels.ADDRESSES)
        self._addresses["references"] = book.address
        self._addresses["entries"] = book.palette.entries.ctypes.data

    @property
    def decode(self) -> Kernel | None:
        is_compiled = self._inner is UNCOMPRESSED or self._inner.decode
        return palette_kernels.decoder(self._palette.format) if is_compiled else None

    @property
    def book_address(self) -> int:
        # Only now is the inner decoder compiled, which a process that only encodes never needs.
        self._addresses["inner_decoder"] = DECODERS.address_of(self._inner.decode)
        return self._addresses.ctypes.data

    def decompress(self, payload: bytes, size: int) -> np.ndarray:
        codes = bytearray(self._inner.decompress(payload, self.book.frame_bytes))
        frame = np.empty(size, np.uint8)
        decode = _compiled(palette_kernels.decoder(self._palette.format))
        decode(np.frombuffer(codes, np.uint8), self._addresses.view(np.uint8), frame, size)
        return frame

    def is_sound(self, sources: np.ndarray, size: int) -> bool:
        book = self.book
        fits = size == book.decoded_bytes and book.frame_bytes % self._palette.format.tables == 0
        return fits and self._inner.is_sound(sources, book.frame_bytes)


_INNER: dict[str, Callable[[Book], Codec]] = {
    UNCOMPRESSED.name: lambda _: UNCOMPRESSED,
    Zstd.name: lambda _: Zstd(),
    CopyRuns.name: CopyRuns,
    **{kind.name: kind for kind in differences.CODECS if kind.kind != WORDS},
}
# The codecs of a book that has a palette, by name.
WITH_PALETTES: dict[str, Callable[[Book], Codec]] = {
    _PREFIX + name: functools.partial(Paletted, make_inner) for name, make_inner in _INNER.items()
}


def wrapping(inner: Codec, book: Book) -> Codec:
    """Returns the codec for frames whose codes `inner` compressed, with this book's palette."""
    return book.codec(WITH_PALETTES[_PREFIX + inner.name])
