"""Turns what the formats' libraries raise into errors that say what to do."""

import contextlib
import importlib.metadata
from collections.abc import Iterator

import tensorflow as tf

from replay_tf.core.errors import DatasetError

DAMAGED = "it is damaged"
_DATASETS_EXTRA = (
    "h5py>=3.8",
    "importlib-resources",
    "pyarrow>=14.0.1,<26",
    "tensorflow-datasets>=4.9.10",
    "tensorflow-metadata<1.18",
)


class SpecChanged(Exception):
    """A later episode has proved the reader's spec or total wrong. It is corrected: read again."""


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    """Wrap the import of a format's library in this."""
    try:
        yield
    except Exception as error:  # A version that does not suit the others can raise anything.
        raise ImportError(
            f"This format needs a package that is missing or fails to import ({error}). "
            f"Run\n    {_install_command()}",
            name=getattr(error, "name", None),
        ) from error


def _install_command() -> str:
    """Returns a command that installs the `datasets` extra and keeps the user's TensorFlow.

    It names that TensorFlow, or pip would upgrade protobuf past what it can import.
    """
    names = importlib.metadata.packages_distributions().get("tensorflow", [])
    kept = sorted({f"{name}=={importlib.metadata.version(name)}" for name in names})
    return "pip install " + " ".join(f'"{one}"' for one in (*kept, *_DATASETS_EXTRA))


@contextlib.contextmanager
def blaming(file: object, cause: str) -> Iterator[None]:
    """A damaged file can make a parser raise nearly anything."""
    try:
        yield
    except (DatasetError, SpecChanged, ImportError, MemoryError):
        raise
    except tf.errors.OpError as error:  # Its text may be a whole traceback.
        raise fault(file, f"{cause} ({type(error).__name__})") from error
    except Exception as error:
        raise fault(file, f"{cause} ({type(error).__name__}: {error!s:.300})") from error


def fault(file: object, cause: str) -> DatasetError:
    """On one printable line, whatever names the file holds."""
    line = " ".join(f"{file}: {cause}".splitlines())
    return DatasetError("".join(char if char.isprintable() else "?" for char in line))
