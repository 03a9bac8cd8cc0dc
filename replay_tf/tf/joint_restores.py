"""Restores all the buffers of one checkpoint together, or none of them.

TensorFlow first goes through the objects, and gives each that it will restore the number of this
restore as `_update_uid`. Only then does it hand them their values, one by one.
"""

import threading
from collections.abc import Callable


class _Restore(threading.local):
    """The restore that a thread is at."""

    def __init__(self) -> None:
        self.begin(None)

    def begin(self, number: int | None) -> None:
        self.number = number  # None once the values have begun to arrive.
        self.awaited: set[int] = set()  # The ids of the objects that have yet to get theirs.
        self.changes: list[Callable[[], None]] = []


_restore = _Restore()


class JointlyRestored:
    """A `PythonState` that changes only once all such states in the restore have been verified."""

    _self_update_uid: int

    def verify(self, value: bytes) -> Callable[[], None] | None:
        """Checks a saved value, changing nothing, and returns the change to make, if any."""
        raise NotImplementedError

    def deserialize(self, string_value: bytes) -> None:
        """Takes the saved value from TensorFlow."""
        _restore.number = None
        _restore.awaited.discard(id(self))
        try:
            if change := self.verify(string_value):
                _restore.changes.append(change)
        except BaseException:
            _restore.begin(None)
            raise
        if not _restore.awaited:
            changes, _restore.changes = _restore.changes, []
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
