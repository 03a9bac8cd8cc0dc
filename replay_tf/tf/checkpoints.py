"""A snapshot as a fixed number of `PythonState` children of a `tf.Module`.

One large string would cost several times its size to save, and stall every other thread. TensorFlow
does not promise to visit children in order, so each piece is stamped and any order works.
"""

import copyreg
import secrets
import struct
import threading
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import tensorflow as tf

from replay_tf.core import copies
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import ReplayError, SnapshotError
from replay_tf.core.interfaces import StoredSource
from replay_tf.core.snapshots.saving import Purpose, Reader, damaged
from replay_tf.core.snapshots.stream import Loader, Snapshot
from replay_tf.tf.foreign_state import RefusesValues, refuse_foreign_children
from replay_tf.tf.joint_restores import JointlyRestored
from replay_tf.tf.path_listener import PathListener

PIECES = 128
ATTRIBUTE = "_replay_tf_snapshot"
_STAMP = struct.Struct("<16sIQ")  # The save's random id, the piece's number, the snapshot's bytes.

copyreg.pickle(Buffer, copies.reduced_buffer)
ForkingPickler.register(Buffer, copies.reduced_for_child)


class Checkpointed(RefusesValues):
    """A module that `tf.train.Checkpoint` saves and restores as one snapshot."""

    _core: StoredSource

    def _track_snapshot(self) -> None:
        saver = _Saver(self)
        setattr(self, ATTRIBUTE, [_Piece(saver, number) for number in range(PIECES)])
        if getattr(self._core, "directory", None):
            self._replay_tf_path_listener = saver.listener = PathListener(self)
        refuse_foreign_children(self, ATTRIBUTE)

    def _saved_core(self) -> StoredSource:
        return self._core

    def __bool__(self) -> bool:
        """True even when empty: `tf.train.Checkpoint` ignores a root that is false."""
        return True


class Reassembly:
    """Takes the pieces of one save in any order, and feeds them to a loader in order."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._early: dict[int, memoryview] = {}
        self._fed = 0
        self._save: tuple[bytes, int] | None = None

    @property
    def is_complete(self) -> bool:
        return self._fed == PIECES

    def has(self, number: int) -> bool:
        return number < self._fed or number in self._early

    def take(self, number: int, piece: bytes) -> None:
        if len(piece) < _STAMP.size:
            raise damaged(f"piece {number} is truncated")
        save_id, stamped_number, size = _STAMP.unpack_from(piece)
        if stamped_number != number or self._save not in (None, (save_id, size)):
            raise SnapshotError(f"the snapshot is mixed up: piece {number} is not from its place")
        if len(piece) - _STAMP.size != _piece_bytes(size, number):
            raise damaged(f"piece {number} is truncated, or has the wrong length")
        if self._save is None:
            self._save, self._loader = (save_id, size), Loader(size, self._reader)
        self._early[number] = memoryview(piece)[_STAMP.size :]
        while self._fed in self._early:
            self._loader.feed(self._early.pop(self._fed))
            self._fed += 1

    def result(self) -> Any:
        return self._loader.result()


class _Division:
    """Hands out the pieces of one snapshot in any order."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot, self._id = snapshot, secrets.token_bytes(16)
        self._early: dict[int, bytes] = {}
        self._made = 0

    @property
    def is_complete(self) -> bool:
        return self._made == PIECES and not self._early

    def has_given(self, number: int) -> bool:
        return number < self._made and number not in self._early

    def give(self, number: int) -> bytes:
        size = self._snapshot.size
        while self._made <= number:
            chunks = self._snapshot.read(_piece_bytes(size, self._made))
            self._early[self._made] = b"".join([_STAMP.pack(self._id, self._made, size), *chunks])
            self._made += 1
        return self._early.pop(number)


class _Saver:
    """The saves and restores in progress, one of each for a thread.

    Each is out of its table while it works, so one that fails is forgotten. A piece that comes up a
    second time means that the last attempt was abandoned.
    """

    def __init__(self, owner: Any) -> None:
        self._owner: Any = weakref.ref(owner)
        self._saves: dict[int, _Division] = {}
        self._restores: dict[int, Reassembly] = {}
        self.listener: PathListener | None = None

    def __reduce__(self) -> tuple:
        return _Saver, (self._owner(),)

    def serialize(self, number: int) -> bytes:
        save = self._saves.pop(threading.get_ident(), None)
        if save is None or save.has_given(number):
            save = _Division(Snapshot(*self._owner()._saved_core().get_state(Purpose.CHECKPOINT)))
            if self.listener:
                self.listener.saving_thread = threading.current_thread()
        piece = save.give(number)
        if not save.is_complete:
            self._saves[threading.get_ident()] = save
        return piece

    def verify(self, number: int, piece: bytes) -> Callable[[], None] | None:
        """Takes a piece. After the last, it returns a function that puts the snapshot in place."""
        restore = self._restores.pop(threading.get_ident(), None)
        if restore is None or restore.has(number):
            restore = Reassembly(self._owner()._saved_core().read_state)
        restore.take(number, piece)
        if restore.is_complete:
            return restore.result()
        self._restores[threading.get_ident()] = restore
        return None


class EagerState(tf.train.experimental.PythonState):
    """Python state that refuses to be saved by a traced function."""

    def __init__(self) -> None:
        self._maybe_initialize_trackable()

    def _serialize_to_tensors(self) -> Any:
        refuse_tracing()
        return super()._serialize_to_tensors()

    def __getstate__(self) -> dict[str, Any]:
        # TensorFlow skips a restore whose number is below this, and each process counts anew.
        return {**vars(self), "_self_update_uid": -1}


class _Piece(JointlyRestored, EagerState):
    def __init__(self, saver: _Saver, number: int) -> None:
        super().__init__()
        self._saver, self._number = saver, number

    def serialize(self) -> bytes:
        return self._saver.serialize(self._number)

    def verify(self, value: bytes) -> Callable[[], None] | None:
        return self._saver.verify(self._number, value)


def refuse_tracing() -> None:
    if tf.inside_function():
        raise ReplayError(
            "a replay buffer cannot be saved inside tf.function, where every call would write the "
            "steps that it held when it was traced; save outside the function"
        )


def _piece_bytes(size: int, number: int) -> int:
    return size * (number + 1) // PIECES - size * number // PIECES
