"""The drop-in for TF-Agents' `TFUniformReplayBuffer`."""

from __future__ import annotations

import functools
from collections.abc import Callable

import tensorflow as tf
from tf_agents.replay_buffers import table
from tf_agents.replay_buffers.tf_uniform_replay_buffer import BufferInfo, TFUniformReplayBuffer

from replay_tf.agents.bindings import configurable_like
from replay_tf.agents.drop_in import DropIn, LenientAdder, map_windows
from replay_tf.agents.requests import Size, request_of, static_value
from replay_tf.agents.single_pass import SinglePass
from replay_tf.core import limits
from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs.choice import CodecLike
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.options import KEEP_SAVES, Options
from replay_tf.core.paths import PathLike
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.storage import FramesLike
from replay_tf.core.spec.types import NestedArray, NestedSpec, Steps
from replay_tf.tf.ops import effect_op, unconverted
from replay_tf.tf.seeds import global_seed

_adder = LenientAdder(broadcasts=False)


@configurable_like(TFUniformReplayBuffer)
class TFHashedReplayBuffer(DropIn):
    """Stands in for TF-Agents' `TFUniformReplayBuffer`.

    It keeps each distinct frame once, compressed, in host memory that is taken as it fills.
    `add_batch`, `get_next`, `gather_all`, `num_frames` and `clear` take and give tensors, as the
    original's do, in eager, traced and graph mode. Samples are `(items, BufferInfo(ids,
    probabilities))`. Sampling is a native op, which needs no GIL.

    Every method is thread-safe, and it can be in a `tf.train.Checkpoint`. `import_checkpoint` reads
    the original's checkpoints. Gin bindings for the original hold for it too, unless the argument
    is passed, or is bound under this class's name. Only the latter show in the operative config.

    Both drop-ins are subclasses of TF-Agents' `ReplayBuffer`, and are less strict than ours: a leaf
    may have more or fewer axes of length 1, one number may stand for every stream, and an image may
    be floats that are whole numbers.

    Both drop-ins, this and `PyHashedReplayBuffer`, differ from their originals in these ways:

    - A spec must be of numbers, bools or strings, and within the library's limits. `gather_all`
      gives at most 8 GiB.
    - A step with other fields than the spec's, or with a value that its dtype cannot hold, is
      refused with the field's name.
    - A sample with `num_steps` never passes a reset in mid-episode, such as a resumed run makes.
      `gather_all` and `single_deterministic_pass` give the steps as they are stored.
    - Ops need the buffer in their process, so they do not work under XLA, in a SavedModel or in the
      tf.data service. A checkpoint cannot be written from inside `tf.function`.
    - A dataset that is an element of another, or that comes out of a `tf.function`, does not keep
      its buffer alive.
    - A `single_deterministic_pass` raises at a step that has been evicted since it began.

    This one also differs in these:

    - After the buffer has wrapped around, or with windows over several batches of streams, a single
      pass gives whole windows of each stream, oldest first. The original mixes the streams or
      fails.
    - A batch of 0 windows has the shape `[0, num_steps, ...]`.
    - Inside `tf.function`, `add_batch` and `clear` return a tensor, and not an operation.

    Args:
        data_spec: Any nest of specs that describes one step.
        batch_size: The number of streams. Each add has one step for each.
        max_length: The most steps to keep of each stream.
        scope: It is only kept, for the property of this name.
        device: It is only kept, for the property of this name.
        table_fn: It is only kept, for the property of this name.
        dataset_drop_remainder: Whether a single pass leaves out short batches and windows.
        dataset_window_shift: How many steps apart the windows of a single pass start. By default
            it is `num_steps`.
        stateful_dataset: It is only kept, for the property of this name.
        codec: How frames are compressed, as for `ReplayBuffer`.
        frames: How leaves are split into frames, as for `ReplayBuffer`.
        max_bytes: A budget for memory and files, which is met by evicting the oldest steps.
        seed: The seed of the draws. By default they follow `tf.random.set_seed`, as it is when the
            buffer is first sampled, given a dataset, saved or copied.
        directory: A local folder to keep the frames in, as for `ReplayBuffer`.
        keep_saves: How many moved or deleted checkpoints keep their files, as for `ReplayBuffer`.

    Raises:
        InvalidArgumentError: An argument is out of range, or does not suit the data spec.
        StorageError: The directory cannot be written, or another buffer is using it.

    Example:
        >>> buffer = replay_tf.TFHashedReplayBuffer(tf.TensorSpec([3]), batch_size=2)
        >>> for _ in range(5):
        ...     buffer.add_batch(tf.ones([2, 3]))
        >>> windows, info = next(iter(buffer.as_dataset(sample_batch_size=8, num_steps=2)))
        >>> windows.shape.as_list()
        [8, 2, 3]
    """

    def __init__(
        self,
        data_spec: NestedSpec,
        batch_size: int,
        max_length: int = 1000,
        scope: str = "TFUniformReplayBuffer",
        device: str = "cpu:*",
        table_fn: Callable[..., object] = table.Table,
        dataset_drop_remainder: bool = False,
        dataset_window_shift: int | None = None,
        stateful_dataset: bool = False,
        *,
        codec: CodecLike = "auto",
        frames: FramesLike | None = None,
        max_bytes: int | None = None,
        seed: int | None = None,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        streams = limits.whole_number("batch_size", static_value(batch_size), 1, limits.MAX_STREAMS)
        length = limits.whole_number("max_length", static_value(max_length), 1, limits.MAX_CAPACITY)
        options = Options(
            data_spec,
            capacity=streams * length,
            num_streams=streams,
            codec=codec,
            frames=frames,
            max_bytes=max_bytes,
            seed=seed,
            directory=directory,
            keep_saves=keep_saves,
        )
        super().__init__(options, stateful_dataset)
        self._capacity = tf.constant(options.capacity, tf.int64)  # The original's is a tensor.
        self._scope = scope
        self._device = device
        self._table_fn = table_fn
        self._drop_remainder = dataset_drop_remainder
        self._window_shift = dataset_window_shift

    @property
    def scope(self) -> str:
        """The constructor's `scope`, which has no effect."""
        return self._scope

    @property
    def device(self) -> str:
        """The constructor's `device`, which has no effect."""
        return self._device

    @property
    def table_fn(self) -> Callable[..., object]:
        """The constructor's `table_fn`, which has no effect."""
        return self._table_fn

    def variables(self) -> list[tf.Variable]:
        """Lists the variables to initialise, as the original does.

        Returns:
            An empty list, since the steps are not kept in variables.
        """
        return []

    @unconverted
    @configurable_like(TFUniformReplayBuffer.as_dataset)
    def as_dataset(
        self,
        sample_batch_size: int | None = None,
        num_steps: int | None = None,
        num_parallel_calls: int | None = None,
        single_deterministic_pass: bool = False,
        sequence_preprocess_fn: Callable[[Steps], object] | None = None,
    ) -> tf.data.Dataset:
        """Returns a dataset of samples, or of one pass over the stored steps.

        While the buffer has too few steps, its iterators raise `tf.errors.InvalidArgumentError`.

        Args:
            sample_batch_size: The number of items in a batch, or None for no batch axis. It may
                be a tensor.
            num_steps: The number of consecutive steps in an item, or None for no time axis. It
                may be a tensor.
            num_parallel_calls: How many elements to prepare ahead, or `tf.data.AUTOTUNE`.
            single_deterministic_pass: Whether to go through the steps once, oldest first, in place
                of drawing at random for ever. A batch then has one window from each of
                `sample_batch_size` streams, and its info has no probabilities.
            sequence_preprocess_fn: A function that is applied to each item, without its batch axis.

        Returns:
            A dataset of `(items, BufferInfo(ids, probabilities))`. The leaves of `items` are
            `[sample_batch_size, num_steps, ...]`.

        Raises:
            InvalidArgumentError: A number is out of range, or `dataset_drop_remainder` would
                leave nothing of a single pass.
        """
        core = self._seeded_core()
        request, sizes = request_of(core, sample_batch_size, num_steps, is_tf_uniform=True)
        if single_deterministic_pass:
            windows = SinglePass(core, request, self._drop_remainder, self._window_shift)
            with_ids = windows.dataset(core, sizes, num_parallel_calls)
            dataset = with_ids.map(unconverted(lambda items, ids: (items, BufferInfo(ids, ()))))
        else:
            pack = functools.partial(_pack, request.nest.for_datasets())
            dataset = request.dataset(core, sizes, pack, num_parallel_calls)
        if sequence_preprocess_fn is None:
            return dataset
        return map_windows(
            dataset, request, lambda item, info: (sequence_preprocess_fn(item), info)
        )

    def _global_seed(self) -> int | None:
        return global_seed()

    @unconverted
    def _add_batch(self, items: NestedArray) -> tf.Tensor | tf.Operation | None:
        leaves = self._core.layout.nest.flatten(items)
        if not tf.executing_eagerly():
            return _as_operation(_adder.op(self._core, leaves))
        _adder.add(self._core, leaves)
        return None

    @unconverted
    def _get_next(
        self, sample_batch_size: Size = None, num_steps: Size = None, time_stacked: bool = True
    ) -> tuple[Steps, BufferInfo]:
        core = self._seeded_core()
        request, sizes = request_of(core, sample_batch_size, num_steps, is_tf_uniform=True)
        request.batch_spec(core)  # A batch that is too large raises here, and so as a ValueError.
        try:
            tensors = request.op(core, sizes)
        except InvalidArgumentError as error:  # Eagerly, an op's exception comes as it is.
            raise tf.errors.InvalidArgumentError(None, None, str(error)) from None
        items, info = _pack(request.nest, tensors)
        if time_stacked or num_steps is None:
            return items, info
        steps = request.unstacked(tensors[:-1])  # Each step has its leaves, and then its ids.
        items = tuple(request.nest.pack(step[:-1]) for step in steps)
        return items, info._replace(ids=tuple(step[-1] for step in steps))

    @unconverted
    def _clear(self, clear_all_variables: bool = False) -> tf.Tensor | tf.Operation | None:
        # The original's ids start again from 0.
        clear = functools.partial(Buffer.clear, reuse_keys=True)
        return _as_operation(effect_op(self._core, clear, [], "clear"))


def _pack(nest: Nest, tensors: list[tf.Tensor]) -> tuple[Steps, BufferInfo]:
    *leaves, ids, probabilities = tensors
    return nest.pack(leaves), BufferInfo(ids, probabilities)


def _as_operation(tensor: tf.Tensor) -> tf.Tensor | tf.Operation | None:
    """Returns an operation, as the original does, except where `tf.function` could not."""
    return tensor if tf.inside_function() else tf.group(tensor)
