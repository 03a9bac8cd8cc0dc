"""Writes what buffers hold as a dataset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import NotEnoughDataError
from replay_tf.core.paths import PathLike, locate, new_folder
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.selecting import select_stored
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.state import State
from replay_tf.core.steps.episodes import stored_episodes
from replay_tf.formats.exported_images import fill_with_pngs, find_jpeg_leaves, take_jpegs
from replay_tf.formats.reader import Block, steps_per_block
from replay_tf.tf.base_buffer import AnyBuffer


def export_dataset(buffer: AnyBuffer, path: PathLike, *, progress: bool = False) -> None:
    """Writes the steps that are stored at the call to a new folder, as an RLDS dataset.

    `tfds.builder_from_directory` reads the result, whose one split is "train", and `load_dataset`
    gives back every step bit for bit. Images that are stored as JPEGs are written as those files.
    Priorities, keys and the assignment to streams are not kept. Other threads may go on adding,
    updating and clearing. What they drop stays in memory until the export ends.

    | In the buffer | In RLDS |
    |---|---|
    | an episode | a record. A partial one lacks `is_first` or `is_last` |
    | an episode of over 256 MB, compressed | several records, with a warning |
    | a discount of 0 before the boundary step | `is_terminal` on the boundary step |
    | a last action with no boundary step | `is_last`, and `is_terminal` if its discount is 0 |
    | the keys of a `policy_info` dict | fields of the step, unless a name is taken |
    | tuples and lists | dicts with the keys "0", "1" and so on |
    | an image that is stored as a JPEG | the same file. A leaf of `[H, W]` gets one channel |
    | other uint8 images of one or three channels | PNG |
    | other leaves | tensors, as bytes or with zlib if they are large or TFDS would round them |
    | with `history`, or a leaf of several images | the stacks as they are sampled, in pixels |
    | leaves of size 0 | nothing |

    TFDS rounds a JPEG differently from Pillow, so it gives slightly different pixels for the files
    of Minari, of LeRobot and of the `Jpeg` codec. If a leaf has JPEGs of both kinds, those unlike
    its first become PNGs.

    `load_dataset` also restores the containers, the cuts and `frames=`, from the folder's
    `replay_tf.json`. Your own classes come back as namedtuples. Pass it the same `history` to get
    single frames again. Where an episode had lost its start, the evicted frames in its first stacks
    then become padding, with a warning. The buffer's other options and statistics are not kept.

    The folder is written under a hidden name and then renamed, so only a killed process leaves
    anything behind. Into a folder that exists, or to a URL, the finished files are moved one by
    one. `dataset_info.json` comes last, since nothing reads them without it. Exporting takes the
    memory of the largest record, up to half as much again if several leaves are large, and about
    70 MB for decoded steps.

    Args:
        buffer: A `ReplayBuffer` or a drop-in buffer, whose spec has `step_type`, `observation`,
            `action`, `reward` and `discount` at its top.
        path: A new or empty folder. If the export fails, nothing is left there. A path that ends in
            `NAME/1.0.0` gives the dataset that name and version. If `tfds.load` cannot find it by
            that name, as with capitals or hyphens, a warning gives one that it can.
        progress: Whether to show a progress bar.

    Raises:
        FileExistsError: If `path` holds something.
        InvalidArgumentError: If the buffer is not in this process, or its spec does not suit RLDS.
        NotEnoughDataError: If the buffer is empty.
        ImportError: If the `datasets` extra is not installed.

    Example:
        >>> spec = replay_tf.ArraySpec((), np.int32)
        >>> fields = ["step_type", "observation", "action", "reward", "discount"]
        >>> buffer = replay_tf.ReplayBuffer(dict.fromkeys(fields, spec), 10)
        >>> keys = buffer.extend(dict.fromkeys(fields, [0, 1, 2]))
        >>> replay_tf.export_dataset(buffer, "counting/1.0.0")
        >>> len(replay_tf.load_dataset("counting", progress=False))
        3
    """
    export_shards([buffer_of(buffer, "export_dataset")], locate(path), progress)


def export_shards(shards: Sequence[Buffer], target: str, progress: bool) -> tuple[int, int]:
    """Writes the buffers as one dataset, and returns its numbers of episodes and of steps."""
    states = [shard.with_state(State.frozen) for shard in shards]
    # These need the `datasets` extra, which importing this module must not.
    from replay_tf.formats.rlds_metadata import INFO_FILE
    from replay_tf.formats.rlds_writer import RldsWriter

    layout = shards[0].layout
    selections = (selection for _, selection, *_ in _select_blocks(shards, states))
    jpeg_leaves = find_jpeg_leaves(layout, selections)
    writer = RldsWriter(layout, target, jpeg_leaves)
    num_steps = sum(len(state.steps) for state in states)
    with (
        new_folder(target, last=INFO_FILE) as folder,
        tqdm(desc="exporting", total=num_steps, unit=" steps", disable=not progress) as bar,
    ):
        if not num_steps:
            raise NotEnoughDataError("the buffer holds no steps to export")
        num_records = writer.write(_read_blocks(shards, states, jpeg_leaves, bar), folder)
    writer.warn_of_limits()
    return num_records, num_steps


def _read_blocks(
    shards: Sequence[Buffer], states: list[State], jpeg_leaves: dict[Leaf, bool], bar: tqdm
) -> Iterator[Block]:
    """Yields every step. A leaf that holds JPEGs comes as a file for each."""
    paths = shards[0].layout.nest.paths()
    for plan, selection, continues, ends in _select_blocks(shards, states):
        jpegs = {
            leaf: take_jpegs(selection, leaf, like_pillow)
            for leaf, like_pillow in jpeg_leaves.items()
        }
        leaves = dict(zip(paths, plan.build_leaves(selection)))
        for leaf, files in jpegs.items():
            leaves[leaf.path] = fill_with_pngs(files, leaves[leaf.path])
        yield Block(leaves, continues, ends=ends)
        bar.update(selection.count)


def _select_blocks(
    shards: Sequence[Buffer], states: list[State]
) -> Iterator[tuple[BatchPlan, Selection, bool, bool]]:
    """Selects every step, a few at a time, so that a long episode is never decoded whole.

    Yields:
        A plan, a selection for it to build, and whether that continues and ends an episode.
    """
    size = steps_per_block(leaf.sampled_spec for leaf in shards[0].layout.leaves)
    for shard, state in zip(shards, states):
        plan = shard.plan(Step())
        for episode in stored_episodes(state.steps, shard.layout):
            for start in episode.positions[::size]:
                stop = min(start + size, episode.positions.stop)
                positions = np.arange(start, stop, dtype=np.int64)
                selection = select_stored(state, plan, episode.stream, positions)
                yield (
                    plan,
                    selection,
                    start > episode.positions.start,
                    stop == episode.positions.stop,
                )
