"""What the two drop-ins share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import replay_buffer

from replay_tf.agents.requests import Request, request_of
from replay_tf.agents.single_pass import gather_all
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidStepError
from replay_tf.core.options import Options
from replay_tf.core.spec.arrays import conformed, stretched
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.stats import Stats
from replay_tf.tf.checkpoints import Checkpointed
from replay_tf.tf.ops import add_op, call_op, unconverted


class DropIn(Checkpointed, replay_buffer.ReplayBuffer):
    """TF-Agents' buffer interface over a core `Buffer`."""

    _core: Buffer

    def __init__(self, options: Options, stateful_dataset: bool = False) -> None:
        super().__init__(options.data_spec, options.capacity, stateful_dataset)
        self._core, self._is_seeded = Buffer(options), options.seed is not None
        self._track_snapshot()

    @property
    def size(self) -> int:
        """How many steps are stored."""
        return self._core.size()

    def stats(self) -> Stats:
        return self._core.stats()

    def close(self) -> None:
        """Ends adding and sampling, and frees a directory. It can still be saved."""
        self._core.close()

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {self.stats().summary()}>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._ensure_seeded()
        return super().__reduce_ex__(protocol)

    def _saved_core(self) -> Buffer:
        self._ensure_seeded()  # Or the first draw would replace a generator that is restored.
        return self._core

    def _global_seed(self) -> int | None:
        """A seed from the global generator that the original draws from."""
        raise NotImplementedError

    def _ensure_seeded(self) -> None:
        """Done at the generator's first use: a program may set its seeds after making a buffer."""
        if not self._is_seeded:
            self._core.seeding.reseed(self._global_seed())
            self._is_seeded = True

    def _request(
        self, sample_batch_size: Any, num_steps: Any, with_info: bool = False
    ) -> tuple[Request, list]:
        self._ensure_seeded()
        return request_of(self._core, sample_batch_size, num_steps, with_info)

    def _num_frames_op(self) -> tf.Tensor:
        count = lambda core: [np.int64(core.size())]  # noqa: E731
        return call_op(self._core, count, [], [((), tf.int64)], "num_frames")[0]

    def _gather_all_op(self) -> Any:
        core = self._core
        outputs = [
            ((core.options.num_streams, None, *leaf.spec.shape), leaf.spec.dtype)
            for leaf in core.layout.leaves
        ]
        return core.layout.nest.pack(call_op(core, gather_all, [], outputs, "gather_all"))


class LenientAdds:
    """Also takes the steps that an original takes, where no value changes on the way."""

    def __init__(self, broadcasts: bool) -> None:
        self._broadcasts = broadcasts

    def add(self, core: Buffer, leaves: list) -> np.ndarray:
        try:
            return core.add(leaves)
        except InvalidStepError:
            pass
        pairs = zip(core.layout.leaves, leaves)
        return core.add([self._conformed(*pair, core.options.num_streams) for pair in pairs])

    def op(self, core: Buffer, leaves: list) -> tf.Tensor:
        return add_op(core, leaves, conform=self._conformed, add=self.add)

    def _conformed(self, leaf: Leaf, value: Any, count: int) -> np.ndarray:
        value = stretched(leaf.spec, value, count, self._broadcasts)
        return conformed(leaf.path, leaf.spec, value, count, is_image=False)


def preprocessed(
    dataset: tf.data.Dataset, request: Request, function: Callable[..., Any]
) -> tf.data.Dataset:
    """Applies `function` to each window of each batch. Elements are tuples of its arguments."""
    if request.batch is None:
        return dataset.map(function)

    @unconverted
    def by_window(*parts: Any) -> tf.data.Dataset:
        first = tf.nest.flatten(parts)[0]
        size = first.shape[0] or tf.shape(first, tf.int64)[0]
        return tf.data.Dataset.from_tensor_slices(parts).map(function).batch(size, True)

    return dataset.flat_map(by_window)
