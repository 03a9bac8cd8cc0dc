"""The full interface."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, BinaryIO

import numpy as np

from replay_tf.core import acting
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames.disk.file_pages import allocator_for
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.loading import read_new
from replay_tf.core.options import KEEP_SAVES, Options, checked_directory
from replay_tf.core.paths import PathLike
from replay_tf.core.sampling.samplers import Sampler, Uniform
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.views.base import View
from replay_tf.core.selecting import list_starts, select_stored
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.state import State
from replay_tf.core.steps.episodes import StoredEpisode, stored_episodes
from replay_tf.tf.base_buffer import BaseReplayBuffer
from replay_tf.tf.checkpoints import refuse_tracing
from replay_tf.tf.ops import add_op, call_op, effect_op, extend_op, needs_op, unconverted


class ReplayBuffer(BaseReplayBuffer):
    """A replay buffer that keeps each distinct frame once, compressed. Thread-safe.

    Args:
        data_spec: any nest of `ArraySpec` or `TensorSpec`, describing one step.
        capacity: the most steps to keep, split evenly over the streams.
        num_streams: how many environments add steps. No sample mixes two of them.
        sampler: `Uniform()` or `Prioritized(alpha, beta)`.
        codec: "auto", "none", "zstd", "snappy", or an object with `compress` and `decompress`.
        frames: how leaves are split into frames, where inference is not wanted: a stack axis, a
            pair (axis, channels) for images of several channels, "whole", "shared" or "column";
            for every image leaf, or in a dict by path ("observation/pixels").
        history: with k, steps hold single frames and samples hold stacks of the last k.
        max_bytes: a budget for memory and files together, met by evicting the oldest steps.
        rate_limiter: a `RateLimiter`, to make sampling and adding wait for each other.
        seed: for the draws.
        directory: a local folder to keep the frames in. Checkpoints then refer to its files.
        keep_saves: how many of the newest checkpoints keep their files there even if they have
            been moved or deleted. None keeps all. One that is still in its place always does.
    """

    _core: Buffer

    def __init__(
        self,
        data_spec: Any,
        capacity: int,
        *,
        num_streams: int = 1,
        sampler: Sampler = Uniform(),  # noqa: B008
        codec: Any = "auto",
        frames: Any = None,
        history: int | None = None,
        max_bytes: int | None = None,
        rate_limiter: RateLimiter | None = None,
        seed: int | None = None,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> None:
        arguments = sampler, codec, frames, history, max_bytes, rate_limiter, seed
        options = Options(data_spec, capacity, num_streams, *arguments, directory, keep_saves)
        super().__init__(Buffer(options))

    @unconverted
    def add_batch(self, step: Any, *, stream: int | None = None, priorities: Any = None) -> Any:
        """Adds one step to every stream, or to `stream` alone, and returns their int64 keys.

        Leaves are `[num_streams, ...]`; for one stream that axis is optional. Without `priorities`
        the steps get the largest so far. A refused step changes nothing.
        """
        core = self._core
        leaves = core.layout.nest.flatten(step)
        if needs_op(leaves):
            return add_op(core, leaves, stream, priorities)
        return core.add(leaves, stream, priorities)

    @unconverted
    def extend(self, steps: Any, *, stream: int | None = None, priorities: Any = None) -> Any:
        """Does what so many calls of `add_batch` would, and returns their keys.

        Leaves are `[num_streams, T, ...]`, or `[T, ...]` for one stream. The keys have those outer
        axes, as do `priorities` unless they are one number. Invalid steps change nothing; a
        timeout or a full disk leaves those that were stored before it.
        """
        core = self._core
        leaves = core.layout.nest.flatten_series(steps)
        if needs_op(leaves):
            return extend_op(core, leaves, stream, priorities)
        return core.extend(leaves, stream, priorities)

    def episodes(self) -> Iterator[Any]:
        """The episodes that are finished now, as `[T, ...]` NumPy: stream by stream, oldest first.

        Each is read in its turn, and passed over if it has lost a step by then.
        """
        core = self._core
        core.layout.require("episodes", "step_type")
        return map(core.layout.nest.pack, _finished_episodes(core))

    @unconverted
    def cut(self, stream: int | None = None) -> Any:
        """Ends the current episode of `stream`, or of every stream, where it stands."""
        if needs_op():
            return effect_op(self._core, Buffer.cut, [] if stream is None else [stream], "cut")
        return self._core.cut(stream)

    @unconverted
    def stack_observation(
        self, observation: Any, step_type: Any = None, *, stream: int | None = None
    ) -> Any:
        """With `history`: the stack that this frame would be sampled as, were it added next.

        Pass its `step_type` unless every episode is added through to its LAST step.
        """
        core, layout = self._core, self._core.layout
        if not layout.history:
            raise InvalidArgumentError("stack_observation needs a buffer made with history=")
        nest = layout.nest.children["observation"]
        leaves = nest.flatten(observation)
        if not needs_op(leaves):
            return nest.pack(acting.stack_observation(core, leaves, step_type, stream))

        def stack(owner: Buffer, kind: Any, *frames: np.ndarray) -> list[np.ndarray]:
            return acting.stack_observation(owner, list(frames), kind if has_type else None, stream)

        has_type = step_type is not None
        outputs = [
            ((*np.shape(value), layout.history), leaf.spec.dtype)
            for leaf, value in zip(layout.under("observation"), leaves)
        ]
        inputs = [step_type if has_type else 0, *leaves]
        return nest.pack(call_op(core, stack, inputs, outputs, "stack_observation"))

    def starts(self, view: View | None = None) -> np.ndarray:
        """Every key that the view can start from: stream by stream, oldest first."""
        return self._core.with_state(list_starts, self._core.plan(view))

    def prefill(self) -> contextlib.AbstractContextManager:
        """A context in which adds neither wait for the rate limiter nor count towards its ratio."""
        return self._core.limiter.prefill()

    @unconverted
    def save(self, path: PathLike | BinaryIO, *, progress: bool = False) -> None:
        """Writes all the steps while other threads go on: atomically to a path, or to a file."""
        refuse_tracing()
        files.write(Snapshot(*self._core.get_state()), path, progress)

    @classmethod
    def load(
        cls,
        path: PathLike | BinaryIO,
        *,
        data_spec: Any = None,
        codec: Any = None,
        sampler: Sampler | None = None,
        progress: bool = False,
        directory: PathLike | None = None,
        keep_saves: int | None = KEEP_SAVES,
    ) -> "ReplayBuffer":
        """Reads what `save` wrote, from a path or from where an open file stands.

        Pass `data_spec` to get your own classes back. Your own codec, or a sampler whose beta is a
        schedule, must be passed again. With a `directory`, the frames go there as they are read.
        """
        allocator = allocator_for(*checked_directory(directory, keep_saves))
        given = {"data_spec": data_spec, "codec": codec, "sampler": sampler}
        try:
            core = files.read(
                path, functools.partial(read_new, allocator=allocator, **given), progress
            )
        except BaseException:
            allocator.abandon()
            raise
        BaseReplayBuffer.__init__(buffer := cls.__new__(cls), core)
        return buffer


def _finished_episodes(core: Buffer) -> Iterator[list[np.ndarray]]:
    """Lists the episodes that are finished now, and reads each one's leaves in its turn."""
    plan = core.plan(None)
    listed_in = core.gate.state
    episodes = core.with_state(lambda state: list(stored_episodes(state.steps, core.layout)))

    def select_if_whole(state: State, episode: StoredEpisode) -> Selection | None:
        oldest = state.steps.rows.cursors["oldest"][episode.stream]
        if state is not listed_in or episode.positions.start < oldest:
            return None
        positions = np.arange(episode.positions.start, episode.positions.stop, dtype=np.int64)
        return select_stored(state, plan, episode.stream, positions)

    selections = (core.with_state(select_if_whole, one) for one in episodes if one.is_finished)
    return map(plan.build_leaves, filter(None, selections))
