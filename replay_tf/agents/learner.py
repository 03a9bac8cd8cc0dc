"""Glue for TF-Agents' `Actor` and `Learner`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.interfaces import source_of
from replay_tf.core.kernels.rows import LAST
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling.views.base import SampleInfo, View
from replay_tf.tf.ops import unconverted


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
        experience = _ended_at_cuts(items.trajectory, items.mask) if is_padded else items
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


def _ended_at_cuts(steps: Any, mask: tf.Tensor) -> Any:
    """Makes the step before a cut LAST, or an agent would bootstrap from the padding's zeros."""
    if not {"step_type", "discount"} <= set(getattr(steps, "_fields", ())):
        return steps
    goes_on = tf.zeros_like(mask)
    for discount in tf.nest.flatten(steps.discount):
        goes_on |= tf.reduce_any(tf.cast(discount, bool), range(2, discount.shape.rank))
    is_cut = goes_on & mask & ~tf.pad(mask[:, 1:], [[0, 0], [0, 1]], constant_values=True)
    kinds = steps.step_type
    is_cut = tf.reshape(is_cut, mask.shape.as_list() + [1] * (kinds.shape.rank - 2))
    return steps._replace(step_type=tf.where(is_cut, tf.cast(LAST, kinds.dtype), kinds))


def _largest_errors(keys: tf.Tensor, loss_info: Any) -> tf.Tensor:
    errors: Any = getattr(loss_info.extra, "td_error", ())
    if not tf.is_tensor(errors) and not isinstance(errors, tf.distribute.DistributedValues):
        raise InvalidArgumentError(
            "the agent reports no td_error in its LossInfo, so it cannot set priorities: "
            "pass priority_fn="
        )
    return tf.reduce_max(tf.reshape(abs(errors), [tf.size(keys), -1]), 1)


class Observer:
    """Adds each trajectory it is called with. It has the methods of TF-Agents' Reverb observers."""

    def __init__(self, buffer: Any, stream: int | None = None) -> None:
        self._core = buffer_of(buffer, "Observer")
        self._stream = None if stream is None else self._core.one_stream(stream)

    def __call__(self, trajectory: Any) -> None:
        self._core.add(self._core.layout.nest.flatten(trajectory), self._stream)

    def flush(self) -> None:
        """There is never anything to flush: a step is stored by the call that brings it."""

    def reset(self, write_cached_steps: bool = True) -> None:
        """Ends the episode that is under way."""
        self._core.cut(self._stream)

    def close(self) -> None:
        """Ends the episode that is under way. The buffer stays open."""
        self.reset()
