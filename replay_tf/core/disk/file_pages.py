"""Allocators of pages that are, or will be, files."""

import contextlib
import errno
import os
import secrets
import threading
import weakref
from collections.abc import Iterator, Sequence

import xxhash

from replay_tf.core.disk.folder import PAGE_NAME, Folder, reporting
from replay_tf.core.disk.ledger import Save
from replay_tf.core.disk.mapping import ReadAhead, map_over
from replay_tf.core.errors import SnapshotError, StorageError
from replay_tf.core.kernels.vectors import SLACK
from replay_tf.core.store.pages import MOVES_AT_ONCE, Page, PageAllocator, PageFile
from replay_tf.core.store.saved_pages import files_named
from replay_tf.core.support import memory
from replay_tf.core.support.locks import new_lock
from replay_tf.core.support.saving import Manifest, Part, Purpose, damaged

_READ_BYTES = 1 << 20
_MOST_WAITING = MOVES_AT_ONCE + 2  # More than an add closes, unless it has much to tidy.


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
                f"the snapshot needs {path}, which {self._why_gone(file, saved_in)}"
            )
        with _as_snapshot_error(path), open(path, "rb") as opened:
            if (size := os.fstat(opened.fileno()).st_size) != file.size + SLACK:
                raise damaged(f"{path} has {size:,} bytes, and not {file.size + SLACK:,}")
            map_over((page := self.allocate(size)).data, opened.fileno())
        page.file = file
        return page

    def verify(self, file: PageFile) -> None:
        """By plain reads, where a bad sector is an error and not a signal."""
        checksum, path = xxhash.xxh3_128(), self._path_of(file)
        with _as_snapshot_error(path), open(path, "rb") as opened:
            while data := opened.read(_READ_BYTES):
                checksum.update(data)
        if checksum.hexdigest() != file.checksum:
            raise damaged(f"{path} fails its checksum; it has changed, or is another buffer's")

    def _path_of(self, file: PageFile) -> str:
        return os.path.join(self.directory, file.name)

    def _why_gone(self, file: PageFile, saved_in: str) -> str:
        return f"is gone; it was saved with directory={saved_in!r}"


class FilePages(VisitedPages):
    """Owns a folder. A page is filled in memory, and written once it is closed. Thread-safe."""

    def __init__(self, path: str, keep_saves: int | None) -> None:
        super().__init__(path)
        self._folder, self._lock = Folder(path, keep_saves), new_lock()
        self._waiting: weakref.WeakKeyDictionary[Page, int] = weakref.WeakKeyDictionary()
        self._in_use: weakref.WeakValueDictionary[str, PageFile] = weakref.WeakValueDictionary()
        self._in_use_when_swept = 0
        self._synced: weakref.WeakSet[PageFile] = weakref.WeakSet()
        # The saves that have been read to their end, by the thread that did, and their purpose.
        self._handed_over: dict[tuple[threading.Thread, Purpose], str] = {}
        self._abandon = weakref.finalize(self, _abandon, self._folder)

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

    def keep(self, files: Sequence[PageFile], purpose: Purpose) -> tuple[Manifest, Part]:
        alive = threading.enumerate()
        ended = [one for one, its in list(self._handed_over) if its is purpose and one not in alive]
        # The last of those may have ended because its save failed.
        for thread in (*ended[:-1], threading.current_thread()):
            self._confirm(thread, purpose)
        for file in files:
            self._sync(file)
        names, id = [file.name for file in files], secrets.token_hex(8)
        self._folder.record(Save(id, names, is_checkpoint=purpose is Purpose.CHECKPOINT))
        self.sweep()

        def hand_over() -> Iterator[bytes]:
            self._handed_over[threading.current_thread(), purpose] = id
            yield b""

        return {"directory": self.directory, "save": id}, Part(0, hand_over())

    def confirm_save(self) -> None:
        if self._handed_over:
            self._confirm(threading.current_thread(), Purpose.CHECKPOINT)

    def restored(self, saved: Manifest) -> None:
        if "save" in saved:
            self._folder.note_restore(str(saved["save"]), files_named(saved))
        self.sweep()

    def release(self) -> None:
        self.sweep()
        self._folder.release()

    def abandon(self) -> None:
        self._abandon()

    def _confirm(self, thread: threading.Thread, purpose: Purpose) -> None:
        if id := self._handed_over.pop((thread, purpose), None):
            self._folder.confirm(id)
            self.sweep()

    def _seal(self, page: Page, filled: int) -> None:
        content = page.data[: filled + SLACK].data
        file = PageFile(self._folder.new_name(), filled, xxhash.xxh3_128_hexdigest(content))
        self._in_use[file.name] = file
        self._in_use_when_swept += 1
        try:
            self._folder.write(file.name, content)
            with reporting(f"cannot map {self._path_of(file)}"):
                with open(self._path_of(file), "rb") as opened:
                    map_over(page.data, opened.fileno())
        except StorageError:
            del self._in_use[file.name]
            self.sweep()
            raise
        page.file = file

    def _sync(self, file: PageFile) -> None:
        path = self._path_of(file)
        with reporting(f"only save(path) can save this buffer, as it has lost {path}"):
            if os.stat(path).st_size != file.size + SLACK:
                raise OSError(errno.EIO, "something else has changed its size")
            if file not in self._synced:
                with open(path, "rb") as opened:
                    os.fsync(opened.fileno())
                self._synced.add(file)

    def _why_gone(self, file: PageFile, saved_in: str) -> str:
        if file.name.startswith(f"replay_tf-{self._folder.id}-"):
            return "is gone; only the files of the newest keep_saves saves are kept"
        return f"is another buffer's, and not there; it was saved with directory={saved_in!r}"


def _abandon(folder: Folder) -> None:
    folder.sweep(())
    folder.release()


@contextlib.contextmanager
def _as_snapshot_error(path: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise SnapshotError(f"cannot read {path}: {error.strerror}") from None
