"""Writes what buffers hold as a dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import NotEnoughDataError
from replay_tf.core.paths import PathLike, locate, new_folder
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.selecting import select_stored
from replay_tf.core.spec.layout import Layout
from replay_tf.core.state import State
from replay_tf.core.steps.episodes import stored_episodes
from replay_tf.formats.reader import Piece, steps_per_piece


def export_dataset(buffer: Any, path: PathLike, *, progress: bool = False) -> None:
    """Writes the steps that are stored at the call to a new folder as RLDS, losslessly.

    Other threads may go on adding, updating and clearing. What they drop is kept until the end.

    Args:
        buffer: a buffer in this process, whose spec has the fields of a `Trajectory`.
        path: a new or empty folder. If the export fails, nothing is left there.
        progress: whether to show a progress bar.

    Raises:
        FileExistsError: if `path` holds something.
        InvalidArgumentError: if the buffer or its spec does not suit RLDS.
        NotEnoughDataError: if the buffer is empty.
    """
    export_shards([buffer_of(buffer, "export_dataset")], locate(path), progress)


def export_shards(shards: Sequence[Buffer], target: str, progress: bool) -> tuple[int, int]:
    """As one dataset. It returns how many episodes and steps that has."""
    states = [shard.with_state(State.frozen) for shard in shards]
    from replay_tf.formats.rlds_shards import INFO_FILE  # Only now is the extra needed.
    from replay_tf.formats.rlds_writer import RldsWriter

    writer, steps = RldsWriter(shards[0].layout, target), 0
    total = sum(len(state.steps) for state in states)
    with (
        new_folder(target, last=INFO_FILE) as folder,
        tqdm(desc="exporting", total=total, unit=" steps", disable=not progress) as bar,
    ):

        def counted_pieces() -> Iterator[Piece]:
            nonlocal steps
            for shard, state in zip(shards, states):
                for piece in _pieces(state, shard.plan(Step()), shard.layout):
                    yield piece
                    steps += piece.steps
                    bar.update(piece.steps)

        episodes = writer.write(counted_pieces(), folder)
        if not episodes:
            raise NotEnoughDataError("the buffer holds no steps to export")
    return episodes, steps


def _pieces(state: State, step_plan: BatchPlan, layout: Layout) -> Iterator[Piece]:
    """Yields every step, a few at a time, so that a long episode is never decoded whole."""
    paths = layout.nest.paths()
    size = steps_per_piece(leaf.sampled_spec for leaf in layout.leaves)
    for episode in stored_episodes(state.steps, layout):
        for start in range(0, len(episode.positions), size):
            part = episode.positions[start : start + size]
            positions = np.arange(part.start, part.stop, dtype=np.int64)
            selection = select_stored(state, step_plan, episode.stream, positions)
            leaves = step_plan.build_leaves(selection)
            yield Piece(dict(zip(paths, leaves)), start > 0)
