"""Batches as an endless `tf.data.Dataset`, which maps a sampling op over a counter."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.interfaces import BatchSource
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import output_pool
from replay_tf.tf import shortcuts
from replay_tf.tf.native.sample_op import BatchSpec, sample_op
from replay_tf.tf.ops import Closable, Outputs, call_op, unconverted

Pack = Callable[[list], object]  # It makes a dataset's element of a flat list of tensors.


def local_dataset(
    core: LocalSource,
    spec: BatchSpec,
    pack: Pack,
    num_parallel_calls: int | None,
    choose_outputs: Callable[[list[tf.Tensor]], list[tf.Tensor]] = list,
) -> tf.data.Dataset:
    """Returns a dataset of the native op's batches, each as `pack(choose_outputs(tensors))`.

    In place of parallel calls it reads so many batches ahead. Helper threads already share each
    batch among the cores, and to build one at a time keeps less memory in the processor's cache.
    """
    spec = spec._replace(timeout=core.sample_timeout(spec.size))

    def element(owner: LocalSource, _: tf.Tensor) -> object:
        return pack(choose_outputs(sample_op(owner, spec)))

    def flagged_element(owner: LocalSource, _: tf.Tensor) -> tuple[object, tf.Tensor]:
        *tensors, is_ready = sample_op(owner, spec)
        return pack(choose_outputs(tensors)), is_ready

    if spec.timeout is None:
        dataset = mapped(_counter(), core, element, inline=True)
    else:  # While the op waits for a rate limiter it gives empty batches, which are skipped here.
        dataset = mapped(_counter(), core, flagged_element, inline=True)
        dataset = dataset.filter(unconverted(lambda _, is_ready: is_ready))
        dataset = dataset.map(unconverted(lambda batch, _: batch))
    if num_parallel_calls is not None:
        if not tf.is_tensor(num_parallel_calls) and num_parallel_calls != tf.data.AUTOTUNE:
            limits.whole_number("num_parallel_calls", num_parallel_calls, 1, 1 << 62)
        dataset = dataset.prefetch(num_parallel_calls)
    return prepare_for_user(dataset, pack)


def prepare_for_user(dataset: tf.data.Dataset, pack: Pack) -> tf.data.Dataset:
    """Gives a native op's dataset our options and iterator, and frees its batches when it goes."""
    weakref.finalize(dataset, output_pool.release).atexit = False
    return shortcuts.quickly_packed(with_our_options(dataset), pack)


def callback_dataset(
    core: BatchSource,
    new_sampler: Callable[[], Callable[..., list[np.ndarray]]],
    outputs: Outputs,
    pack: Pack,
    num_parallel_calls: int | None,
    inputs: Sequence = (),
) -> tf.data.Dataset:
    """Returns a dataset of `pack(sampler(core, *inputs))`, for batches that need Python."""
    # TensorFlow never lets go of a callback, so the sampler and its memory belong to the dataset.
    # An iterator that outlives the dataset makes a new sampler for each batch.
    sampler = new_sampler()
    reference = weakref.ref(sampler)

    def sample(owner: BatchSource, *values: np.ndarray) -> list[np.ndarray]:
        return (reference() or new_sampler())(owner, *values)

    def element(owner: BatchSource, _: tf.Tensor) -> object:
        return pack(call_op(owner, sample, inputs, outputs, "sample"))

    dataset = mapped(_counter(), core, element, num_parallel_calls, inline=True)
    dataset._replay_tf_sampler = sampler
    return shortcuts.quickly_packed(with_our_options(dataset), pack)


def mapped(
    dataset: tf.data.Dataset,
    core: Closable,
    function: Callable[[Any, tf.Tensor], object],
    num_parallel_calls: int | None = None,
    *,
    inline: bool = False,
) -> tf.data.Dataset:
    """Maps `function(core, element)`. The result, and all made from it, keep the core alive.

    With `inline` and no parallel calls, the function runs on the thread that asks for an element.
    """
    reference = weakref.ref(core)  # TensorFlow can keep a function for longer than its dataset.
    call = unconverted(lambda element: function(reference(), element))
    if inline and num_parallel_calls is None:
        result = shortcuts.inline_map(dataset, call)
    else:
        result = dataset.map(call, num_parallel_calls=num_parallel_calls)
    result._replay_tf_core = core
    return result


def with_our_options(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Returns the dataset with the options that it needs. They hold for a whole pipeline."""
    options = tf.data.Options()
    # Unasked, tf.data would draw a batch early: with old priorities, or before any data.
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    # The buffer has a checkpoint of its own, so an iterator's need not hold it.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    return dataset.with_options(options)


def _counter() -> tf.data.Dataset:
    """Returns an endless dataset. To repeat a short one would make a new iterator each time."""
    return tf.data.Dataset.range(1 << 62).repeat()
