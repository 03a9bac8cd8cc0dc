"""A folder of page files: who owns it, which files are ours, and which of those may go."""

import contextlib
import errno
import gc
import os
import re
import secrets
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from replay_tf.core.disk import ledger
from replay_tf.core.disk.ledger import Save
from replay_tf.core.errors import StorageError, logger
from replay_tf.core.support.file_system import LocalLocation
from replay_tf.core.support.locks import new_lock, tell_of_forks

# Each name has the folder's id, so another buffer's file is never taken for ours.
PAGE_NAME = re.compile(r"replay_tf-([0-9a-f]{16})-[0-9a-f]{16}\.page")
_LEDGER_NAME = re.compile(r"replay_tf-([0-9a-f]{16})\.saves")
_UNFINISHED_LEDGER_NAME = re.compile(rf"\.{_LEDGER_NAME.pattern}\.[0-9a-f]{{8}}\.tmp")
_LOCK_NAME = "replay_tf.lock"
_PATIENCE_SECONDS = 2  # For an owner that has been killed, and is still on its way out.


class Folder:
    """Thread-safe. Once released, it takes the lock on the folder anew for each change."""

    def __init__(self, path: str, keep_saves: int | None) -> None:
        self.path, self._keep_saves = LocalLocation(path), keep_saves
        self.is_forked = False  # A child leaves the files to its parent.
        self._lock = new_lock()
        self._owner: Any = None  # The lock file, while it is ours.
        self._saves: list[Save] = []
        self._files: set[str] = set()  # Ours, in use or not.
        self._has_unrestored_saves = False
        tell_of_forks(self)
        try:
            with reporting(f"cannot use the directory {path}"):
                self.path.make_folder()
                self._take_soon()
                self._open()
        except BaseException:
            self.release()
            raise

    def new_name(self) -> str:
        return f"replay_tf-{self.id}-{secrets.token_hex(8)}.page"

    def write(self, name: str, content: memoryview) -> None:
        """What a failure leaves is removed by the next `sweep`."""
        with self._lock, self._owning("write to"):
            self._files.add(name)
            with open(self.path / name, "xb") as file:
                file.write(content)

    def record(self, save: Save) -> None:
        """Once this returns, its files outlast this process."""
        with self._lock, self._owning("record a save in"):
            saves = ledger.trimmed([*self._saves, save], self._keep_saves)
            ledger.write(self._ledger, saves)
            self._saves = saves
            if save.is_checkpoint and self._has_unrestored_saves and self._keep_saves:
                self._has_unrestored_saves = False
                logger.warning(
                    "%s has the files of an earlier buffer's checkpoints, none of which was "
                    "restored. Further checkpoints of this buffer will displace them.",
                    self.path,
                )

    def confirm(self, id: str) -> None:
        self._amend(lambda saves: ledger.trimmed(ledger.confirmed(saves, id), self._keep_saves))

    def note_restore(self, id: str, files: list[str]) -> None:
        self._has_unrestored_saves = False
        self._amend(lambda saves: ledger.restored(saves, id, files))

    def sweep(self, in_use: Collection[str]) -> None:
        """Removes our files that are neither in use nor in a save, as far as it can."""
        if self.is_forked:
            return
        with self._lock, contextlib.suppress(StorageError), self._owning("write to"):
            unused = self._files.difference(in_use, *(save.files for save in self._saves))
            for name in unused:
                with contextlib.suppress(FileNotFoundError):
                    (self.path / name).remove()
                self._files.discard(name)

    def release(self) -> None:
        with self._lock:
            owner, self._owner = self._owner, None
            if owner:
                owner.close()

    def forget_other_threads(self) -> None:
        """A child that kept the lock would hold the folder after its parent's death."""
        self.is_forked, owner, self._owner = True, self._owner, None
        if owner:
            owner.close()

    def _amend(self, change: Callable[[list[Save]], list[Save]]) -> None:
        """For what is known of saves that are listed already, so a failure to write loses none."""
        if self.is_forked:
            return
        with self._lock, contextlib.suppress(StorageError), self._owning("write to"):
            self._saves = change(self._saves)
            ledger.write(self._ledger, self._saves)

    def _open(self) -> None:
        with os.scandir(self.path) as entries:
            names = sorted(entry.name for entry in entries if entry.is_file(follow_symlinks=False))
        ids = [found[1] for found in map(_LEDGER_NAME.fullmatch, names) if found]
        self.id = ids[0] if ids else secrets.token_hex(8)
        self._ledger = self.path / f"replay_tf-{self.id}.saves"
        pages = (found for found in map(PAGE_NAME.fullmatch, names) if found)
        self._files = {found[0] for found in pages if found[1] == self.id}
        if not ids:
            ledger.write(self._ledger, [])
        self._saves = self._listed_saves()
        self._has_unrestored_saves = any(save.is_checkpoint for save in self._saves)
        self._files.update(filter(_UNFINISHED_LEDGER_NAME.fullmatch, names))
        self.sweep(())

    def _listed_saves(self) -> list[Save]:
        if (saves := ledger.read(self._ledger)) is not None:
            return saves
        logger.warning("%s is damaged, so all the pages beside it count as one save.", self._ledger)
        return [Save("", sorted(self._files), is_checkpoint=True)]

    def _take_soon(self) -> None:
        deadline = None
        while not self._take():
            if deadline is None:
                gc.collect()  # The owner may be a buffer that nothing refers to any more.
                deadline = time.monotonic() + _PATIENCE_SECONDS
            elif time.monotonic() > deadline:
                raise _in_use()
            else:
                time.sleep(0.02)

    def _take(self) -> bool:
        import fcntl

        # NFS locks only a file that is open for writing, and a read-only folder can be restored.
        mode = "ab" if os.access(self.path, os.W_OK) else "rb"
        with contextlib.ExitStack() as closing, contextlib.suppress(BlockingIOError):
            owner = closing.enter_context(open(self.path / _LOCK_NAME, mode, buffering=0))
            fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._owner = owner
            closing.pop_all()
        return self._owner is not None

    @contextlib.contextmanager
    def _owning(self, purpose: str) -> Iterator[None]:
        what = f"cannot {purpose} the directory {self.path}"
        with reporting(what), contextlib.ExitStack() as afterwards:
            if self._owner is None:
                os.stat(self._ledger)  # It may be another buffer's folder by now.
                afterwards.callback(self.release)
                if not self._take():
                    raise _in_use()
                self._saves = self._listed_saves()
            elif not os.path.samestat(os.fstat(self._owner.fileno()), os.stat(self._owner.name)):
                raise OSError(errno.ESTALE, "it has been replaced while this buffer was using it")
            yield


@contextlib.contextmanager
def reporting(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(error.errno, f"{what}: {error.strerror or error}") from None


def _in_use() -> OSError:
    return OSError(errno.EBUSY, "another buffer is using it; close that one, or name another")
