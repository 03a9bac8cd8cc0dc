"""Frames as a palette's codes, which another codec compresses."""

import functools

import numpy as np

from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary, MakeCodec
from replay_tf.core.codecs.copy_runs.codec import CopyRuns
from replay_tf.core.codecs.differences.codec import DIFFERENCES, NAMES
from replay_tf.core.codecs.differences.residuals import SIXTEEN_BIT
from replay_tf.core.codecs.palettes import kernels
from replay_tf.core.codecs.payload_refs import DECODERS
from replay_tf.core.codecs.zstd import Zstd
from replay_tf.core.jit.decorators import Kernel, kernel

_PREFIX = "palette, "
_compiled = functools.cache(kernel)


class Paletted(Codec):
    """Decodes a frame's codes with an inner codec, and looks them up in a palette."""

    dictionary: Dictionary

    def __init__(self, make_inner: MakeCodec, dictionary: Dictionary) -> None:
        assert dictionary.palette
        self.dictionary = dictionary
        self._palette = dictionary.palette
        self._inner = make_inner(dictionary)
        self.name = _PREFIX + self._inner.name
        self.spills = self._inner.spills
        self._addresses = np.zeros(1, kernels.ADDRESSES)
        self._addresses["references"] = dictionary.address
        self._addresses["entries"] = dictionary.palette.entries.ctypes.data

    @property
    def decode(self) -> Kernel | None:
        is_compiled = self._inner is UNCOMPRESSED or self._inner.decode
        return kernels.decoder(self._palette.format) if is_compiled else None

    @property
    def dictionary_address(self) -> int:
        # Only now is the inner decoder compiled, which a process that only encodes never needs.
        self._addresses["inner_decoder"] = DECODERS.address_of(self._inner.decode)
        return self._addresses.ctypes.data

    def decompress(self, payload: bytes, size: int) -> memoryview:
        codes = bytearray(self._inner.decompress(payload, self.dictionary.frame_bytes))
        frame = np.empty(size, np.uint8)
        decode = _compiled(kernels.decoder(self._palette.format))
        decode(np.frombuffer(codes, np.uint8), self._addresses.view(np.uint8), frame, size)
        return frame.data

    def is_sound(self, payload_refs: np.ndarray, size: int) -> bool:
        codes = self.dictionary.frame_bytes
        fits = size == self.dictionary.decoded_bytes and codes % self._palette.format.tables == 0
        return fits and self._inner.is_sound(payload_refs, codes)


_INNER: dict[str, MakeCodec] = {
    UNCOMPRESSED.name: lambda _: UNCOMPRESSED,
    Zstd.name: lambda _: Zstd(),
    CopyRuns.name: CopyRuns,
    **{name: make for name, make in DIFFERENCES.items() if name != NAMES[SIXTEEN_BIT]},
}
# This gives the codecs of a dictionary that has a palette, by name.
WITH_PALETTES: dict[str, MakeCodec] = {
    _PREFIX + name: functools.partial(Paletted, make_inner) for name, make_inner in _INNER.items()
}


def wrapping(inner: Codec, dictionary: Dictionary) -> Codec:
    """Returns the codec for frames whose codes, in this dictionary's palette, `inner` encoded."""
    return dictionary.codec(WITH_PALETTES[_PREFIX + inner.name])
