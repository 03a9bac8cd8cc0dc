"""A frame store whose users hold the references themselves, as int64 handles."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core import limits, memory
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.snapshots import saving
from replay_tf.core.snapshots.saving import Body, Manifest, Part, Reading, Restore, SavedState
from replay_tf.core.spec.arrays import ArraySpec, numeric_spec
from replay_tf.core.threads.locks import new_lock

# From its low bits up, a handle is a frame id, the number of the frame's shape and dtype, and some
# bits of its digest, which expose a handle whose id has since gone to another frame.
_ID_BITS, _KIND_BITS, _CHECK_BITS = 31, 10, 22
_MAX_KINDS = 1 << _KIND_BITS
_SNAPSHOT_KIND = "frame buffer"


class HandleStore:
    """Thread-safe."""

    _sizes: np.ndarray  # Of each frame, in bytes.

    def __init__(self, codec: Any) -> None:
        self.codec, self._choice, self._allocator = codec, CodecChoice(codec), PageAllocator()
        self._lock = new_lock()
        self.clear()

    def __len__(self) -> int:
        return len(self._frames)

    def clear(self) -> None:
        self._replace(self._new_store(), [], np.zeros(0, np.int32))

    def add(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        with self._lock:
            kinds = np.array([self._kind_of(array) for array in arrays], np.int64)
            staged = [StagedFrame.blank(array.nbytes) for array in arrays]
            for frame, array in zip(staged, arrays):
                frame.data[:] = array.astype(array.dtype.newbyteorder("=")).tobytes()
            joined = bytearray().join(xxh3_128_digest(frame.data) for frame in staged)
            digests = np.frombuffer(joined, np.int64).reshape(-1, 2)
            digests ^= salts([frame.size for frame in staged])
            payload_refs = np.zeros(len(staged), PAYLOAD_REF)
            self._frames.encode_missing(staged, digests, payload_refs)
            has_grown = self._frames.reserve(payload_refs)
            room = len(self._frames.index.places)
            if len(self._sizes) < room:
                self._sizes = memory.grown(self._sizes, room, len(self._sizes))
            ids = np.empty(len(staged), np.int64)
            index_kernels.acquire_all(self._frames.index, digests, payload_refs, ids)
            self._sizes[ids] = [frame.size for frame in staged]
            if has_grown:
                self._frames.compact()
            return ids | kinds << _ID_BITS | _check_bits(digests[:, 0]) << _ID_BITS + _KIND_BITS

    def get(self, handles: Iterable[int]) -> list[np.ndarray]:
        with self._lock:
            ids, kinds = self._opened(handles)
            frames = self._frames.payloads_of(ids)
        return [
            next(decoded_frames(frames.at([at]), kind.nbytes)).view(kind.dtype).reshape(kind.shape)
            for at, kind in enumerate(kinds)
        ]

    def release(self, handles: Iterable[int]) -> None:
        with self._lock:
            ids, _ = self._opened(handles)
            distinct, counts = np.unique(ids, return_counts=True)
            if (counts > self._frames.identities["references"][distinct]).any():
                raise InvalidArgumentError("a frame is deleted more often than it was added")
            index_kernels.release_all(self._frames.index, ids)
            if not len(self._frames):
                self.clear()

    def get_state(self) -> SavedState:
        """Each frame's reference count and size, and then the frames."""
        with self._lock:
            store, parts = self._frames.get_state()()
            references = self._frames.identities["references"]
            counts = np.stack([references, self._sizes[: len(references)] * (references > 0)])
            kinds = [kind.to_dict() for kind in self._kinds]
        return {"kind": _SNAPSHOT_KIND, "shapes": kinds, "store": store}, [Part.of(counts), *parts]

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        saving.require_kind(manifest, _SNAPSHOT_KIND)
        kinds = [
            numeric_spec(tuple(shape), str(dtype))
            for shape, dtype in manifest["shapes"][:_MAX_KINDS]
        ]
        frames, ids = self._new_store(), saving.count_in(manifest["store"], "ids")
        references, sizes = counts = body.array((2, ids), np.int64, "reference counts")
        yield counts
        yield from frames.read_state(manifest["store"], body)
        yield from body.verify_checksum()

        allowed = [kind.nbytes for kind in kinds if 0 < kind.nbytes <= limits.MAX_FRAME_BYTES]
        if ((references < 0) | (references != 0) & ~np.isin(sizes, allowed)).any():
            raise saving.damaged("a frame's reference count or size is out of range")
        frames.verify(references, sizes)
        return functools.partial(self._replace, frames, kinds, sizes.astype(np.int32))

    def _new_store(self) -> FrameStore:
        return FrameStore(FrameEncoder(self._choice), self._allocator)

    def _replace(self, frames: FrameStore, kinds: list[ArraySpec], sizes: np.ndarray) -> None:
        with self._lock:
            self._frames, self._kinds, self._sizes = frames, kinds, sizes

    def _kind_of(self, array: np.ndarray) -> int:
        kind = numeric_spec(array.shape, array.dtype)
        limits.whole_number("a frame's size in bytes", kind.nbytes, 1, limits.MAX_FRAME_BYTES)
        if kind not in self._kinds:
            limits.whole_number("the number of frame shapes", len(self._kinds) + 1, 1, _MAX_KINDS)
            self._kinds.append(kind)
        self._frames.encoder.expect(kind)
        return self._kinds.index(kind)

    def _opened(self, handles: Iterable[int]) -> tuple[np.ndarray, list[ArraySpec]]:
        identities, ids, kinds = self._frames.identities, [], []
        for handle in map(int, handles):
            frame, kind = handle & (1 << _ID_BITS) - 1, handle >> _ID_BITS & _MAX_KINDS - 1
            if not (
                frame < len(identities)
                and kind < len(self._kinds)
                and identities["references"][frame]
                and _check_bits(identities["low"][frame]) == handle >> _ID_BITS + _KIND_BITS
                and self._sizes[frame] == self._kinds[kind].nbytes
            ):
                raise InvalidArgumentError(f"no stored frame has the handle {handle}")
            ids.append(frame)
            kinds.append(self._kinds[kind])
        return np.array(ids, np.int64), kinds


def _check_bits(digest: Any) -> Any:
    return digest & (1 << _CHECK_BITS) - 1
