"""Compressed frames in memory."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from replay_tf.core.codecs import stacks, strings
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec
from replay_tf.core.codecs.payload_refs import CODEC, PAYLOAD_REF, RAW
from replay_tf.core.codecs.stacks import DECODERS
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.vectors import SLACK, address_of
from replay_tf.core.spec.row_format import STRING


class ReadsAhead(Protocol):
    """Has the system fetch payloads from the disk before they are read."""

    address: int  # Of its state, for `sampling/building.py`.

    def __call__(self, payload_refs: np.ndarray) -> None: ...


class Payloads(NamedTuple):
    payload_refs: np.ndarray  # PAYLOAD_REF, in any shape.
    codecs: Sequence[Codec]  # By number. UNCOMPRESSED is the first, and fills unused places.
    owners: Any  # Keeps the payloads alive, and SLACK bytes after each.
    table: np.ndarray | None = None  # The `codec_table` of the codecs, if it is at hand.
    read_ahead: ReadsAhead | None = None  # For payload_refs that may be on disk.

    @property
    def needs_python(self) -> bool:
        """Whether one of the codecs has no compiled decoder."""
        return None in [codec.decode for codec in self.codecs if codec is not UNCOMPRESSED]

    @classmethod
    def of(cls, frames: Sequence[tuple[bytes, Codec]]) -> "Payloads":
        payloads, used = zip(*frames) if frames else ((), ())
        codecs, payload_refs = (
            list(dict.fromkeys([UNCOMPRESSED, *used])),
            np.empty(len(frames), PAYLOAD_REF),
        )
        payload_refs["length"], payload_refs["codec"] = (
            [*map(len, payloads)],
            [*map(codecs.index, used)],
        )
        owner = np.frombuffer(bytearray().join([*payloads, bytes(SLACK)]), np.uint8)
        lay_end_to_end(payload_refs, owner)
        return cls(payload_refs, codecs, owner)

    def at(self, numbers: Any) -> "Payloads":
        return self._replace(payload_refs=self.payload_refs[numbers])

    def distinct(self) -> tuple["Payloads", np.ndarray]:
        """A list of each payload once, with no unused codec, and every source's number in it."""
        flat = self.payload_refs.reshape(-1)
        _, firsts, numbers = np.unique(flat["address"], return_index=True, return_inverse=True)
        payload_refs = flat[firsts]
        used = np.union1d([RAW], payload_refs["codec"])
        payload_refs["codec"] = np.searchsorted(used, payload_refs["codec"])
        codecs = [self.codecs[number] for number in used]
        frames = Payloads(payload_refs, codecs, self.owners, read_ahead=self.read_ahead)
        return frames, numbers.reshape(self.payload_refs.shape)

    def groups(self, sizes: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
        """The numbers of frames of one codec and one size, and that size, unless it is 0."""
        groups = sizes * len(self.codecs) + self.payload_refs["codec"]
        order = groups.argsort(kind="stable")
        groups = groups[order]
        stops = [*((groups[1:] != groups[:-1]).nonzero()[0] + 1).tolist(), len(order)]
        for start, stop in zip([0, *stops], stops):
            if stop and (size := int(sizes[order[start]])):
                yield order[start:stop], size

    def is_sound(self, size: int) -> bool:
        """For one of the `groups`: whether it is safe to decode."""
        if size == STRING:
            return strings.are_sound(self.payload_refs)
        return self.codecs[self.payload_refs["codec"][0]].is_sound(self.payload_refs, size)


def codec_table(codecs: Sequence[Codec]) -> np.ndarray:
    """The codecs as kernels take them."""
    rows = [
        (
            DECODERS.address_of(codec.decode),
            codec.dictionary_address,
            codec.spills,
            0,
            0,
        )
        for codec in codecs
    ]
    return np.array(rows, CODEC)


@kernel
def lay_end_to_end(payload_refs: np.ndarray, space: np.ndarray) -> None:
    """Gives a list of payload_refs with lengths their addresses in `space`."""
    address = address_of(space)
    for source in payload_refs:
        source.address = address if source.length else 0
        address += source.length


@kernel
def total_length(payload_refs: np.ndarray) -> int:
    total = 0
    for source in payload_refs:
        total += source.length
    return total


def joined(payload_refs: np.ndarray) -> np.ndarray:
    """A copy of the payloads of a list of payload_refs, end to end."""
    stacks.join_payloads(payload_refs, copy := np.empty(total_length(payload_refs), np.uint8))
    return copy
