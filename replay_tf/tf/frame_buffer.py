"""The frame store alone, with the interface of TF-Agents' `FrameBuffer`."""

import copyreg
from collections.abc import Iterable
from typing import Any

import numpy as np

from replay_tf.core import copies
from replay_tf.core.frames.handle_store import HandleStore
from replay_tf.core.limits import whole_number
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.tf.checkpoints import EagerState
from replay_tf.tf.foreign_state import foreign_checkpoint, refuse_foreign_children

_PICKLE_START = b"\x80"

copyreg.pickle(HandleStore, copies.reduced_store)


class FrameBuffer(EagerState):
    """Keeps each distinct frame once, compressed, behind int64 handles. Thread-safe."""

    def __init__(self, *, codec: Any = "auto") -> None:
        super().__init__()
        self._store = HandleStore(codec)
        refuse_foreign_children(self, "py_state")

    def __len__(self) -> int:
        return len(self._store)

    def __bool__(self) -> bool:
        """True even when empty: `tf.train.Checkpoint` ignores a root that is false."""
        return True

    def __repr__(self) -> str:
        return f"<FrameBuffer: {len(self):,} unique frames>"

    def add_frame(self, frame: Any) -> int:
        """Takes one reference to the frame, and returns its handle."""
        return int(self._store.add([np.asarray(frame)])[0])

    def compress(self, observation: Any, split_axis: int = -1) -> np.ndarray:
        """Adds every slice along `split_axis`, and returns their handles."""
        stack = np.asarray(observation)
        axis = whole_number("split_axis", split_axis, -stack.ndim, stack.ndim - 1)
        return self._store.add([np.expand_dims(part, axis) for part in np.moveaxis(stack, axis, 0)])

    def decompress(self, observation: Iterable[int], split_axis: int = -1) -> np.ndarray:
        """Joins the frames with these handles along `split_axis`."""
        return np.concatenate(self._store.get(observation), split_axis)

    def on_delete(self, observation: Iterable[int], split_axis: int = -1) -> None:
        """Gives up one reference for each handle."""
        self._store.release(observation)

    def clear(self) -> None:
        self._store.clear()

    def serialize(self) -> bytes:
        return b"".join(Snapshot(*self._store.get_state()))

    def deserialize(self, string_value: bytes) -> None:
        if not isinstance(string_value, bytes | bytearray) or string_value.startswith(
            _PICKLE_START
        ):
            raise foreign_checkpoint()
        loaded(self._store.read_state, string_value)()
