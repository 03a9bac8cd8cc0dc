"""With `history`: the stack that a step will be sampled with, for the policy that acts on it."""

from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.spec.arrays import blank, conformed
from replay_tf.core.steps.rows import LAST, carry_history


def next_stack(earlier: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Before an episode's first step, `earlier` is blank."""
    stack = np.empty_like(earlier)
    carry_history(stack.T, earlier.T)
    stack[..., -1] = frame
    return stack


def stack_observation(
    buffer: Buffer, leaves: list, step_type: Any, stream: Any
) -> list[np.ndarray]:
    """Takes and returns the leaves of an observation, which is batched as for `Buffer.add`."""
    layout, count = buffer.layout, buffer.options.num_streams if stream is None else 1
    streams = buffer.one_stream(stream) + np.arange(count, dtype=np.int64)
    step_types = np.full(count, LAST, np.int64)  # It continues any episode that is under way.
    if step_type is not None:
        spec = layout.under("step_type")[0].spec
        step_types[:] = conformed("step_type", spec, step_type, count, False).reshape(-1)
    is_continued, arrays = buffer.predecessors(streams, step_types)
    previous, stacks = dict(zip(layout.nest.paths(), arrays)), []
    for leaf, value in zip(layout.under("observation"), leaves):
        frame = conformed(leaf.path, leaf.spec, value, count, leaf.is_image)
        earlier = blank((count, *leaf.sampled_spec.shape), leaf.spec.dtype)
        earlier[is_continued] = previous[leaf.path]
        stacks.append(next_stack(earlier[0] if frame.shape == leaf.spec.shape else earlier, frame))
    return stacks
