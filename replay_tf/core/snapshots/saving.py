"""How a part of a buffer captures its own state, and reads it back."""

import dataclasses
import enum
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from replay_tf.core import memory
from replay_tf.core.errors import SnapshotError

Manifest = dict[str, Any]  # As JSON can hold it.
_Result = TypeVar("_Result")
# What `read_state` returns: a generator that yields empty arrays, in the order of the body. The
# loader fills each before it resumes the generator. So a snapshot is read straight into place.
Reading = Generator[np.ndarray, None, _Result]
# Puts a state that has been read and verified in the place of the present one.
Restore = Callable[[], None]
CHECKSUM_BYTES = 16
# What reading code raises on a manifest that is not as it expects.
MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError


class Purpose(enum.Enum):
    """What a snapshot is for. A checkpoint may refer to page files, which a copy never does."""

    COPY = enum.auto()
    CHECKPOINT = enum.auto()


@dataclasses.dataclass
class Part:
    """Some of a body. `chunks` is lazy, and reads only what can no longer change."""

    size: int
    chunks: Iterable[Any]

    @classmethod
    def of(cls, array: np.ndarray) -> "Part":
        return cls(array.nbytes, [array])


class Body:
    """Hands out room for the body's arrays, but never more than the snapshot holds."""

    def __init__(self, size: int, digest: Callable[[], bytes] = bytes) -> None:
        self.left = size
        self._digest = digest  # Returns the checksum of all that has been read so far.

    def claim(self, size: int, what: str) -> None:
        if not 0 <= size <= self.left:
            raise damaged(f"it claims {size:,} bytes of {what}, but only {self.left:,} are left")
        self.left -= size

    def array(self, shape: tuple[int, ...], dtype: Any, what: str) -> np.ndarray:
        self.claim(math.prod(shape) * np.dtype(dtype).itemsize, what)
        return memory.lazy_zeros(shape, dtype)

    def portions(self, size: int, most: int, what: str) -> Iterator[np.ndarray]:
        self.claim(size, what)
        return (np.empty(min(most, size - start), np.uint8) for start in range(0, size, most))

    def check_finished(self) -> None:
        if self.left:
            raise damaged(f"{self.left:,} of its bytes are unaccounted for")

    def verify_checksum(self) -> Reading[None]:
        """Reads the checksum that follows the body. Every reader ends its reading with this.

        Until it has passed, a reader must trust nothing that it has read.
        """
        self.check_finished()
        expected = self._digest()
        found = np.empty(CHECKSUM_BYTES, np.uint8)
        yield found
        if found.tobytes() != expected:
            raise damaged("it fails its checksum")


SavedState = tuple[Manifest, list[Part]]
Reader = Callable[[Manifest, Body], Reading[_Result]]


def damaged(detail: str) -> SnapshotError:
    return SnapshotError(f"the snapshot is damaged: {detail}")


def misfit(detail: str) -> SnapshotError:
    return SnapshotError(f"the snapshot does not fit the buffer: {detail}")


def count_in(manifest: Any, field: str, most: int = 1 << 62) -> int:
    value = manifest[field]
    if type(value) is not int or not 0 <= value <= most:
        raise damaged(f"its {field} is {value!r:.40}")
    return value


def require_kind(manifest: Manifest, kind: str) -> None:
    if manifest["kind"] != kind:
        raise SnapshotError(f"the snapshot is of a {manifest['kind']!s:.40}, not of a {kind}")


def as_bytes(data: Any) -> memoryview:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    return memoryview(data)
