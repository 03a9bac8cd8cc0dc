"""Frames as a palette's codes, which another codec compresses."""

import functools
from collections.abc import Callable

import numpy as np

from replay_tf.core.codecs import differences
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary
from replay_tf.core.codecs.copy_runs import CopyRuns
from replay_tf.core.codecs.palettes import kernels as palette_kernels
from replay_tf.core.codecs.residuals import WORDS
from replay_tf.core.codecs.stacks import DECODERS
from replay_tf.core.codecs.zstd import Zstd
from replay_tf.core.jit.decorators import Kernel, kernel

_PREFIX = "palette, "
_compiled = functools.cache(kernel)


class Paletted(Codec):
    """Wraps an inner codec, whose frames are codes. Their dictionary has the palette."""

    dictionary: Dictionary

    def __init__(self, make_inner: Callable[[Dictionary], Codec], dictionary: Dictionary) -> None:
        assert dictionary.palette
        self.dictionary = dictionary
        self._palette = dictionary.palette
        self._inner = make_inner(dictionary)
        self.name = _PREFIX + self._inner.name
        self.spills = self._inner.spills
        self._addresses = np.zeros(1, palette_kernels.ADDRESSES)
        self._addresses["references"] = dictionary.address
        self._addresses["entries"] = dictionary.palette.entries.ctypes.data

    @property
    def decode(self) -> Kernel | None:
        is_compiled = self._inner is UNCOMPRESSED or self._inner.decode
        return palette_kernels.decoder(self._palette.format) if is_compiled else None

    @property
    def dictionary_address(self) -> int:
        # Only now is the inner decoder compiled, which a process that only encodes never needs.
        self._addresses["inner_decoder"] = DECODERS.address_of(self._inner.decode)
        return self._addresses.ctypes.data

    def decompress(self, payload: bytes, size: int) -> np.ndarray:
        codes = bytearray(self._inner.decompress(payload, self.dictionary.frame_bytes))
        frame = np.empty(size, np.uint8)
        decode = _compiled(palette_kernels.decoder(self._palette.format))
        decode(np.frombuffer(codes, np.uint8), self._addresses.view(np.uint8), frame, size)
        return frame

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        dictionary = self.dictionary
        fits = (
            size == dictionary.decoded_bytes
            and dictionary.frame_bytes % self._palette.format.tables == 0
        )
        return fits and self._inner.is_sound(payload_refs, dictionary.frame_bytes)


_INNER: dict[str, Callable[[Dictionary], Codec]] = {
    UNCOMPRESSED.name: lambda _: UNCOMPRESSED,
    Zstd.name: lambda _: Zstd(),
    CopyRuns.name: CopyRuns,
    **{kind.name: kind for kind in differences.CODECS if kind.kind != WORDS},
}
# The codecs of a dictionary that has a palette, by name.
WITH_PALETTES: dict[str, Callable[[Dictionary], Codec]] = {
    _PREFIX + name: functools.partial(Paletted, make_inner) for name, make_inner in _INNER.items()
}


def wrapping(inner: Codec, dictionary: Dictionary) -> Codec:
    """Returns the codec for frames whose codes `inner` compressed, with this dictionary's palette."""
    return dictionary.codec(WITH_PALETTES[_PREFIX + inner.name])
