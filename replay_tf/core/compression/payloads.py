"""Compressed frames in memory."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.compression.codec import UNCOMPRESSED, Codec
from replay_tf.core.kernels import stacks
from replay_tf.core.kernels.index import CODEC
from replay_tf.core.kernels.stacks import DECODERS, RAW, SOURCE
from replay_tf.core.kernels.vectors import SLACK


class Payloads(NamedTuple):
    sources: np.ndarray  # SOURCE, in any shape.
    codecs: Sequence[Codec]  # By number. UNCOMPRESSED is the first, and fills unused places.
    owners: Any  # Keeps the payloads alive, and SLACK bytes after each.
    table: np.ndarray | None = None  # The `codec_table` of the codecs, if it is at hand.
    is_compiled: bool = False  # It is known that no source needs `Codec.decompress`.

    @classmethod
    def of(cls, frames: Sequence[tuple[bytes, Codec]]) -> "Payloads":
        payloads, used = zip(*frames) if frames else ((), ())
        codecs, sources = list(dict.fromkeys([UNCOMPRESSED, *used])), np.empty(len(frames), SOURCE)
        sources["length"], sources["codec"] = [*map(len, payloads)], [*map(codecs.index, used)]
        owner = np.frombuffer(bytearray().join([*payloads, bytes(SLACK)]), np.uint8)
        lay_end_to_end(sources, owner)
        return cls(sources, codecs, owner)

    @classmethod
    def concatenated(cls, parts: Sequence["Payloads"]) -> "Payloads":
        codecs: list[Codec] = [UNCOMPRESSED]
        sources = []
        for part in parts:
            sources.append(part.sources.copy())
            sources[-1]["codec"] += (len(codecs) - 1) * (part.sources["codec"] != RAW)
            codecs += part.codecs[1:]
        return cls(np.concatenate(sources), codecs, parts)

    def at(self, numbers: Any) -> "Payloads":
        return self._replace(sources=self.sources[numbers])

    def listed(self) -> Iterator[tuple[bytes, Codec]]:
        """Copies, as `of` takes them."""
        read = io.BytesIO(joined(self.sources).data).read
        codecs = map(self.codecs.__getitem__, self.sources["codec"].tolist())
        return zip(map(read, self.sources["length"].tolist()), codecs)

    def distinct(self) -> tuple["Payloads", np.ndarray]:
        """A list of each payload once, with no unused codec, and every source's number in it."""
        flat = self.sources.reshape(-1)
        _, firsts, numbers = np.unique(flat["address"], return_index=True, return_inverse=True)
        sources = flat[firsts]
        used = np.union1d([RAW], sources["codec"])
        sources["codec"] = np.searchsorted(used, sources["codec"])
        codecs = [self.codecs[number] for number in used]
        return Payloads(sources, codecs, self.owners), numbers.reshape(self.sources.shape)

    def groups(self, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """The numbers of frames of one codec and one size, and that size, unless it is 0."""
        groups = sizes * len(self.codecs) + self.sources["codec"]
        order = np.argsort(groups, kind="stable")
        for frames in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1):
            if len(frames) and sizes[frames[0]]:
                yield frames, int(sizes[frames[0]])

    def is_sound(self, size: int) -> bool:
        """For one of the `groups`: whether it is safe to decode."""
        return self.codecs[self.sources["codec"][0]].is_sound(self.sources, size)


def codec_table(codecs: Sequence[Codec]) -> np.ndarray:
    """The codecs as kernels take them."""
    rows = [
        (DECODERS.address_of(codec.decode), codec.book.address if codec.book else 0, 0, 0)
        for codec in codecs
    ]
    return np.array(rows, CODEC)


def lay_end_to_end(sources: np.ndarray, space: np.ndarray) -> None:
    """Gives a list of sources with lengths their addresses in `space`."""
    lengths = sources["length"]
    starts = lengths.cumsum(dtype=np.int64) - lengths
    sources["address"] = (stacks.locate_array(space) + starts) * (lengths > 0)


def joined(sources: np.ndarray) -> np.ndarray:
    """A copy of the payloads of a list of sources, end to end."""
    copy = np.empty(sources["length"].sum(dtype=np.int64), np.uint8)
    stacks.join_payloads(sources, copy)
    return copy
