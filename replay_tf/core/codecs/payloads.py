"""Compressed frames in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from replay_tf.core.codecs import strings
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec
from replay_tf.core.codecs.payload_refs import CODEC, DECODERS, PAYLOAD_REF
from replay_tf.core.jit.decorators import kernel, nogil_kernel
from replay_tf.core.jit.vectors import SLACK, address_of, bytes_at, copy_bytes
from replay_tf.core.spec.row_format import STRING


class ReadsAhead(Protocol):
    """Has the system fetch payloads from the disk before they are read."""

    address: int  # The address of its state, which `sampling/building.py` calls it by.

    def __call__(self, payload_refs: np.ndarray) -> None: ...


class Payloads(NamedTuple):
    """Some compressed frames, with all that it takes to decode them.

    Attributes:
        payload_refs: A PAYLOAD_REF for each frame, in any shape.
        codecs: The codecs by number. UNCOMPRESSED is the first, and also fills unused numbers.
        owners: Whatever keeps the payloads alive, and SLACK bytes after each.
        table: The `codec_table` of the codecs, if it is at hand.
        read_ahead: What fetches the payloads, if they may be on disk.
        checker: What `check` calls, if they may be in a mapped file.
    """

    payload_refs: np.ndarray
    codecs: Sequence[Codec]
    owners: Any
    table: np.ndarray | None = None
    read_ahead: ReadsAhead | None = None
    checker: Callable[[np.ndarray], None] | None = None

    @property
    def needs_python(self) -> bool:
        """Whether one of the codecs has no compiled decoder."""
        return None in [codec.decode for codec in self.codecs if codec is not UNCOMPRESSED]

    @property
    def is_slow(self) -> bool:
        """Whether one of the codecs is slow to decode."""
        return True in [codec.is_slow for codec in self.codecs]

    @classmethod
    def of(cls, frames: Sequence[tuple[bytes, Codec]]) -> "Payloads":
        """Returns a copy of some payloads, each of which is given with its codec."""
        payloads, used = zip(*frames) if frames else ((), ())
        codecs = list(dict.fromkeys([UNCOMPRESSED, *used]))
        payload_refs = np.empty(len(frames), PAYLOAD_REF)
        payload_refs["length"] = list(map(len, payloads))
        payload_refs["codec"] = list(map(codecs.index, used))
        owner = np.frombuffer(bytearray().join([*payloads, bytes(SLACK)]), np.uint8)
        lay_end_to_end(payload_refs, owner)
        return cls(payload_refs, codecs, owner)

    def check(self) -> None:
        """Raises a `SnapshotError` if a payload is in a damaged part of a mapped file.

        Call it before the payloads are read.
        """
        if self.checker:
            self.checker(self.payload_refs)

    def end_to_end(self) -> np.ndarray:
        """Returns a copy of a list of payloads, wherever they are."""
        self.check()
        if self.read_ahead:
            self.read_ahead(self.payload_refs)
        return joined(self.payload_refs)

    def at(self, index: np.ndarray | list[int] | slice) -> "Payloads":
        return self._replace(payload_refs=self.payload_refs[index])

    def by_codec_and_size(self, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """Yields the indices of the frames that share a codec and a size, with that size.

        `sizes` has each frame's size. Frames whose size is 0 are left out.
        """
        keys = sizes * len(self.codecs) + self.payload_refs["codec"]
        order = keys.argsort(kind="stable")
        keys = keys[order]
        boundaries = ((keys[1:] != keys[:-1]).nonzero()[0] + 1).tolist()
        for start, stop in zip([0, *boundaries], [*boundaries, len(order)]):
            size = int(sizes[order[start]]) if stop else 0
            if size:
                yield order[start:stop], size

    def is_sound(self, size: int) -> bool:
        """Returns whether these frames, which share a codec and a size, are safe to decode."""
        if size == STRING:
            return strings.are_sound(self.payload_refs)
        return self.codecs[self.payload_refs["codec"][0]].is_sound(self.payload_refs, size)


def codec_table(codecs: Sequence[Codec]) -> np.ndarray:
    """Returns a CODEC record for each codec, with no users, and compiles their decoders."""
    rows = [
        (DECODERS.address_of(codec.decode), codec.dictionary_address, codec.spills, 0, 0)
        for codec in codecs
    ]
    return np.array(rows, CODEC)


@kernel
def lay_end_to_end(payload_refs: np.ndarray, space: np.ndarray) -> None:
    """Points a list of payload refs, which have their lengths, at consecutive parts of `space`."""
    address = address_of(space)
    for ref in payload_refs:
        ref.address = address if ref.length else 0
        address += ref.length


@kernel
def total_length(payload_refs: np.ndarray) -> int:
    total = 0
    for ref in payload_refs:
        total += ref.length
    return total


def joined(payload_refs: np.ndarray) -> np.ndarray:
    """Returns a copy of a list of payloads, end to end."""
    copy = np.empty(total_length(payload_refs), np.uint8)
    _copy_end_to_end(payload_refs, copy)
    return copy


@nogil_kernel
def _copy_end_to_end(payload_refs: np.ndarray, output: np.ndarray) -> None:
    to = 0
    for ref in payload_refs:
        copy_bytes(output, to, bytes_at(ref.address, ref.length), 0, ref.length)
        to += ref.length
