"""A folder of page files and of the records that keep them, with one owner at a time.

A file is deleted only when it is known to be unneeded, which its name says: a page is written as
`NAME.unsaved.page`, and is `NAME.page` for as long as a record lists it.
"""

import contextlib
import errno
import gc
import os
import re
import secrets
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, BinaryIO

from replay_tf.core import paths
from replay_tf.core.errors import StorageError, logger
from replay_tf.core.frames.disk.saves import Save, SaveStore, new_save_name, read_save, write_save
from replay_tf.core.threads.locks import new_lock, tell_of_forks

PAGE_NAME = re.compile(r"replay_tf-[0-9a-f]{16}-[0-9a-f]{16}\.page")
_UNSAVED_NAME = re.compile(r"replay_tf-[0-9a-f]{16}-[0-9a-f]{16}\.unsaved\.page")
_RECORD_NAME = re.compile(r"replay_tf-[0-9a-f]{16}\.saves?")  # Format 2 has one list, `.saves`.
_UNFINISHED_NAME = re.compile(r"\.replay_tf-[0-9a-f]{16}\.(saves?|keep)\.[0-9a-f]{8}\.tmp")
_LOCK_NAME = "replay_tf.lock"
_READ_ONLY = 0o444
_LOCK_TIMEOUT_SECONDS = 2  # An owner that has been killed may still be on its way out.
_ADOPTED = -1  # As a record's number: it lists pages whose checkpoints are not known.
_ADOPTION_NOTE = (
    b"This file keeps pages for checkpoints whose paths replay_tf does not know, such as those of\n"
    b"version 0.1. Delete it once you need none of those, and the next save frees their pages.\n"
)


class Folder(SaveStore):
    """A thread-safe handle on a buffer's directory, which it owns by locking a file there.

    Once it has been released, it takes the ownership anew for each change.
    """

    def __init__(self, path: str) -> None:
        self.path = Path(path)
        self.is_forked = False  # A child leaves the files to its parent.
        self._lock = new_lock()
        self._lock_file: IO | None = None  # It is open only while we own the folder.
        # The pages that no record lists, by their final names. Ctrl-C may leave others here.
        self._unsaved: set[str] = set()
        tell_of_forks(self)
        try:
            with as_storage_error(f"cannot use the directory {path}"):
                self.path.mkdir(parents=True, exist_ok=True)
                self._wait_for_ownership()
                self._clear_leftovers()
        except BaseException:
            self.release()
            raise

    def path_of(self, name: str) -> Path:
        """Returns where a page is now."""
        is_unsaved = name in self._unsaved and not (self.path / name).exists()
        return self._unsaved_path(name) if is_unsaved else self.path / name

    def open(self, name: str) -> BinaryIO:
        with self._lock:  # It keeps the page from being renamed meanwhile.
            return open(self.path_of(name), "rb")

    def write(self, name: str, content: memoryview) -> None:
        """Writes a new page, read-only. What a failure leaves is removed by the next `sweep`."""
        with self._lock, self._owning("write to"):
            self._unsaved.add(name)
            with open(self._unsaved_path(name), "xb", opener=_create_read_only) as file:
                file.write(content)

    def write_if_lost(self, name: str, content: memoryview) -> bool:
        """Writes a page anew if its file has been removed, and tells whether it has."""
        with self._lock:
            if self.path_of(name).exists():
                return False
            try:
                self.write(name, content)
            except BaseException:
                with contextlib.suppress(OSError):  # It is in use, so no sweep would remove it.
                    self._unsaved_path(name).unlink()
                raise
            return True

    def saves(self) -> list[Save]:
        with self._lock, self._owning("read"):
            return [save for save in self._records() if save.number != _ADOPTED]

    def record(self, save: Save) -> None:
        with self._lock, self._owning("record a save in"):
            if not save.number:
                newest = max([0, *(other.number for other in self._records())])
                save = save._replace(number=newest + 1)
            write_save(self.path, save)  # It comes first, so that no `NAME.page` lacks a record.
            for name in self._unsaved.intersection(save.files):
                os.rename(self.path_of(name), self.path / name)
                self._unsaved.discard(name)
            paths.sync_folder(self.path)

    def drop(self, names: list[str]) -> None:
        with self._lock, self._owning("write to"):
            records = self._records()
            dropped = [save for save in records if save.name in names or self._is_given_up(save)]
            pages = {name for save in dropped for name in filter(PAGE_NAME.fullmatch, save.files)}
            still_listed = {name for save in records if save not in dropped for name in save.files}
            # The pages are renamed first, since a `NAME.page` with no record would be adopted.
            for name in pages - still_listed:
                self._unsaved.add(name)
                with contextlib.suppress(FileNotFoundError):
                    os.rename(self.path / name, self._unsaved_path(name))
            for save in dropped:
                (self.path / save.name).unlink()

    def sweep(self, in_use: Collection[str]) -> None:
        """Removes the unsaved pages that are not in use, as far as it can."""
        if self.is_forked:
            return
        with self._lock, contextlib.suppress(StorageError), self._owning("write to"):
            for name in self._unsaved.difference(in_use):
                with contextlib.suppress(FileNotFoundError):
                    self._unsaved_path(name).unlink()
                self._unsaved.discard(name)

    def release(self) -> None:
        """Lets another buffer have the folder."""
        with self._lock:
            lock_file, self._lock_file = self._lock_file, None
            if lock_file:
                lock_file.close()

    def forget_other_threads(self) -> None:
        """Has a forked child let go, or it would hold the folder after its parent's death."""
        self.is_forked = True
        self.release()

    def _clear_leftovers(self) -> None:
        """Clears away what a killed owner left."""
        with contextlib.suppress(OSError):  # A full or read-only folder can still be restored from.
            for name in self._names():
                if _UNSAVED_NAME.fullmatch(name) or _UNFINISHED_NAME.fullmatch(name):
                    (self.path / name).unlink()
            self._records()

    def _records(self) -> list[Save]:
        """Reads the records, oldest first, after adopting any pages that they leave in doubt."""
        names = self._names()
        found = {
            name: read_save(self.path / name) for name in filter(_RECORD_NAME.fullmatch, names)
        }
        records = [save for save in found.values() if save]
        unreadable = [name for name, save in found.items() if save is None]
        pages = set(filter(PAGE_NAME.fullmatch, names))
        if not unreadable:  # An unreadable record may have listed any page.
            pages.difference_update(*(save.files for save in records))
        if pages:
            records.append(self._adopt(sorted(pages)))
        for name in unreadable:
            (self.path / name).unlink()
        return sorted(records, key=lambda save: save.number)

    def _adopt(self, pages: list[str]) -> Save:
        """Keeps pages of unknown checkpoints until the user deletes a note that says so."""
        save = Save(new_save_name(), pages, number=_ADOPTED)
        note = self._note_path(save)
        paths.write(str(note), [_ADOPTION_NOTE])
        write_save(self.path, save)
        for name in pages:
            with contextlib.suppress(OSError):  # It may be another user's.
                os.chmod(self.path / name, os.stat(self.path / name).st_mode & _READ_ONLY)
        logger.warning(
            "%d pages belong to checkpoints whose paths are not known. They stay until you "
            "delete %s.",
            len(pages),
            note,
        )
        return save

    def _names(self) -> list[str]:
        with os.scandir(self.path) as entries:
            return [entry.name for entry in entries if entry.is_file(follow_symlinks=False)]

    def _is_given_up(self, save: Save) -> bool:
        return save.number == _ADOPTED and not self._note_path(save).exists()

    def _unsaved_path(self, name: str) -> Path:
        return self.path / (name.removesuffix(".page") + ".unsaved.page")

    def _note_path(self, save: Save) -> Path:
        return self.path / (save.name.removesuffix(".save") + ".keep")

    def _wait_for_ownership(self) -> None:
        if not self._take_ownership():
            gc.collect()  # The owner may be a buffer that nothing refers to any more.
            deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
            while not self._take_ownership():
                if time.monotonic() > deadline:
                    raise _busy_error()
                time.sleep(0.02)

    def _take_ownership(self) -> bool:
        import fcntl

        # NFS locks only a file that is open for writing, and a read-only folder can be restored.
        mode = "ab" if os.access(self.path, os.W_OK) else "rb"
        with contextlib.ExitStack() as closing, contextlib.suppress(BlockingIOError):
            lock_file = closing.enter_context(open(self.path / _LOCK_NAME, mode, buffering=0))
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._lock_file = lock_file
            closing.pop_all()
        return self._lock_file is not None

    @contextlib.contextmanager
    def _owning(self, purpose: str) -> Iterator[None]:
        """Makes sure that the folder is ours during a block, whose errors become StorageErrors."""
        what = f"cannot {purpose} the directory {self.path}"
        with as_storage_error(what), contextlib.ExitStack() as afterwards:
            if self._lock_file is None:
                os.stat(self.path / _LOCK_NAME)  # The folder may have been emptied for other use.
                afterwards.callback(self.release)
                if not self._take_ownership():
                    raise _busy_error()
            elif not os.path.samestat(
                os.fstat(self._lock_file.fileno()), os.stat(self._lock_file.name)
            ):
                raise OSError(errno.ESTALE, "it has been replaced while this buffer was using it")
            yield


def new_page_name() -> str:
    return f"replay_tf-{secrets.token_hex(8)}-{secrets.token_hex(8)}.page"


@contextlib.contextmanager
def as_storage_error(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(error.errno, f"{what}: {error.strerror or error}") from None


def _create_read_only(path: str, flags: int) -> int:
    return os.open(path, flags, _READ_ONLY)


def _busy_error() -> OSError:
    return OSError(errno.EBUSY, "another buffer is using it; close that one, or name another")
