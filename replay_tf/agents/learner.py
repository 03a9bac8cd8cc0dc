"""Glue for TF-Agents' `Actor` and `Learner`."""

from typing import Any

import tensorflow as tf

from replay_tf.core.buffer import buffer_of
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.interfaces import source_of
from replay_tf.core.sampling.views.base import SampleInfo, View
from replay_tf.tf.ops import unconverted


def learner_arguments(buffer: Any, batch_size: int, view: View, *, prefetch: int = 2) -> dict:
    """Keyword arguments that make a `Learner` train on this buffer.

    If it is prioritized, the agent gets importance weights, and the size of each TD error becomes
    that step's priority.
    """

    def dataset() -> tf.data.Dataset:
        batches = buffer.as_dataset(batch_size, view)
        if is_prioritized:
            batches = batches.map(_with_weights)
        return batches.prefetch(prefetch) if prefetch else batches

    @unconverted
    def write_back(experience: tuple[Any, SampleInfo], loss_info: Any) -> None:
        errors: Any = getattr(loss_info.extra, "td_error", ())
        if not tf.is_tensor(errors) and not isinstance(errors, tf.distribute.DistributedValues):
            raise InvalidArgumentError(
                "the agent reports no td_error in its LossInfo, so it cannot set priorities"
            )
        keys = experience[1].keys
        largest = tf.reduce_max(tf.reshape(abs(errors), [tf.size(keys), -1]), 1)
        buffer.update_priorities(keys, largest)

    is_prioritized = source_of(buffer).options.is_prioritized
    if not is_prioritized:
        return {"experience_dataset_fn": dataset}
    return {
        "experience_dataset_fn": dataset,
        "after_train_strategy_step_fn": write_back,
        "use_kwargs_in_agent_train": True,
        # That initialisation cannot pass keywords. The first training step creates the variables.
        "run_optimizer_variable_init": False,
    }


@unconverted
def _with_weights(items: Any, info: SampleInfo) -> tuple[dict[str, Any], SampleInfo]:
    return {"experience": items, "weights": info.weights}, info


class Observer:
    """Adds each trajectory it is called with. It has the methods of TF-Agents' Reverb observers."""

    def __init__(self, buffer: Any, stream: int | None = None) -> None:
        self._core = buffer_of(buffer)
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
