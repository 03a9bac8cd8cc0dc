"""Glue for TF-Agents' `Actor` and `Learner`."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.interfaces import source_of
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling.views.base import SampleInfo, View
from replay_tf.tf.ops import add_op, effect_op, needs_op, unconverted


def learner_arguments(
    buffer: Any,
    batch_size: int,
    view: View,
    *,
    prefetch: int = 2,
    priority_fn: Callable[[Any, Any], Any] | None = None,
) -> dict:
    """Keyword arguments that make a `Learner` train on this buffer, or mixture.

    If it is prioritized, the agent gets importance weights, and each start's priority becomes the
    size of its TD error, or else what `priority_fn(items, loss_info)` gives for it. Of a view that
    is padded with boundary steps, the agent gets only the `trajectory`.
    """
    is_prioritized = source_of(buffer).is_prioritized
    if priority_fn is not None:
        require_prioritized(is_prioritized, "priority_fn")
        if not callable(priority_fn):
            raise InvalidArgumentError(f"priority_fn must be a function; got {priority_fn!r}")
    is_padded = isinstance(view, View) and view.is_padded_with_boundaries

    @unconverted
    def for_agent(items: Any, info: SampleInfo) -> tuple[Any, Any]:
        experience = items.trajectory if is_padded else items
        if not is_prioritized:
            return experience, info
        rest = (info, items._replace(trajectory=())) if is_padded else info
        return {"experience": experience, "weights": info.weights}, rest

    def dataset() -> tf.data.Dataset:
        batches = buffer.as_dataset(batch_size, view)
        if is_prioritized or is_padded:
            batches = batches.map(for_agent)
        return batches.prefetch(prefetch) if prefetch else batches

    @unconverted
    def write_back(experience: tuple[dict, Any], loss_info: Any) -> None:
        arguments, info = experience
        if is_padded:
            info, rest = info
        if priority_fn is None:
            priorities = _largest_errors(info.keys, loss_info)
        else:
            items = arguments["experience"]
            items = rest._replace(trajectory=items) if is_padded else items
            priorities = tf.convert_to_tensor(priority_fn(items, loss_info))
            if not priorities.shape.is_compatible_with(info.keys.shape):
                raise InvalidArgumentError(
                    f"priority_fn must return one priority for each item, of shape "
                    f"{info.keys.shape}; got {priorities.shape}"
                )
        buffer.update_priorities(info.keys, priorities)

    if not is_prioritized:
        return {"experience_dataset_fn": dataset}
    return {
        "experience_dataset_fn": dataset,
        "after_train_strategy_step_fn": write_back,
        "use_kwargs_in_agent_train": True,
        # That initialisation cannot pass keywords. The first training step creates the variables.
        "run_optimizer_variable_init": False,
    }


def _largest_errors(keys: tf.Tensor, loss_info: Any) -> tf.Tensor:
    errors: Any = getattr(loss_info.extra, "td_error", ())
    if not tf.is_tensor(errors) and not isinstance(errors, tf.distribute.DistributedValues):
        raise InvalidArgumentError(
            "the agent reports no td_error in its LossInfo, so it cannot set priorities: "
            "pass priority_fn="
        )
    return tf.reduce_max(tf.reshape(abs(errors), [tf.size(keys), -1]), 1)


class Observer:
    """Adds each trajectory that it is called with, eagerly or inside `tf.function`.

    It has the methods of TF-Agents' Reverb observers.

    Args:
        buffer: a buffer in this process.
        stream: the stream to add to. By default each trajectory has a step for every stream.

    Raises:
        InvalidArgumentError: if `buffer` is no such buffer, or has no such stream.
    """

    def __init__(self, buffer: Any, stream: int | None = None) -> None:
        self._core = buffer_of(buffer, "Observer")
        self._stream = None if stream is None else self._core.one_stream(stream)

    @unconverted
    def __call__(self, trajectory: Any) -> tf.Tensor | None:
        leaves = self._core.layout.nest.flatten(trajectory)
        if needs_op(leaves):
            return add_op(self._core, leaves, self._stream)
        self._core.add(leaves, self._stream)
        return None

    def flush(self) -> None:
        """There is never anything to flush: a step is stored by the call that brings it."""

    @unconverted
    def reset(self, write_cached_steps: bool = True) -> None:
        """Ends the episode that is under way."""
        if needs_op():
            effect_op(self._core, functools.partial(Buffer.cut, stream=self._stream), [], "cut")
        else:
            self._core.cut(self._stream)

    def close(self) -> None:
        """Ends the episode that is under way. The buffer stays open."""
        self.reset()
