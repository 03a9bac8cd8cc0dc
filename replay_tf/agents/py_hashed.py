"""The drop-in for TF-Agents' `PyHashedReplayBuffer` and `PyUniformReplayBuffer`."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import py_hashed_replay_buffer, py_uniform_replay_buffer

from replay_tf.agents.bindings import configurable_like
from replay_tf.agents.drop_in import DropIn, LenientAdds, preprocessed
from replay_tf.agents.requests import request_of
from replay_tf.agents.single_pass import SinglePass, gather_all
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import logger
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import PathLike
from replay_tf.tf.ops import effect_op, needs_op, unconverted

_adds = LenientAdds(broadcasts=True)
_decoded = np.frompyfunc(lambda data: data.decode(errors="surrogateescape"), 1, 1)


@configurable_like(
    py_uniform_replay_buffer.PyUniformReplayBuffer, py_hashed_replay_buffer.PyHashedReplayBuffer
)
class PyHashedReplayBuffer(DropIn):
    """One stream of steps of any spec, with NumPy in and out. Samples are bare items.

    Every `log_interval` steps it logs how many distinct frames it holds. The keyword arguments are
    those of `ReplayBuffer`.
    """

    def __init__(
        self,
        data_spec: Any,
        capacity: int,
        log_interval: int | None = None,
        *,
        codec: Any = "auto",
        frames: Any = None,
        max_bytes: int | None = None,
        seed: int | None = None,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        given = {"codec": codec, "frames": frames, "max_bytes": max_bytes, "seed": seed}
        given |= {"directory": directory, "keep_saves": keep_saves}
        super().__init__(Options(data_spec, capacity, **given))
        self._log_interval = limits.whole_number("log_interval", log_interval or 0, 0, 1 << 62)
        specs = self._core.layout.nest.flatten(data_spec)
        kinds = (getattr(spec.dtype, "kind", None) for spec in specs)
        self._text_leaves = tuple(number for number, kind in enumerate(kinds) if kind == "U")

    @unconverted
    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        sequence_preprocess_fn: Callable[[Any], Any] | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """Items of shape `[sample_batch_size, num_steps, ...]`, less the axes that are None."""
        request, sizes = self._request(sample_batch_size, num_steps)
        if single_deterministic_pass:
            dataset = self._single_pass(sample_batch_size, num_steps, num_parallel_calls)
        else:
            pack = request.nest.for_datasets().pack
            dataset = request.dataset(self._core, sizes, pack, num_parallel_calls)
        if sequence_preprocess_fn is None:
            return dataset
        # Wrapped, since tf.data spreads a plain tuple over a function's arguments.
        wrapped = tf.data.Dataset.zip((dataset,))
        dataset = preprocessed(wrapped, request, lambda item: (sequence_preprocess_fn(item),))
        return dataset.map(unconverted(lambda item: item))

    def _single_pass(self, batch: Any, num_steps: Any, calls: Any) -> tf.data.Dataset:
        """Consecutive windows, oldest first. With one stream, a batch is of successive windows."""
        request, sizes = request_of(self._core, None, num_steps)
        windows = SinglePass(self._core, request, batch is not None and num_steps is not None)
        items = windows.dataset(self._core, sizes, calls).map(unconverted(lambda item, _: item))
        if batch is None:
            return items
        return items.batch(tf.cast(batch, tf.int64))

    def _as_given(self, leaves: list[np.ndarray]) -> list[np.ndarray]:
        """A leaf whose spec is NumPy's Unicode comes as `str`, as from the original."""
        for number in self._text_leaves:
            leaves[number] = _decoded(leaves[number], out=np.empty(leaves[number].shape, object))
        return leaves

    def _global_seed(self) -> int:
        return int(np.random.randint(1 << 62, dtype=np.int64))

    @unconverted
    def _add_batch(self, items: Any) -> Any:
        core = self._core
        leaves = core.layout.nest.flatten(items)
        if needs_op(leaves):
            return _adds.op(core, leaves)
        keys = _adds.add(core, leaves)
        if self._log_interval and keys[0] % self._log_interval == 0:
            logger.info("Effective Replay buffer frame count: %d", self.stats().unique_frames)
        return None

    @unconverted
    def _get_next(
        self, sample_batch_size: Any = None, num_steps: Any = None, time_stacked: bool = True
    ) -> Any:
        request, sizes = self._request(sample_batch_size, num_steps)
        if needs_op(sizes):
            leaves = request.op(self._core, sizes)
        else:
            leaves = self._as_given(request.sample(self._core, *sizes))
        if time_stacked or num_steps is None:
            return request.nest.pack(leaves)
        return [request.nest.pack(step) for step in request.unstacked(leaves)]

    @unconverted
    def _gather_all(self) -> Any:
        if needs_op():
            return self._gather_all_op()
        return self._core.layout.nest.pack(self._as_given(gather_all(self._core)))

    @unconverted
    def _num_frames(self) -> Any:
        return self._num_frames_op() if needs_op() else self.size

    @unconverted
    def _clear(self) -> Any:
        return (
            effect_op(self._core, Buffer.clear, [], "clear") if needs_op() else self._core.clear()
        )
