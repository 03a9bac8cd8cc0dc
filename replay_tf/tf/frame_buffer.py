"""The frame store alone, with the interface of TF-Agents' `FrameBuffer`."""

from __future__ import annotations

import copyreg
from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core import copies
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.frames.handle_store import HandleStore
from replay_tf.core.limits import whole_number
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.tf.checkpoints import EagerState
from replay_tf.tf.foreign_state import foreign_checkpoint, refuse_foreign_children

_PICKLE_START = b"\x80"  # TF-Agents' class saves a pickle.

copyreg.pickle(HandleStore, copies.reduced_store)


class FrameBuffer(EagerState):
    """Keeps each distinct frame once, compressed, in place of TF-Agents' `FrameBuffer`.

    Adding a frame takes a reference to it and gives an int64 handle. The frame goes with its last
    reference. `len()` is the number of distinct frames.

    Every method is thread-safe. It can be in a `tf.train.Checkpoint`, copied or pickled, and the
    handles stay valid through those, where the original's hashes differ between processes. Unlike
    the original, it takes no empty array.

    Args:
        codec: How frames are compressed: "auto", "none", "zstd", "snappy", or an object with
            `compress` and `decompress`, such as `zlib`.

    Raises:
        InvalidArgumentError: The codec is none of those.

    Example:
        >>> frames = replay_tf.FrameBuffer()
        >>> handles = frames.compress(np.ones((84, 84, 4), np.uint8))
        >>> len(handles), len(frames)
        (4, 1)
        >>> frames.decompress(handles).shape
        (84, 84, 4)
    """

    def __init__(self, *, codec: CodecLike = "auto") -> None:
        super().__init__()
        self._store = HandleStore(codec)
        refuse_foreign_children(self, "py_state")

    def __len__(self) -> int:
        return len(self._store)

    def __bool__(self) -> bool:
        return True  # `tf.train.Checkpoint` would ignore an empty one as its root.

    def __repr__(self) -> str:
        return f"<FrameBuffer: {len(self):,} unique frames>"

    def add_frame(self, frame: ArrayLike) -> int:
        """Stores a frame unless it is there already, and takes one reference to it.

        Args:
            frame: An array of numbers or bools, of up to 256 MiB.

        Returns:
            The frame's handle, which is the same for equal frames.

        Raises:
            InvalidArgumentError: The frame is empty, too large or not numeric, or would be of the
                1,025th combination of shape and dtype.
        """
        return int(self._store.add([np.asarray(frame)])[0])

    def compress(self, observation: ArrayLike, split_axis: int = -1) -> np.ndarray:
        """Adds each slice of a stack as a frame, as `add_frame` does.

        Args:
            observation: The stack of frames.
            split_axis: The axis that the frames are stacked along. Each keeps it, with length 1.

        Returns:
            The int64 handle of each slice.

        Raises:
            InvalidArgumentError: The stack has no such axis, or `add_frame` would refuse a slice.
        """
        stack = np.asarray(observation)
        axis = whole_number("split_axis", split_axis, -stack.ndim, stack.ndim - 1)
        return self._store.add([np.expand_dims(part, axis) for part in np.moveaxis(stack, axis, 0)])

    def decompress(self, observation: Iterable[int], split_axis: int = -1) -> np.ndarray:
        """Rebuilds a stack from its frames' handles.

        Args:
            observation: The handles that `compress` gave.
            split_axis: The axis to concatenate the frames along.

        Returns:
            The stack, as a new array.

        Raises:
            InvalidArgumentError: No stored frame has one of the handles.
        """
        return np.concatenate(self._store.get(observation), split_axis)

    def on_delete(self, observation: Iterable[int], split_axis: int = -1) -> None:
        """Gives up one reference for each handle, all or none.

        Args:
            observation: The handles that `compress` gave.
            split_axis: It is ignored, as in TF-Agents.

        Raises:
            InvalidArgumentError: A handle is unknown, or is deleted more often than it was added.
        """
        self._store.release(observation)

    def clear(self) -> None:
        """Drops every frame, whatever its references."""
        self._store.clear()

    def serialize(self) -> bytes:
        """Saves the frames and their references. A checkpoint calls it.

        Returns:
            A snapshot that `deserialize` reads.
        """
        return b"".join(Snapshot(*self._store.get_state()))

    def deserialize(self, string_value: bytes) -> None:
        """Replaces all the frames with saved ones, once those are verified. A restore calls it.

        Args:
            string_value: What `serialize` gave.

        Raises:
            SnapshotError: The value is damaged, or another class saved it, such as TF-Agents' own.
        """  # noqa: DOC501
        is_bytes = isinstance(string_value, bytes | bytearray)
        if not is_bytes or string_value.startswith(_PICKLE_START):
            raise foreign_checkpoint()
        restore = loaded(self._store.read_state, string_value)
        restore()
