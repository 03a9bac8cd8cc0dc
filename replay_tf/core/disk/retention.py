"""Decides which checkpoints of a directory keep their files.

Every checkpoint that still exists keeps them, as does one whose folder may only be away. The newest
`keep_saves` keep them even if they are gone, since they may have been moved.
"""

import collections
import contextlib
import threading
from collections.abc import Iterator

from replay_tf.core.disk import checkpoint_search, saves
from replay_tf.core.disk.checkpoint_search import Finding, Status
from replay_tf.core.disk.saves import Save, SaveStore
from replay_tf.core.errors import StorageError
from replay_tf.core.support.locks import new_lock

# Of those that were side by side. More are a program that deletes a folder for each checkpoint.
_MISSING_FOLDERS_KEPT = 5
# A save that was never seen may still be under way, beneath a signal handler that saves again.
_UNSEEN_SAVES_KEPT = 2


class Retention:
    """Records checkpoints and drops them, in the process that saves them. Thread-safe."""

    def __init__(self, store: SaveStore, directory: str, keep_saves: int | None) -> None:
        self._store, self._directory, self._keep_saves = store, directory, keep_saves
        self._lock = new_lock()
        self._pinned_name = ""
        # The record of each thread's latest save, which TensorFlow may still be writing.
        self._under_way: dict[threading.Thread, str] = {}

    def note_save(self, prefix: str, files: list[str], thread: threading.Thread) -> None:
        """Records a checkpoint that `thread` is about to write, and drops those that have gone.

        Raises:
            StorageError: if the record cannot be written.
        """
        with self._lock:
            place = checkpoint_search.place_of(prefix, self._directory)
            self._under_way[thread] = name = saves.new_name()
            self._store.record(Save(name, files, place))
            self._drop_unneeded()

    def note_restore(self, prefix: str, files: list[str]) -> None:
        """Records a checkpoint that has been restored, unless it is known to be there."""
        with self._lock, contextlib.suppress(StorageError):  # A read-only directory loses nothing.
            place = checkpoint_search.place_of(prefix, self._directory)
            for save in self._store.saves():
                if save.place and set(save.files) == set(files):
                    if place.prefix in checkpoint_search.prefixes_of(save.place, self._directory):
                        return
            self._store.record(Save(saves.new_name(), files, place, place.earlier_checksum))

    def note_return(self) -> bool:
        """Takes this thread's save to be over, as it is at other work. Tells whether it had one."""
        if not self._under_way or threading.current_thread() not in self._under_way:
            return False
        with self._lock:
            self._under_way.pop(threading.current_thread(), None)
            self._drop_unneeded()
        return True

    def pin(self, files: list[str]) -> None:
        """Keeps these files, in place of those that were last pinned, though no checkpoint does."""
        with self._lock:
            earlier, self._pinned_name = self._pinned_name, saves.new_name()
            self._store.record(Save(self._pinned_name, files))
            self._store.drop([earlier])

    def _drop_unneeded(self) -> None:
        self._under_way = {one: name for one, name in self._under_way.items() if one.is_alive()}
        if self._keep_saves is None:
            return
        in_use = {self._pinned_name, *self._under_way.values()}
        with contextlib.suppress(StorageError):  # The next save tries again.
            found = [
                (save, checkpoint_search.search(save, self._directory))
                for save in reversed(self._store.saves())
                if save.name not in in_use
            ]
            unneeded = [save.name for save in _unneeded(found, self._keep_saves)]
            self._store.drop(unneeded)
            for save, finding in found:
                if finding.checksum != save.checksum and save.name not in unneeded:
                    self._store.record(save._replace(checksum=finding.checksum))


def _unneeded(newest_first: list[tuple[Save, Finding]], keep_saves: int) -> Iterator[Save]:
    """Yields the saves whose files may go.

    A save that was never seen either failed or was moved at once. So it counts towards `keep_saves`
    only against others like it, and not even against those if there are signs that it failed.
    """
    newer_seen: set[str] = set()  # By checksum, since a checkpoint may be known in several places.
    newer_unseen = 0
    missing_folders: dict[str, list[str]] = collections.defaultdict(list)
    for newer, (save, (status, checksum)) in enumerate(newest_first):
        if checksum:
            is_recent = len(newer_seen - {checksum}) < keep_saves
            newer_seen.add(checksum)
        elif status is Status.FAILED:
            is_recent = newer < _UNSEEN_SAVES_KEPT
        else:
            is_recent = len(newer_seen) + newer_unseen < max(keep_saves, _UNSEEN_SAVES_KEPT)
            newer_unseen += 1

        may_exist = status is Status.PRESENT
        if status is Status.FOLDER_MISSING and save.place:
            parent, folder = checkpoint_search.missing_folder(save.place)
            if folder not in missing_folders[parent]:
                missing_folders[parent].append(folder)
            may_exist = missing_folders[parent].index(folder) < _MISSING_FOLDERS_KEPT

        if not (may_exist or is_recent):
            yield save
