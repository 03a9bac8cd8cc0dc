"""Turns missing files, damaged files and missing libraries into errors that say what to do."""

import contextlib
import importlib.metadata
import json
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from replay_tf.core.errors import DatasetError
from replay_tf.core.paths import is_file, read_bytes

DAMAGED = "it is damaged"
_DATASETS_EXTRA = (
    "av>=15",
    "h5py>=3.8",
    "importlib-resources",
    "pyarrow>=15,<26",
    "tensorflow-datasets>=4.9.10",
    "tensorflow-metadata<1.18",
)


class SpecChanged(Exception):
    """Asks the loader to start again, since a later episode has changed the spec or the total."""


def dataset_error(file: str, cause: str, episode: int | str | None = None) -> DatasetError:
    """Returns an error whose message is one printable line, whatever names the file holds."""
    line = " ".join(f"{file}: {_in_episode(cause, episode)}".splitlines())
    return DatasetError("".join(char if char.isprintable() else "?" for char in line))


@contextlib.contextmanager
def parsing(file: str, cause: str = DAMAGED, episode: int | str | None = None) -> Iterator[None]:
    """Reports an error in the block as a `DatasetError` with this file, cause and episode.

    It catches so widely because a damaged file can make a parser raise nearly anything.
    """
    cause = _in_episode(cause, episode)
    try:
        yield
    except (DatasetError, SpecChanged, ImportError, MemoryError):
        raise
    except tf.errors.OpError as error:  # Its text may be a whole traceback.
        raise dataset_error(file, f"{cause} ({type(error).__name__})") from error
    except Exception as error:
        raise dataset_error(file, f"{cause} ({type(error).__name__}: {error!s:.300})") from error


def _in_episode(cause: str, episode: int | str | None) -> str:
    return cause if episode is None else f"{cause}, in episode {episode}"


def require_file(file: str, episode: int | None = None) -> str:
    """Returns the path that it was given, or raises `DatasetError` if no such file exists."""
    if not is_file(file):
        raise dataset_error(file, "the file is missing", episode)
    return file


def read_json(file: str) -> Any:
    with parsing(file, "it is not valid JSON"):
        return json.loads(read_bytes(require_file(file)))


@contextlib.contextmanager
def needing_extra() -> Iterator[None]:
    """Says how to install the `datasets` extra if an import in the block fails."""
    try:
        yield
    except Exception as error:  # A version that does not suit the others can raise anything.
        # Unless the command pins the user's TensorFlow, pip upgrades protobuf past what it can use.
        names = importlib.metadata.packages_distributions().get("tensorflow", [])
        pins = sorted({f"{name}=={importlib.metadata.version(name)}" for name in names})
        requirements = " ".join(f'"{requirement}"' for requirement in (*pins, *_DATASETS_EXTRA))
        raise ImportError(
            f"This format needs a package that is missing or fails to import ({error}). "
            f"Run\n    pip install {requirements}",
            name=getattr(error, "name", None),
        ) from error
