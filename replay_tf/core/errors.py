"""The errors that replay_tf raises, and where its warnings go."""

import difflib
import logging
from collections.abc import Iterable

logger = logging.getLogger("replay_tf")


class ReplayError(Exception):
    """The base of all of replay_tf's own errors.

    Out of a dataset or a `tf.function`, these errors arrive as a `tf.errors.OpError` with the same
    message. What a function of yours raises, such as a schedule for beta, comes out of an eager
    iterator as itself. After `prefetch`, `map` or `num_parallel_calls`, or in a `tf.function`, it
    too arrives as an `OpError`.
    """


class InvalidArgumentError(ReplayError, ValueError):
    """An argument is out of range, or does not suit the buffer."""


class InvalidStepError(ReplayError, ValueError):
    """A step does not match the data spec. Nothing was stored."""


class SnapshotError(ReplayError, ValueError):
    """A checkpoint or saved file is damaged, or does not suit the buffer, which stays as it was."""


class DatasetError(ReplayError, ValueError):
    """A dataset is damaged, ambiguous or of no known format.

    JPEGs are stored as they come, so a damaged one may raise this only when it is sampled.
    """


class NotEnoughDataError(ReplayError):
    """The buffer holds nothing that the view could be built from."""


class ReplayTimeoutError(ReplayError, TimeoutError):
    """A wait ran out of time."""


class ClosedError(ReplayError):
    """The buffer, or the other end of a connection to it, has been closed."""


class StorageError(ReplayError, OSError):
    """A buffer's directory is full, read-only or in use. Nothing that was stored is lost."""


def collection_failure(cause: BaseException) -> ReplayError:
    """Returns the error that a buffer raises once its `Collector` has failed."""
    return ReplayError(f"collection failed: {type(cause).__name__}: {cause}")


def warn_if_left_out(source: str, held: int, kept: int) -> None:
    """Warns if a buffer has kept only some of the steps that a snapshot or a dataset holds."""
    if kept < held:
        message = "The %s holds %d steps, more than the buffer has room for; kept the newest %d."
        logger.warning(message, source, held, kept)


def nearest(word: object, choices: Iterable[str]) -> str:
    """Returns the choice that a misspelt word most likely meant, for an error to suggest."""
    return difflib.get_close_matches(str(word), list(choices), n=1, cutoff=0)[0]
