"""Paths with a scheme, such as gs:// and ram://, through `tf.io.gfile`."""

import contextlib
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.paths import Location

_COPY_BYTES = 1 << 20
_OS_ERRORS = {
    tf.errors.NotFoundError: FileNotFoundError,
    tf.errors.PermissionDeniedError: PermissionError,
}


def located(url: str) -> Location:
    scheme, _, rest = url.partition("://")
    known = sorted(name for name in tf.io.gfile.get_registered_schemes() if name)
    if scheme not in known:
        raise InvalidArgumentError(
            f"TensorFlow has no file system for {scheme}://, only for {', '.join(known)}; "
            f"import the package that adds it before you use {url}"
        )
    return GfileLocation(f"{scheme}://{rest.rstrip('/')}")


class GfileLocation(Location):
    @property
    def parent(self) -> Location:
        scheme, _, rest = self.path.partition("://")
        return GfileLocation(f"{scheme}://{posixpath.dirname(rest)}")

    def exists(self) -> bool:
        return self.is_file() or self.is_folder()

    def is_file(self) -> bool:
        with os_errors(self):
            return tf.io.gfile.exists(self.path) and not tf.io.gfile.isdir(self.path)

    def is_folder(self) -> bool:
        """Only one that holds something: ram:// calls the start of any file's name a folder."""
        with os_errors(self):
            return tf.io.gfile.isdir(self.path) and any(
                child.name and tf.io.gfile.exists(child.path) for child in self.children()
            )

    def children(self) -> list[Location]:
        with os_errors(self):
            return [self / name.rstrip("/") for name in tf.io.gfile.listdir(self.path)]

    def modified(self) -> float:
        with os_errors(self):
            return tf.io.gfile.stat(self.path).mtime_nsec / 1e9

    @contextlib.contextmanager
    def opened(self) -> Iterator[tuple[Any, int]]:
        with os_errors(self), tf.io.gfile.GFile(self.path, "rb") as file:
            yield file, file.size()

    def make_folder(self) -> None:
        with os_errors(self):
            tf.io.gfile.makedirs(self.path)

    def remove(self) -> None:
        with os_errors(self):
            tf.io.gfile.remove(self.path)

    def _rename(self, new: Location) -> None:
        with os_errors(new):
            tf.io.gfile.rename(self.path, new.path, overwrite=True)

    def _remove_folder(self) -> None:
        with os_errors(self):
            tf.io.gfile.rmtree(self.path)

    def _join(self, name: str) -> str:
        return posixpath.join(self.path, name)

    def _write_through(self, unfinished: Location, chunks: Iterable[Any]) -> None:
        with os_errors(self):
            with tf.io.gfile.GFile(unfinished.path, "wb") as file:
                for chunk in chunks:
                    for start in range(0, len(chunk), _COPY_BYTES):
                        file.write(bytes(chunk[start : start + _COPY_BYTES]))
        unfinished._rename(self)


@contextlib.contextmanager
def os_errors(location: Location) -> Iterator[None]:
    """For TensorFlow's own file operations."""
    try:
        yield
    except tf.errors.OpError as error:
        kind = _OS_ERRORS.get(type(error), OSError)
        raise kind(f"{location}: {error.message or type(error).__name__}") from None
