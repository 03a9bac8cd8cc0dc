"""Several buffers, sampled as one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.interfaces import core_of
from replay_tf.core.local_source import Member
from replay_tf.core.mixture import MixedSource, Shares
from replay_tf.core.snapshots.saving import damaged
from replay_tf.core.spec.types import NestedArray
from replay_tf.tf.base_buffer import AnyBuffer
from replay_tf.tf.checkpoints import JointlyRestored
from replay_tf.tf.foreign_state import RefusesValues, refuse_foreign_children
from replay_tf.tf.ops import unconverted
from replay_tf.tf.sampling import Sampling
from replay_tf.tf.write_ops import update_steps

_COUNT_BYTES = 8


class Mixture(RefusesValues, Sampling):
    """Samples several buffers as one, such as demonstrations and online steps.

    Each buffer gets its share of every batch, in shuffled order. Where that is no whole number, it
    is rounded up and down in turns that even out. Each buffer keeps its own capacity, sampler and
    rate limiter, and one whose share is 0 may be empty. Every method is thread-safe.

    A key of the mixture is `key in its buffer * len(buffers) + number of that buffer`.
    `update_priorities` and `update` take those, and a uniform buffer ignores its priorities.

    An item's probability is its buffer's part of the batch times its probability P there. Its
    importance weight is `(N * P) ** -beta` over the largest in the batch, where N counts the starts
    that its own buffer can draw. So the weights undo priorities, and not shares.

    A checkpoint of the mixture holds its buffers and the number of batches drawn, and a restore
    changes all of the buffers or none. The checkpoint of a lone buffer, or of another number of
    them, is refused: restore it as it was saved, and then mix.

    Args:
        buffers: Local or Ray buffers, with the same data spec, `history` and `frames`.
        shares: A number for each buffer, adding up to 1. Or a function that returns those, which
            is called for each batch: with no argument or, if it needs one, with the batch's
            number, from 1.

    Raises:
        InvalidArgumentError: The buffers are not alike, or the shares are invalid.

    Example:
        >>> spec = replay_tf.ArraySpec((), np.int32)
        >>> demos = replay_tf.ReplayBuffer(spec, 100)
        >>> online = replay_tf.ReplayBuffer(spec, 100)
        >>> keys = demos.add_batch(1)
        >>> keys = online.add_batch(2)
        >>> steps, info = replay_tf.Mixture([demos, online], [0.25, 0.75]).sample(4)
        >>> sorted(steps.tolist())
        [1, 2, 2, 2]
    """

    _core: MixedSource

    def __init__(self, buffers: Sequence[AnyBuffer], shares: Shares) -> None:
        super().__init__(name="mixture")
        if not isinstance(buffers, Sequence) or not buffers:
            raise InvalidArgumentError(f"Mixture takes a list of buffers; got {buffers!r}")
        if any(isinstance(share, tf.Variable) for share in tf.nest.flatten(shares)):
            raise InvalidArgumentError(
                "shares are read once; to follow a tf.Variable, pass a function that returns them"
            )
        self._core = MixedSource([core_of(buffer, Member, "buffer") for buffer in buffers], shares)
        self._buffers = list(buffers)  # This makes them children in a checkpoint.
        # By this name, a checkpoint of more or fewer buffers is refused before any is changed.
        marker = f"_mixture_of_{len(buffers)}_buffers"
        setattr(self, marker, _BatchCount(self._core))
        refuse_foreign_children(self, marker)

    def __repr__(self) -> str:
        return f"<Mixture: {self._core.shares} of {list(self._buffers)}>"

    @unconverted
    def update(self, keys: ArrayLike, values: Mapping[str, NestedArray]) -> tf.Tensor | None:
        """Writes new values into fields of stored steps, once all of them have been checked.

        The mixture's own batches see all of an update or none of it, but a save can come between
        two buffers.

        Args:
            keys: Keys of the mixture, in any shape. Evicted keys and -1 are ignored, and of
                duplicates the last wins.
            values: The new values by path, as for `ReplayBuffer.update`.

        Returns:
            None. Inside `tf.function` the call becomes an op, and this is its output.

        Raises:
            InvalidArgumentError: A path is unknown, or names a field that cannot be updated.
            InvalidStepError: A value does not fit its field's spec.
            StorageError: The update has frames, and a buffer's `directory` cannot be written.
        """
        return update_steps(self._core, keys, self._core.buffers[0].changes.by_leaf(values))


class _BatchCount(JointlyRestored):
    """Saves and restores the number of batches that a mixture has drawn."""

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
