"""What the two drop-ins share."""

from __future__ import annotations

from collections.abc import Callable
from typing import SupportsIndex

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from replay_tf.agents import bases
from replay_tf.agents.requests import Request
from replay_tf.agents.single_pass import gather_all
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidStepError
from replay_tf.core.options import Options
from replay_tf.core.spec.arrays import conformed, stretched
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.spec.types import Steps
from replay_tf.tf.base_buffer import AnyBuffer
from replay_tf.tf.ops import call_op, outputs_for, unconverted
from replay_tf.tf.write_ops import add_op


class DropIn(AnyBuffer, bases.ReplayBuffer):
    """TF-Agents' buffer interface over a core `Buffer`.

    TF-Agents' base class has the public methods, such as `add_batch`. Each calls the method of the
    same name with an underscore in front, which this class or its subclass defines.
    """

    _core: Buffer

    def __init__(self, options: Options, stateful_dataset: bool = False) -> None:
        super().__init__(options.data_spec, options.capacity, stateful_dataset)
        self._core = Buffer(options)
        self._is_seeded = options.seed is not None
        self._track_snapshot()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.stats().summary()}>"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple:
        self._seeded_core()
        return super().__reduce_ex__(protocol)

    def _global_seed(self) -> int | None:
        """Returns a seed from the global generator that the original draws from."""
        raise NotImplementedError

    def _seeded_core(self) -> Buffer:
        """Returns the core, and seeds it the first time: a program may set its seeds late."""
        if not self._is_seeded:
            self._core.seeding.reseed(self._global_seed())
            self._is_seeded = True
        return self._core

    # Otherwise the first draw after a restore would replace the restored generator.
    _saved_core = _seeded_core

    @unconverted
    def _num_frames(self) -> int | tf.Tensor:
        outputs = [((), tf.int64)]
        return call_op(self._core, lambda core: [np.int64(core.size())], [], outputs, "num_frames")[
            0
        ]

    @unconverted
    def _gather_all(self) -> Steps:
        core = self._core
        specs = [leaf.spec for leaf in core.layout.leaves]
        outputs = outputs_for(specs, core.options.num_streams, None)
        return core.layout.nest.pack(call_op(core, gather_all, [], outputs, "gather_all"))


class LenientAdder:
    """Adds any step that an original takes, if no value changes on the way."""

    def __init__(self, broadcasts: bool) -> None:
        self._broadcasts = broadcasts

    def add(self, core: Buffer, leaves: list) -> np.ndarray:
        """Adds a step to every stream, and returns their keys. It reshapes only a refused step."""
        try:
            return core.add(leaves)
        except InvalidStepError:
            pass
        count = core.options.num_streams
        pairs = zip(core.layout.leaves, leaves)
        return core.add([self._conformed(leaf, value, count) for leaf, value in pairs])

    def op(self, core: Buffer, leaves: list) -> tf.Tensor:
        """Adds an op that calls `add`, and returns the keys."""
        return add_op(core, leaves, conform=self._conformed, add=self.add)

    def _conformed(self, leaf: Leaf, value: ArrayLike, count: int) -> np.ndarray:
        value = stretched(leaf.spec, value, count, self._broadcasts)
        return conformed(leaf.path, leaf.spec, value, count, is_image=False)


def map_windows(
    dataset: tf.data.Dataset, request: Request, function: Callable[..., tuple]
) -> tf.data.Dataset:
    """Maps a function over each window of each batch. Elements are tuples of its arguments."""
    if request.batch is None:
        return dataset.map(function)

    @unconverted
    def map_batch(*batch: object) -> tf.data.Dataset:
        first = tf.nest.flatten(batch)[0]
        size = first.shape[0] or tf.shape(first, tf.int64)[0]
        windows = tf.data.Dataset.from_tensor_slices(batch)
        return windows.map(function).batch(size, drop_remainder=True)

    return dataset.flat_map(map_batch)
