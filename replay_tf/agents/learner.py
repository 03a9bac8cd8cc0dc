"""Glue for TF-Agents' `Actor` and `Learner`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from numpy.typing import ArrayLike
from tf_agents.agents.tf_agent import LossInfo

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.interfaces import source_of
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling.views.base import Batch, SampleInfo, View
from replay_tf.core.spec.types import NestedArray, Steps
from replay_tf.tf.base_buffer import AnyBuffer
from replay_tf.tf.ops import needs_op, now_or_as_op, unconverted
from replay_tf.tf.sampling import Sampling
from replay_tf.tf.write_ops import add_op


def learner_arguments(
    buffer: Sampling,
    batch_size: int,
    view: View[Batch],
    *,
    prefetch: int = 2,
    priority_fn: Callable[[Batch, LossInfo], ArrayLike] | None = None,
) -> dict[str, Any]:
    """Returns the keyword arguments that make TF-Agents' `Learner` train on a buffer.

    If the buffer is prioritized, the agent also gets the importance weights. After each training
    step, the priority of each item's start then becomes its largest absolute TD error. `Learner`
    saves only the agent, so checkpoint the buffer yourself. The arguments also work after a resume.

    | Agent | Uses the weights | Reports `td_error` |
    |---|---|---|
    | `DqnAgent`, `DdqnAgent` | yes | yes |
    | `SacAgent`, `Td3Agent`, `DdpgAgent` | yes | no |
    | `CategoricalDqnAgent` | no | no |

    Args:
        buffer: A `ReplayBuffer`, a `RayReplayBuffer` or a `Mixture`.
        batch_size: The number of items in a batch.
        view: What the agent trains on. With `Sequence`, or `Episode` with its default padding,
            the agent gets the batch's `trajectory`, without the mask.
        prefetch: How many batches to draw ahead, or 0 for none. Those have older priorities.
        priority_fn: For an agent that reports no `td_error`: `priority_fn(items, loss_info)`
            returns a priority for each item, computed with TensorFlow ops. `items` is what the
            agent has just trained on.

    Returns:
        A dict to pass on as in `Learner(root_dir, train_step, agent, **arguments)`. It has
        `experience_dataset_fn`, and for a prioritized buffer also `after_train_strategy_step_fn`,
        `use_kwargs_in_agent_train` and `run_optimizer_variable_init`.

    Raises:
        InvalidArgumentError: `buffer` is no such buffer, or `priority_fn` is given but is no
            function or has no priorities to set. The first training step raises it if the agent
            reports no `td_error` where one is needed, or `priority_fn` gives another shape.
    """
    is_prioritized = source_of(buffer).is_prioritized
    if priority_fn is not None:
        require_prioritized(is_prioritized, "priority_fn")
        if not callable(priority_fn):
            raise InvalidArgumentError(f"priority_fn must be a function; got {priority_fn!r}")
    is_padded = isinstance(view, View) and view.is_padded_with_boundaries

    @unconverted
    def for_agent(items: Steps, info: SampleInfo) -> tuple[object, object]:
        """Returns what `Learner` gives the agent, and what it only passes on to `write_back`."""
        experience = items.trajectory if is_padded else items
        if not is_prioritized:
            return experience, info
        passed_on = (info, items._replace(trajectory=())) if is_padded else info
        return {"experience": experience, "weights": info.weights}, passed_on

    def dataset() -> tf.data.Dataset:
        batches = buffer.as_dataset(batch_size, view)
        if is_prioritized or is_padded:
            batches = batches.map(for_agent)
        return batches.prefetch(prefetch) if prefetch else batches

    @unconverted
    def write_back(experience: tuple[dict, Any], loss_info: LossInfo) -> None:
        arguments, info = experience  # It is what `for_agent` gave. `Learner` passes it by name.
        items = arguments["experience"]
        if is_padded:
            info, other_fields = info
            items = other_fields._replace(trajectory=items)
        if priority_fn is None:
            priorities = _largest_errors(info.keys, loss_info)
        else:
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


def _largest_errors(keys: tf.Tensor, loss_info: LossInfo) -> tf.Tensor:
    errors: Any = getattr(loss_info.extra, "td_error", ())
    if not tf.is_tensor(errors) and not isinstance(errors, tf.distribute.DistributedValues):
        raise InvalidArgumentError(
            "the agent reports no td_error in its LossInfo, so it cannot set priorities: "
            "pass priority_fn="
        )
    return tf.reduce_max(tf.reshape(abs(errors), [tf.size(keys), -1]), 1)


class Observer:
    """An observer for TF-Agents' drivers and `Actor`, which adds each trajectory to a buffer.

    It works eagerly and inside `tf.function`. It has the methods of TF-Agents' Reverb observers,
    so it can take their place.

    Args:
        buffer: A `ReplayBuffer` or a drop-in.
        stream: The only stream to add to. By default each trajectory has a step for every stream.

    Raises:
        InvalidArgumentError: `buffer` is no such buffer, or has no such stream.

    Example:
        >>> buffer = replay_tf.ReplayBuffer({"reward": replay_tf.ArraySpec((), np.float32)}, 100)
        >>> observer = replay_tf.Observer(buffer)
        >>> observer({"reward": 1.0})
        >>> len(buffer)
        1
    """

    def __init__(self, buffer: AnyBuffer, stream: int | None = None) -> None:
        self._core = buffer_of(buffer, "Observer")
        self._stream = None if stream is None else self._core.one_stream(stream)

    @unconverted
    def __call__(self, trajectory: NestedArray) -> tf.Tensor | None:
        """Adds one step, as `ReplayBuffer.add_batch` does, and with the same errors.

        Args:
            trajectory: A nest like the buffer's data spec, batched as for `add_batch`.

        Returns:
            None. Inside `tf.function` the call becomes an op, and this is the new steps' keys.
        """
        leaves = self._core.layout.nest.flatten(trajectory)
        if needs_op(leaves):
            return add_op(self._core, leaves, self._stream)
        self._core.add(leaves, self._stream)
        return None

    def flush(self) -> None:
        """Does nothing, since a step is stored by the call that brings it."""

    @unconverted
    def reset(self, write_cached_steps: bool = True) -> None:
        """Ends the episode that is under way, as `ReplayBuffer.cut` does.

        Args:
            write_cached_steps: It is ignored. The episode's steps are already stored, and stay.
        """
        now_or_as_op(self._core, functools.partial(Buffer.cut, stream=self._stream), [], "cut")

    def close(self) -> None:
        """Ends the episode that is under way. The buffer stays open."""
        self.reset()
