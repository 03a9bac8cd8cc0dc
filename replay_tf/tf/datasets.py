"""Batches as a `tf.data.Dataset`."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.interfaces import BatchSource
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import output_pool
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.tf import shortcuts
from replay_tf.tf.native.sample_op import Batches, sample_op
from replay_tf.tf.ops import Closable, Outputs, call_op, unconverted

_MOST_CALLS = 1 << 62
Pack = Callable[[list], Any]  # Makes an element of a list of tensors.


def batch_outputs(plan: BatchPlan, count: int | None) -> list[tuple[tuple, Any]]:
    return [((count, *spec.shape), spec.dtype) for spec in plan.specs]


def sample_dataset(
    core: BatchSource, plan: BatchPlan, count: int, num_parallel_calls: int | None
) -> tf.data.Dataset:
    """Endless (items, info) pairs."""
    pack = plan.nest.for_datasets().pack
    if isinstance(core, LocalSource):
        return local_dataset(core, Batches(plan, count), pack, num_parallel_calls)
    new_sampler = functools.partial(type(core).batch_sampler, plan, count)
    return callback_dataset(core, new_sampler, batch_outputs(plan, count), pack, num_parallel_calls)


def local_dataset(
    core: LocalSource,
    batches: Batches,
    pack: Pack,
    num_parallel_calls: int | None,
    wanted: Callable[[list[tf.Tensor]], list[tf.Tensor]] = list,
) -> tf.data.Dataset:
    """Returns what the sampling op gives, again and again. `wanted` chooses among its outputs.

    In place of parallel calls it reads so many batches ahead. Helper threads already share each
    batch among the cores, and to build one at a time keeps less memory in the processor's cache.
    """
    batches = batches._replace(timeout=core.sample_timeout(batches.size))

    def element(owner: LocalSource, _: tf.Tensor) -> Any:
        tensors = sample_op(owner, batches)
        if batches.timeout is None:
            return pack(wanted(tensors))
        return pack(wanted(tensors[:-1])), tensors[-1]

    dataset = mapped(_ticks(), core, element, inline=True)
    if batches.timeout is not None:
        dataset = dataset.filter(unconverted(lambda _, is_ready: is_ready))
        dataset = dataset.map(unconverted(lambda element, _: element))
    if num_parallel_calls is not None:
        if not tf.is_tensor(num_parallel_calls) and num_parallel_calls != tf.data.AUTOTUNE:
            limits.whole_number("num_parallel_calls", num_parallel_calls, 1, _MOST_CALLS)
        dataset = dataset.prefetch(num_parallel_calls)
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
    """Returns what a Python sampler gives for the core and `inputs`, again and again."""
    # TensorFlow never lets go of a callback, so the sampler and its memory belong to the dataset.
    sampler = new_sampler()
    reference = weakref.ref(sampler)

    def sample(owner: BatchSource, *values: np.ndarray) -> list[np.ndarray]:
        return (reference() or new_sampler())(owner, *values)

    def tensors(owner: BatchSource, _: Any) -> Any:
        return pack(call_op(owner, sample, inputs, outputs, "sample"))

    batches = mapped(_ticks(), core, tensors, num_parallel_calls, inline=True)
    batches._replay_tf_sampler = sampler
    return shortcuts.quickly_packed(with_our_options(batches), pack)


def mapped(
    dataset: tf.data.Dataset,
    core: Closable,
    function: Callable[..., Any],
    num_parallel_calls: Any = None,
    *,
    inline: bool = False,
) -> tf.data.Dataset:
    """Maps `function(core, element)`. The result keeps the core alive, as all made from it do."""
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


def _ticks() -> tf.data.Dataset:
    """Returns an endless dataset. To repeat a short one would make a new iterator each time."""
    return tf.data.Dataset.range(1 << 62).repeat()
