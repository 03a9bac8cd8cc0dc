"""The allocators of pages that are, or will be, files. `PageAllocator` documents their methods.

The compressed frames, strings and shared vectors are in read-only files of up to 16 MB, or of one
add if that is more. In memory stay the rows with the small leaves, about 50 bytes of index for each
frame, the reference frames, the sampling tables and the newest page. Each page is a mapping, of
which Linux by default allows a process 65,530 (`vm.max_map_count`).

The folder may hold other things, since the names of ours all start with `replay_tf`. Pages that
were never saved go with the buffer or, after a kill, when the next buffer opens the folder. A
closed buffer can be checkpointed while no other has the folder. A restore reads every file once,
and checks every frame.

When something goes wrong with the disk:

- If it is full or read-only, then once a page has filled, adds and updates of frames raise
  `StorageError` and store nothing, until it can be written again. Sampling goes on, as does `save`
  to another disk. A checkpoint raises if its record cannot be written.
- If it is read-only from the start, a folder that a buffer has used can still be restored from.
- If someone deletes a page, the buffer goes on reading it, and the next checkpoint writes it anew.
- If someone truncates a page, or the disk cannot read it, the system kills the process with SIGBUS
  when a batch comes to that page. Checkpoints that need it no longer restore.
- If someone overwrites a page, samples are wrong or the process crashes, since files are checked
  only on a restore.

On a network file system each uncached payload costs a round trip, and an outage stalls sampling or
ends in SIGBUS. A second owner on another machine is refused only if the file system shares `flock`,
as NFS does unless it is mounted with `nolock` or `local_lock`.
"""

import contextlib
import errno
import os
import threading
import weakref
from collections.abc import Iterator, MutableMapping, Sequence
from typing import BinaryIO

import numpy as np
import xxhash

from replay_tf.core import memory, paths
from replay_tf.core.errors import SnapshotError, StorageError
from replay_tf.core.frames.disk.folder import PAGE_NAME, Folder, as_storage_error, new_page_name
from replay_tf.core.frames.disk.mapping import ReadAhead, map_over
from replay_tf.core.frames.disk.retention import Retention
from replay_tf.core.frames.pages import MOVES_AT_ONCE, Page, PageAllocator, PageFile
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.snapshots.saving import Manifest, damaged
from replay_tf.core.threads.locks import new_lock

_READ_BYTES = 1 << 20
_MOST_UNSEALED = MOVES_AT_ONCE + 2  # An add closes fewer pages, unless it has much to compact.


def allocator_for(directory: str | None, keep_saves: int | None) -> PageAllocator:
    return PageAllocator() if directory is None else FilePages(directory, keep_saves)


class ReadOnlyPages(PageAllocator):
    """An allocator that reads the pages in a folder, whoever owns it, and changes nothing there."""

    directory: str

    def __init__(self, path: str) -> None:
        self.directory = path
        self.read_ahead = ReadAhead()

    def allocate(self, room: int) -> Page:
        # Even a small page gets a mapping of its own, so that a file can be mapped over it.
        return Page(np.frombuffer(memory.new_mapping(room + SLACK), np.uint8))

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
            page = self.allocate(file.size)
            map_over(page.data, opened.fileno())
        page.file = file
        return page

    def verify(self, file: PageFile) -> None:
        # It does not read through the mapping, where a bad sector would kill the process.
        checksum = xxhash.xxh3_128()
        path = self._path_of(file)
        with _as_snapshot_error(path), self._open(file) as opened:
            while data := opened.read(_READ_BYTES):
                checksum.update(data)
        if checksum.hexdigest() != file.checksum:
            raise damaged(f"{path} fails its checksum; it has changed, or is another buffer's")

    def _path_of(self, file: PageFile) -> str:
        return os.path.join(self.directory, file.name)

    def _open(self, file: PageFile) -> BinaryIO:
        return open(self._path_of(file), "rb")


class FilePages(ReadOnlyPages):
    """A thread-safe allocator that owns a folder, and writes each page there once it is closed.

    A file stays while its `PageFile` object lives, or while a checkpoint's record lists it.
    """

    def __init__(self, path: str, keep_saves: int | None) -> None:
        super().__init__(path)
        self._folder = Folder(path)
        self.records = self._folder  # A Ray shard's learner keeps its checkpoints' records there.
        self._retention = Retention(self._folder, path, keep_saves)
        self._lock = new_lock()
        # The closed pages that are yet to be sealed, and how far each is filled.
        self._unsealed: MutableMapping[Page, int] = weakref.WeakKeyDictionary()
        # A file leaves this when its last user does, so a change of length calls for a sweep.
        self._in_use: MutableMapping[str, PageFile] = weakref.WeakValueDictionary()
        self._in_use_when_swept = 0
        self._synced: weakref.WeakSet[PageFile] = weakref.WeakSet()
        # The files of each thread's latest snapshot, which stay until its path is known.
        self._unrecorded: MutableMapping[threading.Thread, list] = weakref.WeakKeyDictionary()
        self._abandon = weakref.finalize(self, _abandon, self._folder)

    def close(self, page: Page, filled: int) -> None:
        if filled and page.file is None:
            with self._lock:
                self._unsealed[page] = filled
        if len(self._unsealed) > _MOST_UNSEALED:
            with contextlib.suppress(StorageError):  # The next add will raise it.
                self.flush()

    def flush(self) -> None:
        if len(self._in_use) != self._in_use_when_swept:
            self.sweep()
        if self._unsealed and not self._folder.is_forked:
            with self._lock:
                for page, filled in list(self._unsealed.items()):
                    self._seal(page, filled)
                    self._unsealed.pop(page, None)

    def sweep(self) -> None:
        with self._lock:
            names = list(self._in_use)
            self._in_use_when_swept = len(names)
            self._folder.sweep(names)

    def release(self) -> None:
        self.finish_save()
        self.sweep()
        self._folder.release()

    def abandon(self) -> None:
        self._abandon()

    def can_refer(self) -> bool:
        return not self._folder.is_forked

    def keep(self, pages: Sequence[Page]) -> None:
        self._unrecorded[threading.current_thread()] = [self._sync(page) for page in pages]

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        if (files := self._unrecorded.pop(thread, None)) is not None:
            self._retention.note_save(prefix, [file.name for file in files], thread)
            self.sweep()

    def finish_save(self) -> None:
        if self.can_refer() and self._retention.finish_save():
            self.sweep()

    def reopen(self, file: PageFile, saved_in: str) -> Page:
        with self._lock:
            held = self._in_use.setdefault(file.name, file)
            self._in_use_when_swept = -1  # So the next add sweeps, even if this restore fails.
        if (held.size, held.checksum) != (file.size, file.checksum):
            raise damaged(f"it takes {self._path_of(file)} for another file")
        self._synced.add(held)
        return super().reopen(held, saved_in)

    def restored(self, saved: Manifest) -> None:
        self._unrecorded.pop(threading.current_thread(), None)
        if "pages" in saved and self.can_refer():
            files = (self._in_use.get(name) for name in files_named(saved))
            self._unrecorded[threading.current_thread()] = [file for file in files if file]
        self.sweep()

    def note_restore(self, prefix: str) -> None:
        if (files := self._unrecorded.pop(threading.current_thread(), None)) is not None:
            self._retention.note_restore(prefix, [file.name for file in files])

    def _seal(self, page: Page, filled: int) -> None:
        """Writes a page to a file, and maps that over its memory. It is synced only if saved."""
        content = page.data[: filled + SLACK].data
        file = PageFile(new_page_name(), filled, xxhash.xxh3_128_hexdigest(content))
        self._in_use[file.name] = file
        self._in_use_when_swept += 1
        try:
            self._folder.write(file.name, content)
            with as_storage_error(f"cannot map {self._path_of(file)}"), self._open(file) as opened:
                map_over(page.data, opened.fileno())
        except StorageError:
            del self._in_use[file.name]
            self.sweep()
            raise
        page.file = file

    def _sync(self, page: Page) -> PageFile:
        """Makes sure that a sealed page's file is whole and on the disk, and returns it."""
        file = page.file
        assert file, "only a sealed page is referred to"
        if self._folder.write_if_lost(file.name, page.data[: file.size + SLACK].data):
            self._synced.discard(file)
        with as_storage_error(f"cannot save {self._path_of(file)}"), self._open(file) as opened:
            if os.fstat(opened.fileno()).st_size != file.size + SLACK:
                raise OSError(errno.EIO, "something else has changed its size")
            if file not in self._synced:
                paths.sync_to_disk(opened.fileno())
                self._synced.add(file)
        return file

    def _path_of(self, file: PageFile) -> str:
        return str(self._folder.path_of(file.name))

    def _open(self, file: PageFile) -> BinaryIO:
        return self._folder.open(file.name)


def _abandon(folder: Folder) -> None:
    folder.sweep(in_use=())
    folder.release()


@contextlib.contextmanager
def _as_snapshot_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}") from None
