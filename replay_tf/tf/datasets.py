"""Batches as a `tf.data.Dataset`."""

import functools
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import ReplayError, ReplayTimeoutError
from replay_tf.core.interfaces import BatchSource
from replay_tf.core.limiter import nap_since
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.tf import interrupts, shortcuts
from replay_tf.tf.ops import Closable, call_op, unconverted

_WAIT_SLICE_SECONDS = 0.1


def batch_outputs(plan: BatchPlan, count: int | None) -> list[tuple[tuple, Any]]:
    return [((count, *spec.shape), spec.dtype) for spec in plan.specs]


def sample_dataset(
    core: BatchSource, plan: BatchPlan, count: int, num_parallel_calls: Any
) -> tf.data.Dataset:
    """Endless (items, info) pairs."""
    new_sampler, ticks = functools.partial(type(core).batch_sampler, plan, count), None
    if (timeout := core.patience(count)) is not None:
        new_sampler = functools.partial(new_sampler, awaited=True)
        ticks = _admissions(core, _Gate(plan, count, timeout))
    outputs, pack = batch_outputs(plan, count), plan.nest.for_datasets().pack
    return endless(core, new_sampler, outputs, pack, num_parallel_calls, ticks=ticks)


def endless(
    core: BatchSource,
    new_sampler: Callable[[], Callable[..., list[np.ndarray]]],
    outputs: list[tuple[tuple, Any]],
    pack: Callable[[list], Any],
    num_parallel_calls: Any,
    *,
    inputs: Sequence = (),
    ticks: tf.data.Dataset | None = None,
) -> tf.data.Dataset:
    """What a sampler gives for the core and the values of `inputs`, again and again."""
    # TensorFlow never lets go of a callback, so the sampler and its memory belong to the dataset.
    sampler = new_sampler()
    reference = weakref.ref(sampler)

    def sample(owner: BatchSource, *values: np.ndarray) -> list[np.ndarray]:
        return (reference() or new_sampler())(owner, *values)

    def tensors(owner: BatchSource, _: Any) -> Any:
        return pack(call_op(owner, sample, inputs, outputs, "sample"))

    if ticks is None:
        ticks = tf.data.Dataset.from_tensors(True).repeat()
    batches = mapped(ticks, core, tensors, num_parallel_calls, inline=True)
    batches._replay_tf_sampler = sampler
    return shortcuts.quickly_packed(without_helper_threads(batches), pack)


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


def without_helper_threads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    # Unasked, tf.data would draw a batch early: with old priorities, or before any data.
    options.experimental_optimization.inject_prefetch = False
    # The tuner's thread can miss its cancellation, and deleting an iterator then takes a minute.
    options.autotune.enabled = False
    return dataset.with_options(options)


class _Gate:
    """Waits for the rate limiter in short slices, between which an iterator can be deleted.

    It takes the batch's allowance, so that no other caller can leave the draw after it waiting.
    """

    def __init__(self, plan: BatchPlan, count: int, timeout: float) -> None:
        self._plan, self._count, self._timeout = plan, count, timeout
        self._waited, self._lookout = 0.0, interrupts.Lookout()

    def __call__(self, core: BatchSource) -> list[np.bool_]:
        waited, self._waited = self._waited, 0.0
        if not waited:
            self._lookout.forget_signals()
        started, left = time.monotonic(), self._timeout - waited
        try:
            core.await_batch(self._plan, self._count, min(left, _WAIT_SLICE_SECONDS))
        except ReplayTimeoutError:
            if left <= _WAIT_SLICE_SECONDS:
                raise
            if self._lookout.is_signal_held_up():
                raise ReplayError("a signal interrupted the wait for a batch") from None
            self._waited = waited + nap_since(started)
            return [np.False_]
        return [np.True_]


def _admissions(core: BatchSource, gate: _Gate) -> tf.data.Dataset:
    """An element for each batch that the rate limiter lets through."""

    def is_ready(owner: BatchSource, _: Any) -> tf.Tensor:
        return call_op(owner, gate, [], [((), tf.bool)], "await_batch")[0]

    attempts = mapped(tf.data.Dataset.from_tensors(True).repeat(), core, is_ready)
    return attempts.filter(unconverted(lambda ready: ready))
