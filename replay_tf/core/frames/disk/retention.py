"""Decides which checkpoints of a directory keep their files.

Every checkpoint that still exists keeps them, as does one whose folder may only be away. The newest
`keep_saves` keep them even if they are gone, since they may have been moved.

That holds for any number of managers and runs, and a save that fails or is killed displaces none:

- A checkpoint that is where it was saved, or where an eager restore has found it, always keeps its
  files, also if its folder is renamed in place. A folder that is deleted and made again may pass
  for the same one.
- One on a disk that is not mounted, or in a folder that is missing, keeps them in case that comes
  back. Only the last five disappearances of disks count, and the last five of folders.
- One with no known path, such as one from version 0.1, keeps them until the user deletes the
  `.keep` file that a warning names.

Files are deleted at the next save, or sooner if the thread that saved adds a step or closes the
buffer.
"""

import contextlib
import threading

from replay_tf.core.errors import StorageError
from replay_tf.core.frames.disk.checkpoint_search import (
    Finding,
    Status,
    place_of,
    prefixes_of,
    search,
)
from replay_tf.core.frames.disk.saves import Save, SaveStore, new_save_name
from replay_tf.core.threads.locks import new_lock

_OUT_OF_SIGHT = Status.FOLDER_MISSING, Status.DISK_AWAY
# All that are first missed at the same save are one disappearance. They may come back. But if
# folders keep going, or disks do, then each checkpoint or job has its own, and they are gone.
_DISAPPEARANCES_KEPT = 5
# A save that was never seen may still be under way, beneath a signal handler that saves again.
_UNSEEN_SAVES_KEPT = 2


class Retention:
    """The thread-safe keeper of a directory's records, in the process that saves checkpoints."""

    def __init__(self, store: SaveStore, directory: str, keep_saves: int | None) -> None:
        self._store = store
        self._directory = directory
        self._keep_saves = keep_saves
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
            place = place_of(prefix, self._directory)
            self._under_way[thread] = name = new_save_name()
            self._store.record(Save(name, files, place))
            self._drop_unneeded()

    def note_restore(self, prefix: str, files: list[str]) -> None:
        """Records a checkpoint that has been restored, unless it is known to be there."""
        with self._lock, contextlib.suppress(StorageError):  # A read-only directory loses nothing.
            place = place_of(prefix, self._directory)
            for save in self._store.saves():
                if save.place and save.checksum == place.found_checksum:
                    if place.prefix in prefixes_of(save.place, self._directory):
                        return
            self._store.record(Save(new_save_name(), files, place, place.found_checksum))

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
            earlier, self._pinned_name = self._pinned_name, new_save_name()
            self._store.record(Save(self._pinned_name, files))
            self._store.drop([earlier])
            self._drop_unneeded()

    def _drop_unneeded(self) -> None:
        self._under_way = {one: name for one, name in self._under_way.items() if one.is_alive()}
        in_use = {self._pinned_name, *self._under_way.values()}
        with contextlib.suppress(StorageError):  # The next save tries again.
            if self._keep_saves is None:
                self._store.drop([])  # The pages whose `.keep` note has been deleted still go.
                return
            records = self._store.saves()
            idle = [save for save in reversed(records) if save.name not in in_use]
            findings = self._search(idle, records)
            needed = _may_exist(findings) | _recent(findings, self._keep_saves)
            self._store.drop([save.name for save in idle if save.name not in needed])
            for before, (_, save) in zip(idle, findings):
                if save != before and save.name in needed:
                    self._store.record(save)

    def _search(self, wanted: list[Save], records: list[Save]) -> list[Finding]:
        findings = []
        for save in wanted:
            # Only a save that has never been seen can be mistaken for a later one.
            later_prefixes = set() if save.checksum else _later_prefixes(save, records)
            status, save = search(save, self._directory, later_prefixes)
            since = (save.missing_since or records[-1].number) if status in _OUT_OF_SIGHT else 0
            findings.append(Finding(status, save._replace(missing_since=since)))
        return findings


def _later_prefixes(save: Save, records: list[Save]) -> set[str]:
    """Returns where later checkpoints were saved. One with the same files may be this one."""
    later = [one for one in records if one.number > save.number and one.files != save.files]
    return {one.place.prefix for one in later if one.place}


def _may_exist(findings: list[Finding]) -> set[str]:
    """Returns the names of the saves that are there, or were among the last to go out of sight."""
    names = {
        save.name for status, save in findings if status in (Status.PRESENT, Status.UNREADABLE)
    }
    for kind in _OUT_OF_SIGHT:
        missed = [save for status, save in findings if status is kind]
        latest = sorted({save.missing_since for save in missed})[-_DISAPPEARANCES_KEPT:]
        names.update(save.name for save in missed if save.missing_since in latest)
    return names


def _recent(newest_first: list[Finding], keep_saves: int) -> set[str]:
    """Returns the names of the saves that `keep_saves` protects.

    Those are the newest that were seen, whatever has come after them. A save that was never seen
    either failed or was moved at once, so it stays while it is among the newest that may have been
    written. An earlier run's pin counts as such a save. One that failed stays only briefly.
    """
    records = [save for _, save in newest_first]
    # By checksum, since a checkpoint has a record for each place where it has been restored.
    checksums = list(dict.fromkeys(save.checksum for save in records if save.checksum))
    seen = [save for save in records if save.checksum in checksums[:keep_saves]]

    not_failed = [save for status, save in newest_first if status is not Status.FAILED]
    maybe_moved = not_failed[: max(keep_saves, _UNSEEN_SAVES_KEPT)]
    maybe_under_way = records[:_UNSEEN_SAVES_KEPT]
    unseen = [save for save in maybe_moved + maybe_under_way if not save.checksum]
    return {save.name for save in seen + unseen}
