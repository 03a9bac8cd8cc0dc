"""What the reader of each format gives."""

import abc
import json
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.paths import is_file, read_bytes
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.errors import blaming, fault

PIECE_BYTES = 8 << 20
_STRING_BYTES = 16 << 10  # A guess on the safe side: it may be an encoded image.

Leaves = dict[str, np.ndarray]  # By path, each [time, ...].


class Piece(NamedTuple):
    """One or more consecutive steps."""

    leaves: Leaves
    continues: bool  # Otherwise no episode runs on into it from its stream's last piece.
    stream: int = 0

    @property
    def steps(self) -> int:
        return len(self.leaves["step_type"])

    def part(self, start: int, stop: int, continues: bool) -> "Piece":
        leaves = {path: array[start:stop] for path, array in self.leaves.items()}
        return Piece(leaves, continues, self.stream)


class Reader(abc.ABC):
    spec: Any  # In place of a leaf that a buffer cannot hold, it has the reason as a string.
    skipped: Mapping[str, str] = {}  # The reasons for those that have no place in it.
    num_streams = 1  # How many environments were recorded side by side.
    steps: int | None = None  # If they need no counting.
    frames: Mapping[str, Any] = {}  # How leaves were stored, if the dataset says.

    @abc.abstractmethod
    def read(self, paths: Collection[str]) -> Iterator[Piece]:
        """In the files' order. The pieces have "step_type" and these leaves, and perhaps more."""


def by_path(nest: Any) -> dict[str, Any]:
    leaves: list = []
    return dict(zip(Nest.of(nest, leaves).paths(), leaves))


def is_under(path: str, field: str) -> bool:
    return path == field or path.startswith(f"{field}/")


def steps_per_piece(specs: Iterable[ArraySpec]) -> int:
    sizes = (math.prod(one.shape) * _STRING_BYTES if one.is_string else one.nbytes for one in specs)
    return max(PIECE_BYTES // max(sum(sizes), 1), 1)


def existing(file: str) -> str:
    if not is_file(file):
        raise fault(file, "the file is missing")
    return file


def read_json(file: str) -> Any:
    with blaming(file, "it is not valid JSON"):
        return json.loads(read_bytes(existing(file)))
