"""The one way to a user's files: the local disk, or `tf.io.gfile` for a path with a scheme."""

import abc
import contextlib
import dataclasses
import errno
import os
import pathlib
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

from replay_tf.core import providers
from replay_tf.core.errors import InvalidArgumentError

PathLike = str | bytes | os.PathLike

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:(/+)")  # One letter would be a Windows drive.
_MAX_STEM_BYTES = 255 - len("..01234567.tmp")
_ABANDONED_SECONDS = 3600
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)


@dataclasses.dataclass(frozen=True)
class Location(abc.ABC):
    """A file or a folder, which need not exist. What goes wrong with it is an `OSError`."""

    path: str

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        return self.path

    def __truediv__(self, name: str) -> "Location":
        return type(self)(self._join(name))

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    def with_ending(self, ending: str) -> "Location":
        return type(self)(self.path + ending)

    def read_bytes(self, most: int) -> bytes:
        with self.opened() as (file, _):
            return file.read(most)

    def write(self, chunks: Iterable[Any]) -> None:
        """Replaces the file all at once, or not at all. Its folder is made if need be."""
        target = self.resolved()
        if target.is_folder():
            raise IsADirectoryError(f"cannot save to {target}: it is a folder; name a file in it")
        target.parent.make_folder()
        _remove_abandoned(target)
        unfinished = target.parent / target._hidden_name()
        try:
            target._write_through(unfinished, chunks)
        finally:
            with contextlib.suppress(OSError):
                unfinished.remove()

    @contextlib.contextmanager
    def new_folder(self, last: str) -> Iterator["Location"]:
        """A hidden folder to fill with files, which this one gets if the block ends well.

        Where they cannot arrive all at once, none arrives after the one named `last`.
        """
        target = self.resolved()
        target._check_vacant()
        # An empty folder is kept: it may be private, a mount point, or the working folder.
        unfinished = (target if target.is_folder() else target.parent) / target._hidden_name()
        unfinished.make_folder()
        try:
            yield unfinished
            target._check_vacant()
            target._take_folder(unfinished, last)
        finally:
            with contextlib.suppress(OSError):
                unfinished._remove_folder()

    def resolved(self) -> "Location":
        """Absolute, and without links."""
        return self

    @property
    @abc.abstractmethod
    def parent(self) -> "Location": ...

    @abc.abstractmethod
    def exists(self) -> bool: ...

    @abc.abstractmethod
    def is_file(self) -> bool: ...

    @abc.abstractmethod
    def is_folder(self) -> bool: ...

    @abc.abstractmethod
    def children(self) -> list["Location"]: ...

    @abc.abstractmethod
    def modified(self) -> float:
        """In seconds since the epoch, or 0 if the file system keeps no times."""

    @abc.abstractmethod
    def opened(self) -> contextlib.AbstractContextManager[tuple[Any, int]]:
        """The file, for reading bytes, and its size."""

    @abc.abstractmethod
    def make_folder(self) -> None: ...

    @abc.abstractmethod
    def remove(self) -> None: ...

    @property
    def _stem(self) -> str:
        return os.fsencode(self.name)[:_MAX_STEM_BYTES].decode(errors="ignore")

    def _hidden_name(self) -> str:
        return f".{self._stem}.{secrets.token_hex(4)}.tmp"

    def _is_hidden_name(self, name: str) -> bool:
        return bool(re.fullmatch(rf"\.{re.escape(self._stem)}\.[0-9a-f]{{8}}\.tmp", name))

    def _check_vacant(self) -> None:
        children = self.children() if self.is_folder() else []
        if self.is_file() or not all(self._is_hidden_name(child.name) for child in children):
            raise FileExistsError(f"cannot write to {self}: it exists; name a new folder")

    def _take_folder(self, unfinished: "Location", last: str) -> None:
        """File by file, and back out if one fails."""
        self.make_folder()
        with contextlib.ExitStack() as undoing:
            for file in sorted(unfinished.children(), key=lambda file: file.name == last):
                file._rename(self / file.name)
                undoing.callback((self / file.name).remove)
            undoing.pop_all()

    @abc.abstractmethod
    def _rename(self, new: "Location") -> None: ...

    @abc.abstractmethod
    def _remove_folder(self) -> None: ...

    @abc.abstractmethod
    def _join(self, name: str) -> str: ...

    @abc.abstractmethod
    def _write_through(self, unfinished: "Location", chunks: Iterable[Any]) -> None:
        """Writes a new file beside this one, and renames it to this one."""


class LocalLocation(Location):
    def resolved(self) -> Location:
        return LocalLocation(os.path.realpath(self))

    @property
    def parent(self) -> Location:
        return LocalLocation(str(pathlib.Path(self).parent))

    def exists(self) -> bool:
        return pathlib.Path(self).exists()

    def is_file(self) -> bool:
        return pathlib.Path(self).is_file()

    def is_folder(self) -> bool:
        return pathlib.Path(self).is_dir()

    def children(self) -> list[Location]:
        return [self / name for name in os.listdir(self)]

    def modified(self) -> float:
        return os.stat(self).st_mtime

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Any, int]]:
        with open(self, "rb") as file:
            yield file, os.fstat(file.fileno()).st_size

    def make_folder(self) -> None:
        os.makedirs(self, exist_ok=True)

    def remove(self) -> None:
        os.unlink(self)

    def _take_folder(self, unfinished: Location, last: str) -> None:
        for child in unfinished.children():
            with open(child, "r+b") as file:
                sync_to_disk(file.fileno())
        if self.exists():
            super()._take_folder(unfinished, last)
        else:
            unfinished._rename(self)

    def _rename(self, new: Location) -> None:
        os.replace(self, new)
        sync_folder(new.parent)

    def _remove_folder(self) -> None:
        shutil.rmtree(self)

    def _join(self, name: str) -> str:
        return str(pathlib.Path(self, name))

    def _write_through(self, unfinished: Location, chunks: Iterable[Any]) -> None:
        old = os.stat(self) if self.exists() else None
        if old and not stat.S_ISREG(old.st_mode):
            raise OSError(f"cannot save to {self}: it is not a regular file")
        # Private until it has the old file's owner and mode: an open file outlives a chmod.
        mode = 0o600 if old else 0o666
        with open(unfinished, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            if old:
                _copy_access(old, unfinished)
            file.writelines(chunks)
            file.flush()
            sync_to_disk(file.fileno())
        unfinished._rename(self)


def locate(path: PathLike, folder: Location | None = None) -> Location:
    """Where a path that a user gave leads. A relative one starts from `folder`, if there is one."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"expected one path; got {path!r:.200}")
    text = os.fsdecode(path)
    if text.startswith("file:///"):  # tf.io.gfile could neither sync it nor keep its mode.
        text = text.removeprefix("file://")
    elif scheme := _SCHEME.match(text):
        if scheme[1] != "/":
            return providers.load("urls").located(text)
        if isinstance(path, pathlib.PurePath):
            raise InvalidArgumentError(
                f"{text} looks like a URL from which pathlib took a slash; pass it as a string"
            )
    local = local_path(text)
    return folder / str(local) if folder and not local.is_absolute() else LocalLocation(str(local))


def local_path(text: str) -> pathlib.Path:
    """With `~` expanded, for what only the local disk can hold."""
    if (scheme := _SCHEME.match(text)) and scheme[1] != "/":
        raise InvalidArgumentError(f"{text} has a scheme, but must be a path on the local disk")
    try:
        return pathlib.Path(text).expanduser()
    except RuntimeError:
        raise InvalidArgumentError(
            f"{text} starts in a home folder that does not exist; "
            "if the ~ is part of a name, give the full path"
        ) from None


def sync_to_disk(descriptor: int) -> None:
    """Returns once what was written to an open file or folder would survive a power cut.

    On macOS `fsync` leaves the data in the drive's cache, and `F_FULLFSYNC` empties that too.

    Args:
        descriptor: the file descriptor.

    Raises:
        OSError: if the data could not be written.
    """
    if sys.platform == "darwin":
        import fcntl

        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:  # A network share, say, has only `fsync`.
                raise
    os.fsync(descriptor)


def sync_folder(folder: Location) -> None:
    """Makes the names in a local folder survive a power cut."""
    with contextlib.suppress(OSError):  # Windows cannot.
        handle = os.open(folder, os.O_RDONLY)
        try:
            sync_to_disk(handle)
        finally:
            os.close(handle)


def _copy_access(old: os.stat_result, new: Location) -> None:
    """As far as the user's rights and the file system allow."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    with contextlib.suppress(OSError):
        os.chmod(new, stat.S_IMODE(old.st_mode))


def _remove_abandoned(target: Location) -> None:
    """Removes what killed saves left behind. A save in progress keeps its file fresh."""
    with contextlib.suppress(OSError):
        for other in target.parent.children():
            if target._is_hidden_name(other.name):
                if 0 < other.modified() < time.time() - _ABANDONED_SECONDS:
                    other.remove()
