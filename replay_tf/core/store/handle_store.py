"""A frame store whose users hold the references themselves, as int64 handles."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core.compression.codec import CodecSet
from replay_tf.core.compression.decoding import decoded_frames
from replay_tf.core.compression.encoder import FrameEncoder
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels import index as kernels
from replay_tf.core.kernels.index import IDS_ISSUED, REFERENCES
from replay_tf.core.kernels.stacks import SOURCE_FIELDS
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.store.frame_store import FrameStore
from replay_tf.core.store.staging import StagedFrame
from replay_tf.core.support import limits, memory
from replay_tf.core.support.locks import new_lock

# From its low bits up, a handle is a frame id, the number of the frame's shape and dtype, and some
# bits of its digest, which expose a handle whose id has since gone to another frame.
_ID_BITS, _KIND_BITS, _CHECK_BITS = 31, 10, 22
MAX_KINDS = 1 << _KIND_BITS


class HandleStore:
    """Thread-safe."""

    def __init__(self, codec: Any) -> None:
        self.codecs = CodecSet(codec)
        self.lock = new_lock()
        self.clear()

    def __len__(self) -> int:
        return len(self.frames)

    def new_store(self) -> FrameStore:
        return FrameStore(FrameEncoder(self.codecs))

    def clear(self) -> None:
        self.replace(self.new_store(), [], np.zeros(0, np.int32))

    def replace(self, frames: FrameStore, kinds: list[ArraySpec], sizes: np.ndarray) -> None:
        with self.lock:
            self.frames, self.kinds, self.sizes = frames, kinds, sizes

    def add(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        with self.lock:
            kinds = np.array([self._kind_of(array) for array in arrays], np.int64)
            staged = [StagedFrame.blank(array.nbytes) for array in arrays]
            for frame, array in zip(staged, arrays):
                frame.data[:] = array.astype(array.dtype.newbyteorder("=")).tobytes()
            joined = bytearray().join(xxh3_128_digest(frame.data) for frame in staged)
            digests = np.frombuffer(joined, np.int64).reshape(-1, 2)
            payloads = np.zeros((len(staged), SOURCE_FIELDS), np.int64)
            self.frames.encode_missing(staged, digests, payloads)
            has_grown = self.frames.reserve(payloads)
            room = len(self.frames.holdings.index.places)
            if len(self.sizes) < room:
                self.sizes = memory.grown(self.sizes, room, len(self.sizes))
            ids = np.empty(len(staged), np.int64)
            kernels.acquire_all(self.frames.holdings.index, digests, payloads, ids)
            self.sizes[ids] = [frame.size for frame in staged]
            if has_grown:
                self.frames.tidy()
            return ids | kinds << _ID_BITS | _check_bits(digests[:, 0]) << _ID_BITS + _KIND_BITS

    def read(self, handles: Iterable[int]) -> list[np.ndarray]:
        with self.lock:
            ids, kinds = self._opened(handles)
            holdings, sources = self.frames.holdings, self.frames.sources(ids)
        return [
            next(decoded_frames(source[None], kind.nbytes, holdings.schemes))
            .view(kind.dtype)
            .reshape(kind.shape)
            for source, kind in zip(sources, kinds)
        ]

    def release(self, handles: Iterable[int]) -> None:
        with self.lock:
            ids, _ = self._opened(handles)
            index = self.frames.holdings.index
            distinct, counts = np.unique(ids, return_counts=True)
            if (counts > index.identities[distinct, REFERENCES]).any():
                raise InvalidArgumentError("a frame is deleted more often than it was added")
            kernels.release_all(index, ids)
            if not len(self.frames):
                self.clear()

    def _kind_of(self, array: np.ndarray) -> int:
        kind = ArraySpec(array.shape, array.dtype)
        limits.whole_number("a frame's size in bytes", kind.nbytes, 1, limits.MAX_FRAME_BYTES)
        if kind not in self.kinds:
            limits.whole_number("the number of frame shapes", len(self.kinds) + 1, 1, MAX_KINDS)
            self.kinds.append(kind)
        return self.kinds.index(kind)

    def _opened(self, handles: Iterable[int]) -> tuple[np.ndarray, list[ArraySpec]]:
        index = self.frames.holdings.index
        ids, kinds = [], []
        for handle in map(int, handles):
            frame, kind = handle & (1 << _ID_BITS) - 1, handle >> _ID_BITS & MAX_KINDS - 1
            if not (
                frame < index.totals[IDS_ISSUED]
                and kind < len(self.kinds)
                and index.identities[frame, REFERENCES]
                and _check_bits(index.identities[frame, 0]) == handle >> _ID_BITS + _KIND_BITS
                and self.sizes[frame] == self.kinds[kind].nbytes
            ):
                raise InvalidArgumentError(f"no stored frame has the handle {handle}")
            ids.append(frame)
            kinds.append(self.kinds[kind])
        return np.array(ids, np.int64), kinds


def _check_bits(digest: Any) -> Any:
    return digest & (1 << _CHECK_BITS) - 1
