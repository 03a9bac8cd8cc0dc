"""Reads and writes a user's files: on the local disk, or through `tf.io.gfile` for a URL.

A URL is a path with a scheme, such as gs:// or ram://. Paths are strings here, since `pathlib`
drops one of a URL's slashes. `locate` checks and normalizes what a user gave, and the other
functions take its result. They raise `OSError`s on any file system, and only a URL loads
TensorFlow.
"""

import contextlib
import errno
import io
import os
import posixpath
import re
import secrets
import shutil
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from types import ModuleType, SimpleNamespace
from typing import IO, Any

from replay_tf.core.errors import InvalidArgumentError

BinaryFile = IO[bytes] | io.IOBase
PathLike = str | bytes | os.PathLike

_SCHEME = r"[A-Za-z][A-Za-z0-9+.-]+:"  # One letter would be a Windows drive.
_MAX_STEM_BYTES = 255 - len("..01234567.tmp")
_ABANDONED_SECONDS = 3600
_COPY_BYTES = 1 << 20
_UNSUPPORTED = (errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)
# The local disk, under the names that `tf.io.gfile` has for what the two do alike.
_LOCAL_DISK = SimpleNamespace(
    GFile=open,
    listdir=os.listdir,
    makedirs=lambda path: os.makedirs(path, exist_ok=True),
    remove=os.unlink,
    rmtree=lambda path: shutil.rmtree(path, ignore_errors=True),
)


def locate(path: PathLike, folder: str = "") -> str:
    """Checks and normalizes a path that a user gave. A relative one starts from `folder`."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"expected one path; got {path!r:.200}")
    text = os.fsdecode(path)
    if text.startswith("file:///"):  # tf.io.gfile could neither sync it nor keep its mode.
        text = text.removeprefix("file://")
    elif is_url(text):
        return _checked_url(text)
    elif isinstance(path, PurePath) and re.match(f"{_SCHEME}/", text):
        raise InvalidArgumentError(
            f"{text} looks like a URL from which pathlib took a slash; pass it as a string"
        )
    local = local_path(text)
    return str(local) if local.is_absolute() else join(folder, str(local))


def local_path(text: str) -> Path:
    """Expands `~` in the path of something that only the local disk can hold."""
    if is_url(text):
        raise InvalidArgumentError(f"{text} has a scheme, but must be a path on the local disk")
    try:
        return Path(text).expanduser()
    except RuntimeError:
        raise InvalidArgumentError(
            f"{text} starts in a home folder that does not exist; "
            "if the ~ is part of a name, give the full path"
        ) from None


def is_url(path: str) -> bool:
    return re.match(f"{_SCHEME}//", path) is not None


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names) if is_url(folder) else str(Path(folder, *names))


def parent(path: str) -> str:
    if not is_url(path):
        return str(Path(path).parent)
    scheme, _, rest = path.partition("://")
    return f"{scheme}://{posixpath.dirname(rest)}"


def resolved(path: str) -> str:
    """Returns a local path as an absolute one without links, and a URL as it is."""
    return path if is_url(path) else os.path.realpath(path)


def exists(path: str) -> bool:
    return (is_file(path) or is_folder(path)) if is_url(path) else Path(path).exists()


def is_file(path: str) -> bool:
    if not is_url(path):
        return Path(path).is_file()
    with using_gfile(path) as gfile:
        return gfile.exists(path) and not gfile.isdir(path)


def is_folder(path: str) -> bool:
    if not is_url(path):
        return Path(path).is_dir()
    with using_gfile(path) as gfile:
        # It must hold something, since ram:// calls the start of any file's name a folder.
        return gfile.isdir(path) and any(
            name and gfile.exists(join(path, name)) for name in names_in(path)
        )


def names_in(folder: str) -> list[str]:
    with _file_system(folder) as files:
        return [name.rstrip("/") for name in files.listdir(folder)]


def modified_time(path: str) -> float:
    """Returns seconds since the epoch, or 0 if the file system keeps no times."""
    if not is_url(path):
        return os.path.getmtime(path)
    with using_gfile(path) as gfile:
        return gfile.stat(path).mtime_nsec / 1e9


@contextlib.contextmanager
def open_to_read(path: str) -> Iterator[Any]:
    """Opens a file in binary mode. For a URL it is a `tf.io.gfile.GFile`."""
    with _file_system(path) as files, files.GFile(path, "rb") as file:
        yield file


def read_bytes(path: str, limit: int = -1) -> bytes:
    with open_to_read(path) as file:
        return file.read(limit)


def make_folder(path: str) -> None:
    """Makes a folder and those above it, unless they exist."""
    with _file_system(path) as files:
        files.makedirs(path)


def write(path: str, chunks: Iterable[bytes | memoryview]) -> None:
    """Replaces a file all at once, or not at all. Its folder is made if need be."""
    target = resolved(path)
    if is_folder(target):
        raise IsADirectoryError(f"cannot save to {target}: it is a folder; name a file in it")
    make_folder(parent(target))
    _remove_abandoned(target)
    temporary = join(parent(target), _temporary_name(target))
    try:
        if is_url(target):
            with using_gfile(target) as gfile, gfile.GFile(temporary, "wb") as file:
                write_to_open_file(file, chunks)
        else:
            _write_local(temporary, chunks, target)
        _rename(temporary, target)
    finally:
        _discard(temporary)


def write_to_open_file(file: BinaryFile, chunks: Iterable[bytes | memoryview]) -> None:
    """Writes to any binary file, even one that takes only `bytes`, or only some at each call."""
    for rest in map(memoryview, chunks):
        while rest:
            data = bytes(rest[:_COPY_BYTES])
            taken = file.write(data)
            if not taken and isinstance(file, io.RawIOBase):
                raise BlockingIOError(
                    errno.EAGAIN, "the file takes no more now; pass one that blocks"
                )
            rest = rest[taken or len(data) :]  # A GFile takes all, and returns nothing.


@contextlib.contextmanager
def new_folder(path: str, last: str) -> Iterator[str]:
    """Yields a temporary folder, whose files appear at `path` if the block raises nothing.

    Where they cannot appear all at once, the one named `last` comes after all the others.
    """
    target = resolved(path)
    _check_vacant(target)
    # An empty folder is kept: it may be private, a mount point, or the working folder.
    temporary = join(target if is_folder(target) else parent(target), _temporary_name(target))
    make_folder(temporary)
    try:
        yield temporary
        _check_vacant(target)
        if not is_url(target):
            for child in Path(temporary).iterdir():
                with open(child, "r+b") as file:
                    sync_to_disk(file.fileno())
        if is_url(target) or exists(target):
            _move_files(temporary, target, last)
        else:
            _rename(temporary, target)
    finally:
        with contextlib.suppress(OSError), _file_system(temporary) as files:
            files.rmtree(temporary)


@contextlib.contextmanager
def using_gfile(path: str) -> Iterator[ModuleType]:
    """Yields `tf.io.gfile`, and turns TensorFlow's errors into `OSError`s that name the path."""
    import tensorflow as tf

    try:
        yield tf.io.gfile
    except tf.errors.OpError as error:
        kinds = {
            tf.errors.NotFoundError: FileNotFoundError,
            tf.errors.PermissionDeniedError: PermissionError,
        }
        kind = kinds.get(type(error), OSError)
        raise kind(f"{path}: {error.message or type(error).__name__}") from None


def sync_to_disk(descriptor: int) -> None:
    """Returns once what was written to an open file or folder would survive a power cut.

    On macOS `fsync` leaves the data in the drive's cache, and `F_FULLFSYNC` empties that too.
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


def sync_folder(folder: str | Path) -> None:
    """Makes the names in a local folder survive a power cut."""
    with contextlib.suppress(OSError):  # Windows cannot.
        handle = os.open(folder, os.O_RDONLY)
        try:
            sync_to_disk(handle)
        finally:
            os.close(handle)


def _file_system(path: str) -> contextlib.AbstractContextManager:
    return using_gfile(path) if is_url(path) else contextlib.nullcontext(_LOCAL_DISK)


def _checked_url(url: str) -> str:
    scheme, _, rest = url.partition("://")
    with using_gfile(url) as gfile:
        known = sorted(name for name in gfile.get_registered_schemes() if name)
    if scheme not in known:
        raise InvalidArgumentError(
            f"TensorFlow has no file system for {scheme}://, only for {', '.join(known)}; "
            f"import the package that adds it before you use {url}"
        )
    return f"{scheme}://{rest.rstrip('/')}"


def _write_local(temporary: str, chunks: Iterable[bytes | memoryview], target: str) -> None:
    """Writes and syncs a file, which gets the owner and mode of `target` if that exists."""
    old = os.stat(target) if exists(target) else None
    if old and not stat.S_ISREG(old.st_mode):
        raise OSError(f"cannot save to {target}: it is not a regular file")
    # It is private until it has the old file's owner and mode: an open file outlives a chmod.
    mode = 0o600 if old else 0o666
    with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
        if old:
            _copy_access(old, temporary)
        file.writelines(chunks)
        file.flush()
        sync_to_disk(file.fileno())


def _copy_access(old: os.stat_result, new: str) -> None:
    """Copies the owner and mode, as far as the user's rights and the file system allow."""
    if hasattr(os, "chown"):
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(new, owner, group)
    with contextlib.suppress(OSError):
        os.chmod(new, stat.S_IMODE(old.st_mode))


def _rename(old: str, new: str) -> None:
    if is_url(new):
        with using_gfile(new) as gfile:
            gfile.rename(old, new, overwrite=True)
    else:
        os.replace(old, new)
        sync_folder(parent(new))


def _discard(file: str) -> None:
    """Removes a file, if it is there and can be removed."""
    with contextlib.suppress(OSError), _file_system(file) as files:
        files.remove(file)


def _move_files(source: str, target: str, last: str) -> None:
    """Moves a folder's files one at a time. If one fails, those already moved are removed."""
    make_folder(target)
    with contextlib.ExitStack() as undoing:
        for name in sorted(names_in(source), key=lambda name: name == last):
            _rename(join(source, name), join(target, name))
            undoing.callback(_discard, join(target, name))
        undoing.pop_all()


def _check_vacant(folder: str) -> None:
    names = names_in(folder) if is_folder(folder) else []
    if is_file(folder) or not all(_is_temporary_name(name, folder) for name in names):
        raise FileExistsError(f"cannot write to {folder}: it exists; name a new folder")


def _remove_abandoned(target: str) -> None:
    """Removes what killed saves left behind. A save in progress keeps its file fresh."""
    folder = parent(target)
    with contextlib.suppress(OSError):
        for name in names_in(folder):
            if _is_temporary_name(name, target):
                if 0 < modified_time(join(folder, name)) < time.time() - _ABANDONED_SECONDS:
                    _discard(join(folder, name))


def _temporary_name(target: str) -> str:
    return f".{_stem(target)}.{secrets.token_hex(4)}.tmp"


def _is_temporary_name(name: str, target: str) -> bool:
    return re.fullmatch(rf"\.{re.escape(_stem(target))}\.[0-9a-f]{{8}}\.tmp", name) is not None


def _stem(target: str) -> str:
    """Returns as much of the target's name as fits in the name of its temporary file."""
    return os.fsencode(os.path.basename(target))[:_MAX_STEM_BYTES].decode(errors="ignore")
