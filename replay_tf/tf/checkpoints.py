"""How `tf.train.Checkpoint` saves and restores a buffer.

A buffer's state is one snapshot, which is a stream of bytes. As a single string it would cost
several times its size to save, and stall every other thread. So it is cut into 128 equal
*segments*, and the buffer has a `PythonState` child for each.

To save, TensorFlow calls `serialize` on each child. The first call captures the snapshot, and
every call returns one segment of it. To restore, TensorFlow calls `deserialize` on each child. The
segments are verified as they come, and the buffer changes only after the last.

TensorFlow does not promise to visit children in order, so any order works.

A restore keeps the buffer's own settings, which may differ from the snapshot's:

- With a smaller capacity or `max_bytes` the newest steps stay, with a warning. One step of each
  stream stays, even if its strings pass `max_bytes`.
- With another built-in codec, or other channels in `frames`, the old steps stay as they are, and
  new ones get the new setting. Steps with other channels share no frames with the old.
- A vector that the buffer shares, but the snapshot has in its rows, becomes shared. If it never
  repeats, it then takes about 50 bytes more a step, which may pass `max_bytes` until the next add
  evicts. Making it a "column" in `frames` avoids that.
- A snapshot from memory restores into a buffer with a directory, though TensorFlow may hold all of
  it in memory meanwhile. One from a directory needs that directory's files.
"""

import copyreg
import secrets
import struct
import threading
import weakref
from multiprocessing.reduction import ForkingPickler
from typing import Any

import tensorflow as tf

from replay_tf.core import copies
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import ReplayError, SnapshotError
from replay_tf.core.interfaces import StoredSource
from replay_tf.core.snapshots.saving import Purpose, Reader, Restore, damaged
from replay_tf.core.snapshots.stream import Loader, Snapshot
from replay_tf.tf.bases import PythonState
from replay_tf.tf.foreign_state import RefusesValues, refuse_foreign_children
from replay_tf.tf.path_listener import PathListener

SEGMENTS = 128
ATTRIBUTE = "_replay_tf_snapshot"  # Checkpoints store the list of segments under this name.
# Each segment starts with the save's random id, its own number, and the snapshot's size in bytes.
_HEADER = struct.Struct("<16sIQ")

copyreg.pickle(Buffer, copies.reduced_buffer)
ForkingPickler.register(Buffer, copies.reduced_for_child)


class Checkpointed(RefusesValues):
    """A module that `tf.train.Checkpoint` saves and restores as one snapshot of its `_core`."""

    _core: StoredSource

    def _track_snapshot(self) -> None:
        """Adds the children that a checkpoint saves. A constructor calls it once it has a core."""
        saver = _Saver(self)
        setattr(self, ATTRIBUTE, [_Segment(saver, number) for number in range(SEGMENTS)])
        if getattr(self._core, "directory", None):
            self._replay_tf_path_listener = saver.listener = PathListener(self._core)
        refuse_foreign_children(self, ATTRIBUTE)

    def _saved_core(self) -> StoredSource:
        """Returns the core, as a save or a restore begins. The drop-ins seed it here."""
        return self._core

    def __bool__(self) -> bool:
        return True  # `tf.train.Checkpoint` would ignore an empty buffer as its root.


class _SegmentWriter:
    """Cuts one snapshot into segments, and hands them out in any order."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._save_id = secrets.token_bytes(16)
        self._next_number = 0  # The snapshot can only be read in order, and has got this far.
        self._waiting: dict[int, bytes] = {}  # Segments that were read before they were asked for.

    @property
    def is_complete(self) -> bool:
        return self._next_number == SEGMENTS and not self._waiting

    def has_written(self, number: int) -> bool:
        return number < self._next_number and number not in self._waiting

    def write(self, number: int) -> bytes:
        size = self._snapshot.size
        while self._next_number <= number:
            header = _HEADER.pack(self._save_id, self._next_number, size)
            chunks = self._snapshot.read(_segment_bytes(size, self._next_number))
            self._waiting[self._next_number] = b"".join([header, *chunks])
            self._next_number += 1
        return self._waiting.pop(number)


class SegmentReader:
    """Takes the segments of one save in any order, and feeds them in order to a `Loader`."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._save: tuple[bytes, int] | None = None  # The id and size in the first header.
        self._next_number = 0  # The loader has had all the segments before this one.
        self._waiting: dict[int, memoryview] = {}  # Segments that came before their turn.

    @property
    def is_complete(self) -> bool:
        return self._next_number == SEGMENTS

    def has_read(self, number: int) -> bool:
        return number < self._next_number or number in self._waiting

    def read(self, number: int, segment: bytes) -> None:
        if len(segment) < _HEADER.size:
            raise damaged(f"segment {number} is truncated")
        save_id, saved_number, size = _HEADER.unpack_from(segment)
        if saved_number != number or self._save not in (None, (save_id, size)):
            raise SnapshotError(f"the snapshot is mixed up: segment {number} is not from its place")
        if len(segment) - _HEADER.size != _segment_bytes(size, number):
            raise damaged(f"segment {number} is truncated, or has the wrong length")
        if self._save is None:
            self._save = save_id, size
            self._loader = Loader(size, self._reader)
        self._waiting[number] = memoryview(segment)[_HEADER.size :]
        while self._next_number in self._waiting:
            self._loader.feed(self._waiting.pop(self._next_number))
            self._next_number += 1

    def result(self) -> Any:
        """Returns what the reader has made of the whole snapshot."""
        return self._loader.result()


def _segment_bytes(snapshot_bytes: int, number: int) -> int:
    return snapshot_bytes * (number + 1) // SEGMENTS - snapshot_bytes * number // SEGMENTS


class _Saver:
    """Keeps a buffer's saves and restores from one segment to the next, one of each for a thread.

    TensorFlow does not say when either begins or fails. So each is taken out of its dict while it
    works, and is forgotten if it raises. If a segment comes up a second time, the last attempt
    was abandoned, and a new one begins.
    """

    def __init__(self, owner: Checkpointed) -> None:
        self._owner: Any = weakref.ref(owner)
        self._writers: dict[int, _SegmentWriter] = {}
        self._readers: dict[int, SegmentReader] = {}
        self.listener: PathListener | None = None

    def __reduce__(self) -> tuple:
        return _Saver, (self._owner(),)

    def serialize(self, number: int) -> bytes:
        """Returns a segment. For the first of a save, it captures the buffer's state."""
        writer = self._writers.pop(threading.get_ident(), None)
        if writer is None or writer.has_written(number):
            state = self._owner()._saved_core().get_state(Purpose.CHECKPOINT)
            writer = _SegmentWriter(Snapshot(*state))
            if self.listener:
                self.listener.saving_thread = threading.current_thread()
        segment = writer.write(number)
        if not writer.is_complete:
            self._writers[threading.get_ident()] = writer
        return segment

    def verify(self, number: int, segment: bytes) -> Restore | None:
        """Takes a segment. After the last, it returns a function that puts the state in place."""
        reader = self._readers.pop(threading.get_ident(), None)
        if reader is None or reader.has_read(number):
            reader = SegmentReader(self._owner()._saved_core().read_state)
        reader.read(number, segment)
        if reader.is_complete:
            return reader.result()
        self._readers[threading.get_ident()] = reader
        return None


def refuse_tracing() -> None:
    if tf.inside_function():
        raise ReplayError(
            "a replay buffer cannot be saved inside tf.function, where every call would write the "
            "steps that it held when it was traced; save outside the function"
        )


class EagerState(PythonState):
    """A `PythonState` that refuses to be saved by a traced function."""

    def __init__(self) -> None:
        self._maybe_initialize_trackable()

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        refuse_tracing()
        return super()._serialize_to_tensors()

    def __getstate__(self) -> dict[str, object]:
        # TensorFlow skips a restore whose number is below this, and each process counts anew.
        return {**vars(self), "_self_update_uid": -1}


class _RestoreInProgress(threading.local):
    """What this thread's restore has verified so far, and what it has yet to."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, number: int | None) -> None:
        self.number = number  # It is None once the values have begun to arrive.
        self.awaited: set[int] = set()  # The ids of the objects that have yet to get theirs.
        self.changes: list[Restore] = []


_restore = _RestoreInProgress()


class JointlyRestored(EagerState):
    """A `PythonState` that changes only once all such states in the restore have been verified.

    So a checkpoint restores all of its buffers, or none. That works because TensorFlow first goes
    through the objects, and sets `_update_uid` to the restore's number on each that it will
    restore. Only then does it hand them their values, one by one.
    """

    def verify(self, value: bytes) -> Restore | None:
        """Checks a saved value, changing nothing, and returns the change to make, if any."""
        raise NotImplementedError

    def deserialize(self, string_value: bytes) -> None:
        _restore.number = None
        _restore.awaited.discard(id(self))
        try:
            if change := self.verify(string_value):
                _restore.changes.append(change)
        except BaseException:
            _restore.begin(None)
            raise
        if not _restore.awaited:
            changes = _restore.changes
            _restore.begin(None)
            for change in changes:
                change()

    @property
    def _update_uid(self) -> int:
        return self._self_update_uid

    @_update_uid.setter
    def _update_uid(self, number: int) -> None:
        self._self_update_uid = number
        if number != _restore.number:
            _restore.begin(number)
        _restore.awaited.add(id(self))


class _Segment(JointlyRestored):
    """The child of a buffer that saves and restores one segment."""

    def __init__(self, saver: _Saver, number: int) -> None:
        super().__init__()
        self._saver = saver
        self._number = number

    def serialize(self) -> bytes:
        return self._saver.serialize(self._number)

    def verify(self, value: bytes) -> Restore | None:
        return self._saver.verify(self._number, value)
