"""A frame store whose users hold the references themselves, as int64 handles."""

import functools
from collections.abc import Iterable, Sequence

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core import limits, memory
from replay_tf.core.codecs.choice import CodecChoice, CodecLike
from replay_tf.core.codecs.codec import StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.frame_index import salts
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.snapshots.saving import (
    Body,
    Manifest,
    Part,
    Reading,
    Restore,
    SavedState,
    count_in,
    damaged,
    require_kind,
)
from replay_tf.core.spec.arrays import ArraySpec, numeric_spec
from replay_tf.core.threads.locks import new_lock

# From its low bits up, a handle is a frame's id, the number of its spec (its shape and dtype), and
# some bits of its digest. Those expose a handle whose id has since gone to another frame.
_ID_BITS, _SPEC_BITS, _CHECK_BITS = 31, 10, 22
_MAX_SPECS = 1 << _SPEC_BITS
_SNAPSHOT_KIND = "frame buffer"


class HandleStore:
    """The thread-safe store behind a `FrameBuffer`, for numeric frames of any shapes."""

    _sizes: np.ndarray  # The bytes of each id's frame.

    def __init__(self, codec: CodecLike) -> None:
        self.codec = codec
        self._choice = CodecChoice(codec)
        if self._choice.jpeg_quality:
            raise InvalidArgumentError("a FrameBuffer is always exact; give Jpeg to a ReplayBuffer")
        self._lock = new_lock()
        self.clear()

    def __len__(self) -> int:
        return len(self._frames)

    def clear(self) -> None:
        self._replace(self._new_store(), [], np.zeros(0, np.int32))

    def add(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        """Takes a reference to each array as a frame, and returns their handles."""
        with self._lock:
            spec_numbers = np.array([self._number_of_spec(array) for array in arrays], np.int64)
            sizes = [array.nbytes for array in arrays]
            staged = [StagedFrame.blank(size) for size in sizes]
            for frame, array in zip(staged, arrays):
                frame.data[:] = array.astype(array.dtype.newbyteorder("=")).tobytes()
            hashes = b"".join(xxh3_128_digest(frame.data) for frame in staged)
            digests = np.frombuffer(hashes, np.int64).reshape(-1, 2) ^ salts(sizes)
            payload_refs = np.zeros(len(staged), PAYLOAD_REF)
            self._frames.encode_missing(staged, digests, payload_refs)
            has_new_page = self._frames.reserve(payload_refs)
            room = len(self._frames.index.places)
            if len(self._sizes) < room:
                self._sizes = memory.grown(self._sizes, room, len(self._sizes))
            ids = np.empty(len(staged), np.int64)
            index_kernels.acquire_all(self._frames.index, digests, payload_refs, ids)
            self._sizes[ids] = sizes
            if has_new_page:
                self._frames.compact()
            checks = digests[:, 0] % (1 << _CHECK_BITS)
            return ids | (spec_numbers << _ID_BITS) | (checks << (_ID_BITS + _SPEC_BITS))

    def get(self, handles: Iterable[int]) -> list[np.ndarray]:
        with self._lock:
            ids, specs = self._look_up(handles)
            frames = self._frames.payloads_of(ids)
        decoded = [
            next(decoded_frames(frames.at(slice(at, at + 1)), spec.nbytes))
            for at, spec in enumerate(specs)
        ]
        return [data.view(spec.dtype).reshape(spec.shape) for data, spec in zip(decoded, specs)]

    def release(self, handles: Iterable[int]) -> None:
        with self._lock:
            ids, _ = self._look_up(handles)
            distinct, counts = np.unique(ids, return_counts=True)
            if (counts > self._frames.identities["references"][distinct]).any():
                raise InvalidArgumentError("a frame is deleted more often than it was added")
            index_kernels.release_all(self._frames.index, ids)
            if not len(self._frames):
                self.clear()

    def get_state(self) -> SavedState:
        """Returns a state whose body has each id's references and size, and then the frames."""
        with self._lock:
            store, parts = self._frames.prepare_save()()
            references = self._frames.identities["references"]
            sizes = np.where(references > 0, self._sizes[: len(references)], 0)
            counts = Part.of(np.stack([references, sizes]))
            specs = [spec.to_dict() for spec in self._specs]
        return {"kind": _SNAPSHOT_KIND, "shapes": specs, "store": store}, [counts, *parts]

    def read_state(self, manifest: Manifest, body: Body) -> Reading[Restore]:
        require_kind(manifest, _SNAPSHOT_KIND)
        shapes = manifest["shapes"][:_MAX_SPECS]
        specs = [numeric_spec(tuple(shape), str(dtype)) for shape, dtype in shapes]
        id_count = count_in(manifest["store"], "ids")
        counts = body.array((2, id_count), np.int64, "reference counts")
        yield counts
        frames = self._new_store()
        yield from frames.read_state(manifest["store"], body)
        yield from body.verify_checksum()

        references, sizes = counts
        allowed = [spec.nbytes for spec in specs if 0 < spec.nbytes <= limits.MAX_FRAME_BYTES]
        if (references < 0).any() or not np.isin(sizes[references > 0], allowed).all():
            raise damaged("a frame's reference count or size is out of range")
        frames.verify(references, sizes)
        return functools.partial(self._replace, frames, specs, sizes.astype(np.int32))

    def _new_store(self) -> FrameStore:
        return FrameStore(FrameEncoder(self._choice), PageAllocator())

    def _replace(self, frames: FrameStore, specs: list[ArraySpec], sizes: np.ndarray) -> None:
        with self._lock:  # It is one assignment, so that no interruption can split it.
            self._frames, self._specs, self._sizes = frames, specs, sizes

    def _number_of_spec(self, array: np.ndarray) -> int:
        spec = numeric_spec(array.shape, array.dtype)
        limits.whole_number("a frame's size in bytes", spec.nbytes, 1, limits.MAX_FRAME_BYTES)
        if spec not in self._specs:
            limits.whole_number("the number of frame shapes", len(self._specs) + 1, 1, _MAX_SPECS)
            self._specs.append(spec)
        self._frames.encoder.expect(spec)
        return self._specs.index(spec)

    def _look_up(self, handles: Iterable[int]) -> tuple[np.ndarray, list[ArraySpec]]:
        """Returns the id and the spec of each handle's frame, which must still be stored."""
        identities = self._frames.identities
        ids, specs = [], []
        for handle in map(int, handles):
            upper_bits, frame = divmod(handle, 1 << _ID_BITS)
            check, spec_number = divmod(upper_bits, _MAX_SPECS)
            if not (
                frame < len(identities)
                and spec_number < len(self._specs)
                and identities["references"][frame]
                and identities["low"][frame] % (1 << _CHECK_BITS) == check
                and self._sizes[frame] == self._specs[spec_number].nbytes
            ):
                raise InvalidArgumentError(f"no stored frame has the handle {handle}")
            ids.append(frame)
            specs.append(self._specs[spec_number])
        return np.array(ids, np.int64), specs
