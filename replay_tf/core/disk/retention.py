"""Decides which checkpoints of a directory keep their files.

Every checkpoint that still exists keeps them, as does one whose folder may only be away. The newest
`keep_saves` keep them even if they are gone, since they may have been moved.
"""

import contextlib
import threading

from replay_tf.core.disk import checkpoint_search, saves
from replay_tf.core.disk.checkpoint_search import Finding, Status
from replay_tf.core.disk.saves import Save, SaveStore
from replay_tf.core.errors import StorageError
from replay_tf.core.support.locks import new_lock

# A missing folder may have been put aside. But if folders keep going, one after another, then each
# checkpoint has its own and they are being deleted.
_DISAPPEARANCES_KEPT = 5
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
                if save.place and save.checksum == place.found_checksum:
                    if place.prefix in checkpoint_search.prefixes_of(save.place, self._directory):
                        return
            self._store.record(Save(saves.new_name(), files, place, place.found_checksum))

    def finish_save(self) -> bool:
        """Looks for this thread's last checkpoint, and drops those that it has displaced.

        Call it only when the thread cannot be saving. Returns whether it had saved anything.
        """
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
            self._drop_unneeded()

    def _drop_unneeded(self) -> None:
        self._under_way = {one: name for one, name in self._under_way.items() if one.is_alive()}
        in_use = {self._pinned_name, *self._under_way.values()}
        with contextlib.suppress(StorageError):  # The next save tries again.
            if self._keep_saves is None:
                return self._store.drop([])  # What the user has given up still goes.
            records = self._store.saves()
            idle = [save for save in reversed(records) if save.name not in in_use]
            findings = [self._search(save, newest=records[-1].number) for save in idle]
            needed = _may_exist(findings) | _recent(findings, self._keep_saves)
            self._store.drop([save.name for save in idle if save.name not in needed])
            for before, (_, save) in zip(idle, findings):
                if save != before and save.name in needed:
                    self._store.record(save)

    def _search(self, save: Save, newest: int) -> Finding:
        status, save = checkpoint_search.search(save, self._directory)
        since = (save.missing_since or newest) if status is Status.FOLDER_MISSING else 0
        return Finding(status, save._replace(missing_since=since))


def _may_exist(findings: list[Finding]) -> set[str]:
    """Returns the names of the saves that are there, or whose folders were the last to go."""
    disappearances = sorted({save.missing_since for _, save in findings} - {0})
    latest = disappearances[-_DISAPPEARANCES_KEPT:]
    return {
        save.name
        for status, save in findings
        if status is Status.PRESENT or save.missing_since in latest
    }


def _recent(newest_first: list[Finding], keep_saves: int) -> set[str]:
    """Returns the names of the saves that `keep_saves` protects.

    A save that was never seen either failed or was moved at once. So it is protected, but cannot
    push out one that was seen. With signs of a failure, it pushes out only other failures.
    """
    records = [save for _, save in newest_first]
    # By checksum, since a checkpoint has a record for each place where it has been restored.
    checksums = list(dict.fromkeys(save.checksum for save in records if save.checksum))
    seen = [save for save in records if save.checksum in checksums[:keep_saves]]

    not_failed = [save for status, save in newest_first if status is not Status.FAILED]
    newest = not_failed[: max(keep_saves, _UNSEEN_SAVES_KEPT)] + records[:_UNSEEN_SAVES_KEPT]
    unseen = [save for save in newest if not save.checksum]
    return {save.name for save in seen + unseen}
