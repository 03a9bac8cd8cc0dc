"""Turns payloads back into frames, on several cores when the batch is large."""

import ctypes
import functools
from collections.abc import Iterator

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs import stacks
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF, RAW
from replay_tf.core.codecs.payloads import Payloads, codec_table, lay_end_to_end
from replay_tf.core.codecs.rebuilding import (
    REBUILDERS,
    REBUILDING,
    Rebuilding,
    rebuild_all,
    rebuild_some,
)
from replay_tf.core.codecs.stacks import TARGET, target_of
from replay_tf.core.jit.decorators import record
from replay_tf.core.jit.structs import Packed, address_of_array
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.spec.row_format import STRING
from replay_tf.core.threads.helper_kernels import TASKS
from replay_tf.core.threads.helpers import helpers

_BYTES_FOR_A_HELPER = 1 << 19  # Fewer are built in the time that it takes to wake.
# Batches are written past the cache while those in use take more than this, which it cannot hold.
CACHED_BYTES = 1 << 24
_PORTION_BYTES = 1 << 21
_LONE_FRAME = record(source=PAYLOAD_REF, codecs="i8")


class Rebuilder:
    """Tells `rebuild_all` how to build stacks from frames[sample, time, slot]. Thread-safe."""

    def __init__(
        self, times: int, slot_sizes: np.ndarray, targets: list[tuple], largest_frame: int
    ) -> None:
        """Each of `targets` is the arguments of `target_of`, but for the first."""
        self.address = REBUILDERS.address_of(rebuild_all)
        places = np.count_nonzero(slot_sizes != STRING)
        scratch_bytes = places * memory.padded(largest_frame + SLACK)
        shape = times, len(slot_sizes), places, scratch_bytes

        @functools.cache
        def packed(is_streamed: bool) -> Packed[Rebuilding]:
            records = np.array([target_of(is_streamed, *target) for target in targets], TARGET)
            return REBUILDING.pack(Rebuilding(records, *shape, TASKS.address_of(rebuild_some)))

        self.rebuilding = packed  # Takes whether to write past the cache.


def start_helpers(batch_bytes: int, samples: int) -> int:
    """Returns how many helper threads should join in such a batch, once they are running."""
    return helpers.start(min(batch_bytes // _BYTES_FOR_A_HELPER, samples - 1))


def decompress_in_python(frames: Payloads, slot_sizes: np.ndarray) -> Payloads:
    """Returns frames[..., slot] with raw copies of those that have no compiled decoder."""
    payload_refs = frames.payload_refs.copy()
    is_compiled = np.array([codec.decode is not None for codec in frames.codecs])
    pending = (payload_refs["codec"] != RAW) & ~is_compiled[payload_refs["codec"]]
    found = payload_refs[pending]
    _, firsts, repeats = np.unique(found["address"], return_index=True, return_inverse=True)
    sizes = stacks.frame_sizes(payload_refs, slot_sizes)[pending][firsts]
    distinct, decompressed = found[firsts], np.empty(sizes.sum(), np.uint8)
    space, at = decompressed.data, 0
    for (address, length, codec), size in zip(distinct.tolist(), sizes.tolist()):
        payload = ctypes.string_at(address, length)
        space[at : at + size] = frames.codecs[codec].decompress(payload, size)
        at += size
    distinct["length"], distinct["codec"] = sizes, RAW
    lay_end_to_end(distinct, decompressed)
    payload_refs[pending] = distinct[repeats]
    return frames._replace(payload_refs=payload_refs, owners=(frames.owners, decompressed))


def decoded_frames(frames: Payloads, size: int) -> Iterator[np.ndarray]:
    """A list of frames of one size, as [frame, byte] arrays in turn."""
    sizes = np.array([size])
    rebuilder = Rebuilder(1, sizes, [(0, 1, 0, 1, size, size, 1)], size)
    table = codec_table(frames.codecs) if frames.table is None else frames.table
    step = max(_PORTION_BYTES // size, 1)
    for start in range(0, len(frames.payload_refs), step):
        portion = frames.at(slice(start, start + step))
        if frames.needs_python:
            portion = decompress_in_python(portion, sizes)
        count = len(portion.payload_refs)
        samples, decoded = np.empty(count, _LONE_FRAME), np.empty((count, size), np.uint8)
        samples["source"], samples["codecs"] = portion.payload_refs, address_of_array(table)
        outputs = np.array([address_of_array(decoded)], np.int64)
        inputs = address_of_array(samples), address_of_array(samples["codecs"]), samples.itemsize
        rebuilding = rebuilder.rebuilding(False).address
        wanted = start_helpers(decoded.nbytes, count)
        if not rebuild_all(rebuilding, *inputs, count, address_of_array(outputs), wanted):
            raise MemoryError("there is no memory left to decode frames")
        yield decoded
