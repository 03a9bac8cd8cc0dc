"""The drop-in for TF-Agents' `PyHashedReplayBuffer` and `PyUniformReplayBuffer`."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import tensorflow as tf
from tf_agents.replay_buffers import py_hashed_replay_buffer, py_uniform_replay_buffer

from replay_tf.agents.bindings import configurable_like
from replay_tf.agents.drop_in import DropIn, LenientAdder, map_windows
from replay_tf.agents.requests import Size, request_of
from replay_tf.agents.single_pass import SinglePass, gather_all
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.errors import logger
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import PathLike
from replay_tf.core.spec.storage import FramesLike
from replay_tf.core.spec.types import NestedArray, NestedSpec, Steps
from replay_tf.tf.ops import needs_op, now_or_as_op, unconverted

_adder = LenientAdder(broadcasts=True)
_decode = np.frompyfunc(lambda data: data.decode(errors="surrogateescape"), 1, 1)


@configurable_like(
    py_uniform_replay_buffer.PyUniformReplayBuffer, py_hashed_replay_buffer.PyHashedReplayBuffer
)
class PyHashedReplayBuffer(DropIn):
    """Stands in for TF-Agents' `PyHashedReplayBuffer` and `PyUniformReplayBuffer`.

    It keeps one stream of steps, with each distinct frame once, compressed. `add_batch`,
    `get_next`, `gather_all`, `num_frames` and `clear` take and give NumPy, as the originals do, and
    become ops inside `tf.function`. Samples are bare items, with no info.

    Every method is thread-safe, and it can be in a `tf.train.Checkpoint`. `import_checkpoint` reads
    the originals' checkpoints. Gin bindings for the originals hold for it too, unless the argument
    is passed, or is bound under this class's name. Only the latter show in the operative config.

    It takes more than the originals do: any nest as its spec, steps that are unbatched or tensors,
    and every argument of `as_dataset`. A batch of one is broadcast to the spec's shape. The
    differences that `TFHashedReplayBuffer` lists for both drop-ins hold here, and so do these:

    - With too few steps to sample it raises `NotEnoughDataError`, and works once it has enough. The
      originals give uninitialized memory while they are empty, and NumPy's `ValueError` with fewer
      steps than `num_steps`.
    - `gather_all` gives the stored steps, oldest first, and not every slot in the ring's order.
    - Strings come back whole, in object arrays, and are not cut to the spec's width. They are `str`
      from `get_next` and `gather_all` if the spec is Unicode, and otherwise `bytes`. Other objects
      cannot be stored.

    Args:
        data_spec: Any nest of specs that describes one step.
        capacity: The most steps to keep.
        log_interval: After so many steps each time, it logs the number of distinct frames, at
            INFO to the logger `replay_tf`. By default it logs nothing.
        codec: How frames are compressed, as for `ReplayBuffer`.
        frames: How leaves are split into frames, as for `ReplayBuffer`.
        max_bytes: A budget for memory and files, which is met by evicting the oldest steps.
        seed: The seed of the draws. By default they follow `np.random.seed`, as it is when the
            buffer is first sampled, given a dataset, saved or copied.
        directory: A local folder to keep the frames in, as for `ReplayBuffer`.
        keep_saves: How many moved or deleted checkpoints keep their files, as for `ReplayBuffer`.

    Raises:
        InvalidArgumentError: An argument is out of range, or does not suit the data spec.
        StorageError: The directory cannot be written, or another buffer is using it.

    Example:
        >>> buffer = replay_tf.PyHashedReplayBuffer(replay_tf.ArraySpec((3,), np.float32), 100)
        >>> for _ in range(5):
        ...     buffer.add_batch(np.ones((1, 3), np.float32))
        >>> buffer.get_next(sample_batch_size=8, num_steps=2).shape
        (8, 2, 3)
    """

    def __init__(
        self,
        data_spec: NestedSpec,
        capacity: int,
        log_interval: int | None = None,
        *,
        codec: CodecLike = "auto",
        frames: FramesLike | None = None,
        max_bytes: int | None = None,
        seed: int | None = None,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        options = Options(
            data_spec,
            capacity,
            codec=codec,
            frames=frames,
            max_bytes=max_bytes,
            seed=seed,
            directory=directory,
            keep_saves=keep_saves,
        )
        super().__init__(options)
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
        sequence_preprocess_fn: Callable[[Steps], object] | None = None,
        single_deterministic_pass: bool = False,
    ) -> tf.data.Dataset:
        """Returns a dataset of samples, or of one pass over the stored steps.

        Args:
            sample_batch_size: The number of items in a batch, or None for no batch axis. It may
                be a tensor.
            num_steps: The number of consecutive steps in an item, or None for no time axis. It
                may be a tensor.
            num_parallel_calls: How many elements to prepare ahead, or `tf.data.AUTOTUNE`.
            sequence_preprocess_fn: A function that is applied to each item, without its batch axis.
            single_deterministic_pass: Whether to go through the steps once, oldest first, in place
                of drawing at random for ever. A batch then holds successive whole windows.

        Returns:
            A dataset of bare items, whose leaves are `[sample_batch_size, num_steps, ...]`. For
            TF-Agents' `Learner`, which wants pairs, add `.map(lambda items: (items, ()))`.

        Raises:
            InvalidArgumentError: A number is out of range.
        """
        core = self._seeded_core()
        request, sizes = request_of(core, sample_batch_size, num_steps)
        if single_deterministic_pass:
            dataset = self._single_pass(sample_batch_size, num_steps, num_parallel_calls)
        else:
            pack = request.nest.for_datasets().pack
            dataset = request.dataset(core, sizes, pack, num_parallel_calls)
        if sequence_preprocess_fn is None:
            return dataset
        # Items are wrapped in a tuple, since tf.data would spread one that is a tuple itself.
        wrapped = tf.data.Dataset.zip((dataset,))
        dataset = map_windows(wrapped, request, lambda item: (sequence_preprocess_fn(item),))
        return dataset.map(unconverted(lambda item: item))

    def _single_pass(
        self, batch_size: Size, num_steps: Size, num_parallel_calls: int | None
    ) -> tf.data.Dataset:
        request, sizes = request_of(self._core, None, num_steps)
        needs_whole_windows = batch_size is not None and num_steps is not None
        windows = SinglePass(self._core, request, drop_remainder=needs_whole_windows)
        with_ids = windows.dataset(self._core, sizes, num_parallel_calls)
        items = with_ids.map(unconverted(lambda item, _: item))
        return items if batch_size is None else items.batch(tf.cast(batch_size, tf.int64))

    def _with_text_decoded(self, leaves: list[np.ndarray]) -> list[np.ndarray]:
        """Turns `bytes` into `str` in each leaf whose spec is Unicode, as the original gives it."""
        for number in self._text_leaves:
            leaves[number] = _decode(leaves[number], out=np.empty(leaves[number].shape, object))
        return leaves

    def _global_seed(self) -> int:
        return int(np.random.randint(1 << 62, dtype=np.int64))

    @unconverted
    def _add_batch(self, items: NestedArray) -> tf.Tensor | None:
        core = self._core
        leaves = core.layout.nest.flatten(items)
        if needs_op(leaves):
            return _adder.op(core, leaves)
        keys = _adder.add(core, leaves)
        if self._log_interval and keys[0] % self._log_interval == 0:
            logger.info("Effective Replay buffer frame count: %d", self.stats().unique_frames)
        return None

    @unconverted
    def _get_next(
        self, sample_batch_size: Size = None, num_steps: Size = None, time_stacked: bool = True
    ) -> Steps:
        core = self._seeded_core()
        request, sizes = request_of(core, sample_batch_size, num_steps)
        if needs_op(sizes):
            leaves = request.op(core, sizes)
        else:
            leaves = self._with_text_decoded(request.sample(core, *sizes))
        if time_stacked or num_steps is None:
            return request.nest.pack(leaves)
        return [request.nest.pack(step) for step in request.unstacked(leaves)]

    @unconverted
    def _gather_all(self) -> Steps:
        if needs_op():
            return super()._gather_all()
        return self._core.layout.nest.pack(self._with_text_decoded(gather_all(self._core)))

    @unconverted
    def _num_frames(self) -> int | tf.Tensor:
        return super()._num_frames() if needs_op() else self.size

    @unconverted
    def _clear(self) -> tf.Tensor | None:
        return now_or_as_op(self._core, Buffer.clear, [], "clear")
