"""The types with which each part of a buffer saves its state, and reads it back.

To save, `get_state` returns a manifest, which becomes JSON, and `Part`s, whose bytes follow it as
the body. It takes only references under the buffer's lock, and the bytes are read later.

To restore, `read_state` is a generator that gets the manifest, and yields an empty array for each
stretch of the body in turn. The loader fills each before it resumes the generator. So a snapshot is
read straight into place, whether it comes from a file or is pushed by TensorFlow:

    def read_state(self, manifest, body):
        weights = body.array((count_in(manifest, "count"),), np.float64, "weights")
        yield weights
        yield from body.verify_checksum()
        return functools.partial(self._replace, weights)

`stream.py` turns a saved state into bytes, and has the loader.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from replay_tf.core import memory
from replay_tf.core.errors import SnapshotError

Result = TypeVar("Result")
Manifest = dict[str, Any]  # It holds only what JSON can.
BytesLike = bytes | bytearray | memoryview | np.ndarray
# `Reading[T]` is a generator that yields arrays to be filled, and then returns a T.
Reading = Generator[np.ndarray, None, Result]
# `Reader[T]` starts one. Every buffer's `read_state` is a `Reader[Restore]`.
Reader = Callable[[Manifest, "Body"], Reading[Result]]
# It puts a state that has been read and verified in the place of the present one.
Restore = Callable[[], None]
SavedState = tuple[Manifest, list["Part"]]

CHECKSUM_BYTES = 16
# Reading code raises one of these when a manifest is not as it expects.
MALFORMED = ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError


class Purpose(enum.Enum):
    """What a snapshot is for. A checkpoint may refer to page files, which a copy never does."""

    COPY = enum.auto()
    CHECKPOINT = enum.auto()


@dataclasses.dataclass
class Part:
    """`size` bytes of a body. Its `chunks` may be lazy, if they read only what cannot change."""

    size: int
    chunks: Iterable[Any]  # Each is an array, or anything else that has a buffer.

    @classmethod
    def of(cls, array: np.ndarray) -> "Part":
        return cls(array.nbytes, [array])


CHECKSUM_SO_FAR = Part(CHECKSUM_BYTES, ())  # It stands for the checksum of all the bytes before it.


class Body:
    """The bytes of a body that are yet to be read.

    A reader claims bytes before it makes room for them, so a damaged manifest cannot make it take
    more memory than the snapshot's size. Each `what` names the bytes in an error.
    """

    def __init__(self, size: int, digest: Callable[[], bytes] = bytes) -> None:
        self.left = size
        # It returns the checksum of all that has been read so far. An actor's frames have none.
        self._digest = digest
        self.is_verified = False

    def claim(self, size: int, what: str) -> None:
        if not 0 <= size <= self.left:
            raise damaged(f"it claims {size:,} bytes of {what}, but only {self.left:,} are left")
        self.left -= size

    def array(self, shape: tuple[int, ...], dtype: DTypeLike, what: str) -> np.ndarray:
        """Claims the bytes of an array, and returns an empty one for the reader to yield."""
        self.claim(math.prod(shape) * np.dtype(dtype).itemsize, what)
        return memory.lazy_zeros(shape, dtype)

    def portions(self, size: int, most: int, what: str) -> Iterator[np.ndarray]:
        """Claims `size` bytes, and returns empty arrays for them, of up to `most` bytes each."""
        self.claim(size, what)
        return (np.empty(min(most, size - start), np.uint8) for start in range(0, size, most))

    def check_finished(self) -> None:
        if self.left:
            raise damaged(f"{self.left:,} of its bytes are unaccounted for")

    def verify_checksum(self) -> Reading[None]:
        """Reads the checksum that follows the body. Every reader ends its reading with this.

        Until it has passed, a reader must trust nothing that it has read. A mapped file's reader
        claims the payloads unread, and calls this early, for the checksum that comes before them.
        So nothing may follow a frame store's payloads in a body, and a later call does nothing.
        """
        if self.is_verified:
            return
        self.check_finished()
        expected = self._digest()
        found = np.empty(CHECKSUM_BYTES, np.uint8)
        yield found
        if found.tobytes() != expected:
            raise damaged("it fails its checksum")
        self.is_verified = True


def damaged(detail: str) -> SnapshotError:
    return SnapshotError(f"the snapshot is damaged: {detail}")


def misfit(detail: str) -> SnapshotError:
    return SnapshotError(f"the snapshot does not fit the buffer: {detail}")


def count_in(manifest: Manifest, field: str, most: int = 1 << 62) -> int:
    """Returns a field of a manifest, after checking that it is an int from 0 to `most`."""
    value = manifest[field]
    if type(value) is not int or not 0 <= value <= most:
        raise damaged(f"its {field} is {value!r:.40}")
    return value


def require_kind(manifest: Manifest, kind: str) -> None:
    if manifest["kind"] != kind:
        raise SnapshotError(f"the snapshot is of a {manifest['kind']!s:.40}, not of a {kind}")


def as_bytes(data: BytesLike) -> memoryview:
    if isinstance(data, np.ndarray):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
    return memoryview(data)
