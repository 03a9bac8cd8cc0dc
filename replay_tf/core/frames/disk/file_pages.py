"""Allocators of pages that are, or will be, files."""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np
import xxhash

from replay_tf.core import memory
from replay_tf.core.errors import SnapshotError, StorageError
from replay_tf.core.frames.disk.folder import PAGE_NAME, Folder, reporting
from replay_tf.core.frames.disk.mapping import ReadAhead, map_over
from replay_tf.core.frames.disk.retention import Retention
from replay_tf.core.frames.disk.saves import SaveStore
from replay_tf.core.frames.pages import MOVES_AT_ONCE, Page, PageAllocator, PageFile
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.paths import sync_to_disk
from replay_tf.core.snapshots.saving import Manifest, damaged
from replay_tf.core.threads.locks import new_lock

_READ_BYTES = 1 << 20
_MOST_WAITING = MOVES_AT_ONCE + 2  # More than an add closes, unless it has much to compact.


def allocator_for(directory: str | None, keep_saves: int | None) -> PageAllocator:
    return PageAllocator() if directory is None else FilePages(directory, keep_saves)


class VisitedPages(PageAllocator):
    """Reads the pages in a folder, whoever owns it, and changes nothing there."""

    directory: str

    def __init__(self, path: str) -> None:
        super().__init__()
        self.directory, self.read_ahead = path, ReadAhead()

    def allocate(self, size: int) -> Page:
        return Page(next(self._ids), memory.mapped_zeros(size))

    def reopen(self, file: PageFile, saved_in: str) -> Page:
        if not PAGE_NAME.fullmatch(file.name):
            raise damaged(f"{file.name!r:.80} is not the name of a page")
        path = self._path_of(file)
        if not os.path.isfile(path):
            raise SnapshotError(
                f"the snapshot needs {path}, which is gone; it was saved with "
                f"directory={saved_in!r}, where a checkpoint that is moved or copied away keeps "
                "its files only while it is among the newest keep_saves"
            )
        with _as_snapshot_error(path), self._open(file) as opened:
            if (size := os.fstat(opened.fileno()).st_size) != file.size + SLACK:
                raise damaged(f"{path} has {size:,} bytes, and not {file.size + SLACK:,}")
            map_over((page := self.allocate(size)).data, opened.fileno())
        page.file = file
        return page

    def verify(self, file: PageFile) -> None:
        """By plain reads, where a bad sector is an error and not a signal."""
        checksum, path = xxhash.xxh3_128(), self._path_of(file)
        with _as_snapshot_error(path), self._open(file) as opened:
            while data := opened.read(_READ_BYTES):
                checksum.update(data)
        if checksum.hexdigest() != file.checksum:
            raise damaged(f"{path} fails its checksum; it has changed, or is another buffer's")

    def _path_of(self, file: PageFile) -> str:
        return os.path.join(self.directory, file.name)

    def _open(self, file: PageFile) -> BinaryIO:
        return open(self._path_of(file), "rb")


class FilePages(VisitedPages):
    """Owns a folder. A page is filled in memory, and written once it is closed. Thread-safe."""

    def __init__(self, path: str, keep_saves: int | None) -> None:
        super().__init__(path)
        self._folder, self._lock = Folder(path), new_lock()
        self._retention = Retention(self._folder, path, keep_saves)
        self._waiting: weakref.WeakKeyDictionary[Page, int] = weakref.WeakKeyDictionary()
        self._in_use: weakref.WeakValueDictionary[str, PageFile] = weakref.WeakValueDictionary()
        self._in_use_when_swept = 0
        self._synced: weakref.WeakSet[PageFile] = weakref.WeakSet()
        # The files of each thread's latest snapshot, which stay until its path is known.
        self._unplaced: weakref.WeakKeyDictionary[threading.Thread, Sequence[PageFile]]
        self._unplaced = weakref.WeakKeyDictionary()
        self._abandon = weakref.finalize(self, _abandon, self._folder)

    @property
    def records(self) -> SaveStore:
        """The folder's records, for a shard whose checkpoints another process saves."""
        return self._folder

    def can_refer(self) -> bool:
        return not self._folder.is_forked

    def close(self, page: Page, filled: int) -> None:
        if filled and page.file is None:
            with self._lock:
                self._waiting[page] = filled
        if len(self._waiting) > _MOST_WAITING:
            with contextlib.suppress(StorageError):  # The next add will say so.
                self.flush()

    def flush(self) -> None:
        if len(self._in_use) != self._in_use_when_swept:
            self.sweep()
        if self._waiting and not self._folder.is_forked:
            with self._lock:
                for page, filled in list(self._waiting.items()):
                    self._seal(page, filled)
                    self._waiting.pop(page, None)

    def sweep(self) -> None:
        with self._lock:
            names = list(self._in_use)
            self._in_use_when_swept = len(names)
            self._folder.sweep(names)

    def reopen(self, file: PageFile, saved_in: str) -> Page:
        with self._lock:
            held = self._in_use.setdefault(file.name, file)
            self._in_use_when_swept = -1
        if (held.size, held.checksum) != (file.size, file.checksum):
            raise damaged(f"it takes {self._path_of(file)} for another file")
        self._synced.add(held)
        return super().reopen(held, saved_in)

    def keep(self, pages: Sequence[Page]) -> None:
        files = []
        for page in pages:
            assert page.file, "only a sealed page is referred to"
            self._sync(page.file, page.data)
            files.append(page.file)
        self._unplaced[threading.current_thread()] = files

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        if (files := self._unplaced.pop(thread, None)) is not None:
            self._retention.note_save(prefix, [file.name for file in files], thread)
            self.sweep()

    def restored(self, saved: Manifest) -> None:
        self._unplaced.pop(threading.current_thread(), None)
        if "pages" in saved and self.can_refer():
            files = (self._in_use.get(name) for name in files_named(saved))
            self._unplaced[threading.current_thread()] = [file for file in files if file]
        self.sweep()

    def note_restore(self, prefix: str) -> None:
        if (files := self._unplaced.pop(threading.current_thread(), None)) is not None:
            self._retention.note_restore(prefix, [file.name for file in files])

    def finish_save(self) -> None:
        if self.can_refer() and self._retention.finish_save():
            self.sweep()

    def release(self) -> None:
        self.finish_save()
        self.sweep()
        self._folder.release()

    def abandon(self) -> None:
        self._abandon()

    def _seal(self, page: Page, filled: int) -> None:
        content = page.data[: filled + SLACK].data
        file = PageFile(self._folder.new_name(), filled, xxhash.xxh3_128_hexdigest(content))
        self._in_use[file.name] = file
        self._in_use_when_swept += 1
        try:
            self._folder.write(file.name, content)
            with reporting(f"cannot map {self._path_of(file)}"):
                with self._open(file) as opened:
                    map_over(page.data, opened.fileno())
        except StorageError:
            del self._in_use[file.name]
            self.sweep()
            raise
        page.file = file

    def _sync(self, file: PageFile, mapped: np.ndarray) -> None:
        """Makes sure that a page's file is whole and on the disk."""
        if self._folder.write_if_lost(file.name, mapped[: file.size + SLACK].data):
            self._synced.discard(file)
        with reporting(f"cannot save {self._path_of(file)}"), self._open(file) as opened:
            if os.fstat(opened.fileno()).st_size != file.size + SLACK:
                raise OSError(errno.EIO, "something else has changed its size")
            if file not in self._synced:
                sync_to_disk(opened.fileno())
                self._synced.add(file)

    def _path_of(self, file: PageFile) -> str:
        return str(self._folder.path_of(file.name))

    def _open(self, file: PageFile) -> BinaryIO:
        return self._folder.open(file.name)


def _abandon(folder: Folder) -> None:
    folder.sweep(())
    folder.release()


@contextlib.contextmanager
def _as_snapshot_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}") from None
