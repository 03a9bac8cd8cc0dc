"""With `history`: the stack that a step will be sampled with, for the policy that acts on it."""

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core.buffer import Buffer
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.selecting import select
from replay_tf.core.spec.arrays import blank, conformed
from replay_tf.core.state import State
from replay_tf.core.steps.rows import LAST, carry_history, find_predecessors


def next_stack(earlier: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """Returns the stack that follows `earlier`, which is blank before an episode's first step."""
    stack = np.empty_like(earlier)
    carry_history(stack.T, earlier.T)
    stack[..., -1] = frame
    return stack


def stack_observation(
    buffer: Buffer, leaves: list, step_type: ArrayLike | None, stream: int | None
) -> list[np.ndarray]:
    """Returns an observation's leaves as stacks. They are batched as for `Buffer.add`."""
    layout = buffer.layout
    count = buffer.options.num_streams if stream is None else 1
    streams = buffer.one_stream(stream) + np.arange(count, dtype=np.int64)
    step_types = np.full(count, LAST, np.int64)  # It continues any episode that is under way.
    if step_type is not None:
        spec = layout.under("step_type")[0].spec
        step_types[:] = conformed("step_type", spec, step_type, count, False).reshape(-1)

    plan = buffer.plan(None)
    previous_keys = np.empty(count, np.int64)  # -1 where the step would begin an episode.

    def select_previous(state: State) -> Selection:
        find_predecessors(state.steps.rows, streams, step_types, previous_keys)
        return select(state, plan, previous_keys[previous_keys >= 0])

    previous = dict(zip(layout.nest.paths(), plan.build(buffer.with_state(select_previous))))
    stacks = []
    for leaf, value in zip(layout.under("observation"), leaves):
        frame = conformed(leaf.path, leaf.spec, value, count, leaf.is_image)
        earlier = blank((count, *leaf.sampled_spec.shape), leaf.spec.dtype)
        earlier[previous_keys >= 0] = previous[leaf.path]
        is_batched = frame.shape != leaf.spec.shape
        stacks.append(next_stack(earlier if is_batched else earlier[0], frame))
    return stacks
