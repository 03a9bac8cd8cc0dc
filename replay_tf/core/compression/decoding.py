"""Turns payloads back into frames, on several cores when the batch is large."""

import ctypes
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from replay_tf.core.compression.payloads import Payloads, codec_table, lay_end_to_end
from replay_tf.core.kernels import stacks
from replay_tf.core.kernels.stacks import RAW, STRING, TARGET, target_of
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.support import memory
from replay_tf.core.support.cores import helpers

_BYTES_FOR_A_HELPER = 1 << 19  # Fewer are built in the time that it takes to wake.
_SPINS = 1 << 16  # Some 100 µs, in which helpers mostly finish. To sleep and wake takes as long.
# The cache cannot hold a larger batch and the one before it, so it is written past the cache.
_SMALLEST_STREAMED = 1 << 23
_PORTION_BYTES = 1 << 21


class Rebuilder:
    """Builds the TARGETs' stacks from frames[sample, time, slot] of these sizes. Thread-safe."""

    def __init__(self, slot_sizes: np.ndarray, targets: list[tuple], largest_frame: int) -> None:
        """Each of `targets` is the arguments of `target_of`, but for the first."""
        self._sizes, self._places = slot_sizes, np.count_nonzero(slot_sizes != STRING)
        self._targets = functools.cache(
            lambda is_streamed: np.array([target_of(is_streamed, *one) for one in targets], TARGET)
        )
        self._targets(False)
        self._scratch_bytes = self._places * memory.padded(largest_frame + SLACK)
        self._idle: list[tuple[np.ndarray, ...]] = []

    def rebuild(self, frames: Payloads, slab: np.ndarray, offsets: np.ndarray) -> None:
        """Fills each target's output, which is at its offset in `slab`."""
        sources, table = frames.sources, frames.table
        table = codec_table(frames.codecs) if table is None else table
        owners: list = [frames]  # A helper may outlast an interrupted caller.
        if not (frames.is_compiled or table["decoder"][1:].all()):
            owners.append(self._decompress(sources := sources.copy(), frames, table))
        targets = self._targets(len(slab) >= _SMALLEST_STREAMED)
        arguments = sources, table, targets, slab, offsets, np.zeros(2, np.int64)
        wanted = min(len(slab) // _BYTES_FOR_A_HELPER, len(sources) - 1)
        job = helpers.offer(functools.partial(self._work, arguments, owners, 0), wanted)
        is_built = self._work(arguments, owners, _SPINS)
        job.finish(wait=not is_built)

    def _work(self, arguments: tuple, _owners: Any, spins: int) -> bool:
        try:
            scratch = self._idle.pop()
        except IndexError:
            size, slots = self._scratch_bytes, self._places
            space = memory.aligned(memory.lazy_zeros(size + memory.ALIGNMENT), size)
            scratch = space, np.zeros(slots, stacks.HELD_FRAME), np.zeros(slots, np.int64)
        is_built = stacks.rebuild(*arguments, spins, *scratch)
        self._idle.append(scratch)
        return is_built

    def _decompress(self, sources: np.ndarray, frames: Payloads, table: np.ndarray) -> np.ndarray:
        """Decompresses the frames that Python must, each once, and points `sources` at them."""
        pending = (sources["codec"] != RAW) & (table["decoder"][sources["codec"]] == 0)
        found = sources[pending]
        _, firsts, repeats = np.unique(found["address"], return_index=True, return_inverse=True)
        sizes = stacks.frame_sizes(sources, self._sizes)[pending][firsts]
        distinct, decompressed = found[firsts], np.empty(sizes.sum(), np.uint8)
        space, at = decompressed.data, 0
        for (address, length, codec), size in zip(distinct.tolist(), sizes.tolist()):
            payload = ctypes.string_at(address, length)
            space[at : at + size] = frames.codecs[codec].decompress(payload, size)
            at += size
        distinct["length"], distinct["codec"] = sizes, RAW
        lay_end_to_end(distinct, decompressed)
        sources[pending] = distinct[repeats]
        return decompressed


def decoded_frames(frames: Payloads, size: int) -> Iterator[np.ndarray]:
    """A list of frames of one size, as [frame, byte] arrays in turn."""
    rebuilder = Rebuilder(np.array([size]), [(0, 1, 0, 1, size, size, 1)], size)
    step = max(_PORTION_BYTES // size, 1)
    for start in range(0, len(frames.sources), step):
        sources = frames.sources[start : start + step].reshape(-1, 1, 1)
        decoded = np.empty(len(sources) * size, np.uint8)
        rebuilder.rebuild(frames._replace(sources=sources), decoded, np.zeros(1, np.int64))
        yield decoded.reshape(-1, size)
