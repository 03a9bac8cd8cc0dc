"""Batches as a `tf.data.Dataset`."""

import functools
import time
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import ReplayError, ReplayTimeoutError
from replay_tf.core.limiter import nap_since
from replay_tf.core.recipes import Recipe
from replay_tf.tf import interrupts, shortcuts
from replay_tf.tf.ops import call_op, unconverted

_WAIT_SLICE_SECONDS = 0.1


def batch_outputs(recipe: Recipe, count: int | None) -> list[tuple[tuple, Any]]:
    return [((count, *spec.shape), spec.dtype) for spec in recipe.specs]


def sample_dataset(
    core: Any, recipe: Recipe, count: int, num_parallel_calls: Any
) -> tf.data.Dataset:
    """Endless (items, info) pairs."""
    new_sampler = functools.partial(type(core).batch_source, recipe, count)
    ticks = None
    if core.throttle:
        core.throttle.check_batch(count)
        ticks = _ticks_when_ready(core, recipe, count)
    outputs = batch_outputs(recipe, count)
    return endless(core, new_sampler, outputs, recipe.nest.pack, num_parallel_calls, ticks)


def endless(
    core: Any,
    new_sampler: Callable[[], Callable[[Any], list[np.ndarray]]],
    outputs: list[tuple[tuple, Any]],
    pack: Callable[[list], Any],
    num_parallel_calls: Any,
    ticks: tf.data.Dataset | None = None,
) -> tf.data.Dataset:
    """What a sampler gives for the core, again and again."""
    # TensorFlow never lets go of a callback, so the sampler and its memory belong to the dataset.
    sampler = new_sampler()
    reference = weakref.ref(sampler)

    def sample(owner: Any) -> list[np.ndarray]:
        return (reference() or new_sampler())(owner)

    def tensors(owner: Any, _: Any) -> Any:
        return pack(call_op(owner, sample, [], outputs, "sample"))

    if ticks is None:
        ticks = tf.data.Dataset.from_tensors(True).repeat()
    batches = mapped(ticks, core, tensors, num_parallel_calls, inline=True)
    batches._replay_tf_sampler = sampler
    return shortcuts.quickly_packed(without_helper_threads(batches), pack)


def mapped(
    dataset: tf.data.Dataset,
    core: Any,
    function: Callable[..., Any],
    num_parallel_calls: Any = None,
    *,
    inline: bool = False,
) -> tf.data.Dataset:
    """Maps `function(core, element)`. The dataset keeps the function, so the core is only lent."""
    lent = [core]
    call = unconverted(lambda element: function(lent[0], element))
    try:
        if inline and num_parallel_calls is None:
            return shortcuts.inline_map(dataset, call)
        return dataset.map(call, num_parallel_calls=num_parallel_calls)
    finally:
        lent.clear()


def without_helper_threads(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    # Unasked, tf.data would draw a batch early: with old priorities, or before any data.
    options.experimental_optimization.inject_prefetch = False
    # The tuner's thread can miss its cancellation, and deleting an iterator then takes a minute.
    options.autotune.enabled = False
    return dataset.with_options(options)


class _Gate:
    """Waits for the rate limiter in short slices, between which an iterator can be deleted."""

    def __init__(self, recipe: Recipe, count: int) -> None:
        self._recipe, self._count = recipe, count
        self._waited = 0.0

    def __call__(self, core: Any) -> list[np.bool_]:
        waited, self._waited = self._waited, 0.0
        if not waited:
            interrupts.watch.forget_signals()
        started, left = time.monotonic(), core.throttle.limiter.timeout - waited
        try:
            core.await_batch(self._recipe, self._count, min(left, _WAIT_SLICE_SECONDS))
        except ReplayTimeoutError:
            if left <= _WAIT_SLICE_SECONDS:
                raise
            if interrupts.watch.is_signal_held_up():
                raise ReplayError("a signal interrupted the wait for a batch") from None
            self._waited = waited + nap_since(started)
            return [np.False_]
        return [np.True_]


def _ticks_when_ready(core: Any, recipe: Recipe, count: int) -> tf.data.Dataset:
    interrupts.watch.start()
    gate = _Gate(recipe, count)

    def is_ready(owner: Any, _: Any) -> tf.Tensor:
        return call_op(owner, gate, [], [((), tf.bool)], "await_batch")[0]

    attempts = mapped(tf.data.Dataset.from_tensors(True).repeat(), core, is_ready)
    return attempts.filter(unconverted(lambda ready: ready))
