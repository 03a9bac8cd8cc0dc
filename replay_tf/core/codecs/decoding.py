"""Python's side of turning payloads back into frames. `rebuilding.py` has the kernels."""

import ctypes
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.payload_refs import JOINED, PAYLOAD_REF, RAW, UNDECODABLE
from replay_tf.core.codecs.payloads import Payloads, codec_table, lay_end_to_end
from replay_tf.core.codecs.rebuilding import (
    COMPILED_TARGET,
    REBUILDERS,
    REBUILDING,
    Rebuilding,
    Target,
    rebuild_all,
    rebuild_some,
)
from replay_tf.core.errors import DatasetError
from replay_tf.core.jit.decorators import record
from replay_tf.core.jit.structs import Packed, address_of_array
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.spec.row_format import STRING
from replay_tf.core.threads.helper_kernels import TASKS
from replay_tf.core.threads.helpers import helpers

_BYTES_FOR_A_HELPER = 1 << 19  # Fewer are built in the time that a helper thread takes to wake.
_SLOW_BYTES_FOR_A_HELPER = 1 << 15
# Batches are written past the cache while those in use take more than this, which it cannot hold.
CACHED_BYTES = 1 << 24
_PORTION_BYTES = 1 << 21
_ONE_FRAME_SAMPLE = record(payload_ref=PAYLOAD_REF, codecs="i8")


class Rebuilder:
    """Tells `rebuild_all` how to build stacks from each sample's payload_refs[time, slot].

    Several threads may use it at once.

    Attributes:
        address: The address of `rebuild_all`.
        rebuilding: A function that returns the packed `Rebuilding`, given whether the stacks are to
            be written past the cache.
    """

    def __init__(
        self, times: int, slot_sizes: np.ndarray, targets: Sequence[Target], largest_frame: int
    ) -> None:
        self.address = REBUILDERS.address_of(rebuild_all)
        places = int(np.count_nonzero(slot_sizes != STRING))
        scratch_bytes = places * memory.padded(largest_frame + SLACK)

        @functools.cache
        def packed(is_streamed: bool) -> Packed[Rebuilding]:
            rows = [target.compiled(is_streamed) for target in targets]
            compiled = np.array(rows, COMPILED_TARGET)
            work = TASKS.address_of(rebuild_some)
            rebuilding = Rebuilding(compiled, times, len(slot_sizes), places, scratch_bytes, work)
            return REBUILDING.pack(rebuilding)

        self.rebuilding = packed


def start_helpers(batch_bytes: int, samples: int, is_slow: bool) -> int:
    """Starts the helper threads that should join in such a batch, and returns how many they are."""
    worthwhile = batch_bytes // (_SLOW_BYTES_FOR_A_HELPER if is_slow else _BYTES_FOR_A_HELPER)
    return helpers.start(min(worthwhile, samples - 1), on_all_cores=is_slow)


def decompress_in_python(frames: Payloads, slot_sizes: np.ndarray) -> Payloads:
    """Returns frames[..., slot] with uncompressed copies of those that no kernel can decode."""
    payload_refs = frames.payload_refs.copy()
    is_compiled = np.array([codec.decode is not None for codec in frames.codecs])
    is_pending = (payload_refs["codec"] != RAW) & ~is_compiled[payload_refs["codec"]]
    pending = payload_refs[is_pending]
    _, firsts, repeats = np.unique(pending["address"], return_index=True, return_inverse=True)
    distinct = pending[firsts]
    sizes = _frame_sizes(payload_refs, slot_sizes)[is_pending][firsts]
    decompressed = np.empty(sizes.sum(), np.uint8)
    space = decompressed.data
    at = 0
    for (address, length, codec), size in zip(distinct.tolist(), sizes.tolist()):
        payload = ctypes.string_at(address, length)
        space[at : at + size] = frames.codecs[codec].decompress(payload, size)
        at += size
    distinct["length"], distinct["codec"] = sizes, RAW
    lay_end_to_end(distinct, decompressed)
    payload_refs[is_pending] = distinct[repeats]
    return frames._replace(payload_refs=payload_refs, owners=(frames.owners, decompressed))


def _frame_sizes(payload_refs: np.ndarray, slot_sizes: np.ndarray) -> np.ndarray:
    """Returns the size of the frame at each of payload_refs[..., slot], with its JOINED slots."""
    sizes = np.broadcast_to(slot_sizes, payload_refs.shape).flatten()
    firsts = np.flatnonzero(payload_refs["address"] != JOINED)
    if len(firsts) < len(sizes):
        sizes[firsts] = np.add.reduceat(sizes, firsts)
    return sizes.reshape(payload_refs.shape)


def decoded_frames(frames: Payloads, size: int) -> Iterator[np.ndarray]:
    """Decodes a list of frames of one size, and yields them in portions of shape [frame, byte]."""
    frames.check()
    sizes = np.array([size])
    target = Target(first_time=0, times=1, first_slot=0, depth=1, size=size, piece=size, channels=1)
    rebuilder = Rebuilder(1, sizes, [target], size)
    table = codec_table(frames.codecs) if frames.table is None else frames.table
    step = max(_PORTION_BYTES // size, 1)
    for start in range(0, len(frames.payload_refs), step):
        portion = frames.at(slice(start, start + step))
        if frames.needs_python:
            portion = decompress_in_python(portion, sizes)
        count = len(portion.payload_refs)
        samples = np.empty(count, _ONE_FRAME_SAMPLE)
        samples["payload_ref"] = portion.payload_refs
        samples["codecs"] = address_of_array(table)
        decoded = np.empty((count, size), np.uint8)
        outputs = np.array([address_of_array(decoded)], np.int64)
        if not rebuild_all(
            rebuilding=rebuilder.rebuilding(False).address,
            payload_refs=address_of_array(samples),
            codecs=address_of_array(samples["codecs"]),
            sample_bytes=samples.itemsize,
            count=count,
            outputs=address_of_array(outputs),
            helpers=start_helpers(decoded.nbytes, count, frames.is_slow),
        ):
            if (samples["payload_ref"]["length"] == UNDECODABLE).any():
                raise DatasetError("a JPEG is damaged")
            raise MemoryError("there is no memory left to decode frames")
        yield decoded
