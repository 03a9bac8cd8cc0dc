"""Several buffers, sampled as one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.mixture import MixedSource
from replay_tf.core.snapshots.saving import damaged
from replay_tf.tf.checkpoints import EagerState
from replay_tf.tf.foreign_state import RefusesValues, refuse_foreign_children
from replay_tf.tf.joint_restores import JointlyRestored
from replay_tf.tf.ops import unconverted
from replay_tf.tf.sampling import Sampling
from replay_tf.tf.updates import update_steps

_COUNT_BYTES = 8


class Mixture(RefusesValues, Sampling):
    """Gives each buffer its share of every batch, in shuffled order. Thread-safe.

    Args:
        buffers: with the same data spec, `history` and `frames`. The rest may differ.
        shares: one for each buffer, adding up to 1. Or a function that returns them, which is
            called for each batch: with no argument or, if it needs one, with the batch's number.

    A checkpoint of the mixture holds its buffers, and the number of batches.
    """

    _core: MixedSource

    def __init__(self, buffers: Sequence[Any], shares: Sequence[float] | Callable) -> None:
        super().__init__(name="mixture")
        if not isinstance(buffers, Sequence) or not buffers:
            raise InvalidArgumentError(f"Mixture takes a list of buffers; got {buffers!r}")
        if any(isinstance(share, tf.Variable) for share in tf.nest.flatten(shares)):
            raise InvalidArgumentError(
                "shares are read once; to follow a tf.Variable, pass a function that returns them"
            )
        self._core = MixedSource([buffer_of(buffer, "Mixture") for buffer in buffers], shares)
        self._buffers = list(buffers)
        # By its name, the checkpoint of more or fewer buffers is refused before any is changed.
        setattr(self, mark := f"_mixture_of_{len(buffers)}_buffers", _BatchCount(self._core))
        refuse_foreign_children(self, mark)

    def __repr__(self) -> str:
        return f"<Mixture: {self._core.shares} of {list(self._buffers)}>"

    @unconverted
    def update(self, keys: Any, values: Any) -> tf.Tensor | None:
        """As `ReplayBuffer.update`. Only the mixture's own batches see all of it or none."""
        return update_steps(self._core, keys, self._core.buffers[0].changes.by_leaf(values))


class _BatchCount(JointlyRestored, EagerState):
    def __init__(self, core: MixedSource) -> None:
        super().__init__()
        self._source = core

    def serialize(self) -> bytes:
        return self._source.batches_drawn.to_bytes(_COUNT_BYTES, "little")

    def verify(self, value: bytes) -> Callable[[], None]:
        if len(value) != _COUNT_BYTES:
            raise damaged("a mixture's count of batches has the wrong length")
        count = int.from_bytes(value, "little")
        return functools.partial(setattr, self._source, "batches_drawn", count)
