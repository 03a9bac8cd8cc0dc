"""The stack that a step would be sampled with, for the policy that is about to act on it."""

from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.kernels.blocks import NEXT, OPEN_START
from replay_tf.core.kernels.rows import FIRST, IS_ENDING, LAST
from replay_tf.core.sampling.samplers import Uniform
from replay_tf.core.sampling.slabs import fresh_slab
from replay_tf.core.sampling.views import Step
from replay_tf.core.spec.arrays import conformed
from replay_tf.core.spec.layout import Layout


def stack_observation(
    buffer: Buffer, leaves: list, step_type: Any, stream: Any
) -> list[np.ndarray]:
    """Takes and returns the leaves of an observation, which is batched as for `Buffer.add`."""
    layout, total = buffer.layout, buffer.shape.streams
    streams = np.arange(total) if stream is None else np.array([buffer.checked_stream(stream)])
    observed = layout.under("observation")
    frames = [
        conformed(leaf.path, leaf.spec, value, len(streams), leaf.is_image)
        for leaf, value in zip(observed, leaves)
    ]
    step_types = np.full(len(streams), -1)
    if step_type is not None:
        spec = layout.under("step_type")[0].spec
        step_types[:] = conformed("step_type", spec, step_type, len(streams), False).reshape(-1)
    recipe = buffer.recipe(Step())
    with buffer.lock:
        cursors = buffer.contents.storage.steps.rows.cursors[streams]
        continued = np.flatnonzero(
            (cursors[:, OPEN_START] < cursors[:, NEXT]) & (step_types != FIRST)
        )
        keys = (cursors[continued, NEXT] - 1) * total + streams[continued]
        selection = buffer.contents.select(recipe, keys, np.ones(len(keys)))
    previous = dict(zip(layout.nest.paths(), recipe.build(selection, Uniform(), fresh_slab)))
    has_ended = selection.rows[:, 0, 0] & IS_ENDING != 0
    is_linked = ~has_ended | np.isin(step_types[continued], (LAST, -1))
    stacks = []
    for leaf, frame in zip(observed, frames):
        stack = np.zeros((len(streams), *leaf.sampled_spec.shape), leaf.spec.dtype)
        stack[continued[is_linked], ..., :-1] = previous[leaf.path][is_linked, ..., 1:]
        stack[..., -1] = frame
        stacks.append(stack[0] if frame.shape == leaf.spec.shape else stack)
    return stacks


def require_history(layout: Layout) -> None:
    if not layout.history:
        raise InvalidArgumentError("stack_observation needs a buffer made with history=")
