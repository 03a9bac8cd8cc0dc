"""The nest of arrays that a learner publishes for its actors, as bytes and back.

Each one that is published has a version, which counts from 1.
"""

import itertools
import sys
from typing import Protocol

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.actors import messages
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.limits import readable_bytes
from replay_tf.core.spec.arrays import ArraySpec, as_array, cast_to
from replay_tf.core.spec.nests import Nest, rebuilt
from replay_tf.core.spec.types import NestedArray, Steps

MAX_PUBLISHED_BYTES = 2_000_000_000


class Subscription(Protocol):
    """A way to ask a hub or a shard for what the learner has published. It connects when asked."""

    def newer_than(self, version: int) -> tuple[int, bytes] | None:
        """Returns the newest version and its encoded nest, unless that is no newer."""

    def close(self) -> None:
        """Hangs up, until it is next asked."""


class Subscriber:
    """An actor's copy of the newest nest, which it fetches only when that has changed."""

    def __init__(self, subscription: Subscription) -> None:
        self.subscription = subscription
        self._version = 0
        self._structure: messages.JsonValue = None
        self._arrays: list[np.ndarray] = []

    def latest(self) -> Steps:
        """Returns the newest nest, with read-only arrays in new containers, or None."""
        if published := self.subscription.newer_than(self._version):
            version, message = published
            self._structure, self._arrays = messages.decode(message)
            self._version = version
        if not self._version:
            return None
        # TF-Agents' own step types would import TensorFlow.
        return rebuilt(self._structure, self._arrays.__getitem__, known=False)


def encoded(nest: NestedArray) -> bytes:
    """Returns a copy of a nest as a message, or raises `InvalidArgumentError`."""
    leaves: list[ArrayLike] = []
    try:
        structure = Nest.of(nest, leaves, most=sys.maxsize)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"publish takes the nests that a spec may be: {error}") from None
    arrays = [_checked(path, leaf) for path, leaf in zip(structure.paths(), leaves)]
    size = sum(map(_size_of, arrays))
    if size > MAX_PUBLISHED_BYTES:
        limit = readable_bytes(MAX_PUBLISHED_BYTES)
        raise InvalidArgumentError(f"cannot publish {readable_bytes(size)}; the limit is {limit}")
    return messages.encode(structure.to_dict(itertools.count()), arrays)


def _checked(path: str, leaf: ArrayLike) -> np.ndarray:
    """Returns a leaf as an array of numbers or of bytes."""
    try:
        # NumPy cannot convert every variable itself.
        value = leaf.numpy() if hasattr(leaf, "numpy") else leaf
        array = as_array(value, of_strings=isinstance(value, str | bytes))
        spec = ArraySpec(array.shape, array.dtype)
        return cast_to(path, spec, array, is_image=False)
    except (TypeError, ValueError, RuntimeError) as error:
        where = f" at '{path}'" if path else ""
        raise InvalidArgumentError(
            f"cannot publish the {type(leaf).__name__}{where}: every leaf must be an array, a "
            "number, a string, a variable or an eager tensor"
        ) from error


def _size_of(array: np.ndarray) -> int:
    return array.nbytes + (sum(map(len, array.flat)) if array.dtype.hasobject else 0)
