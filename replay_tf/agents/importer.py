"""Reads the checkpoints of TF-Agents' own buffers."""

import dataclasses
import io
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.agents.pickles import read_frames
from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import SnapshotError, warn_if_left_out
from replay_tf.core.paths import PathLike
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.spec.nests import named
from replay_tf.tf.checkpoint_files import CheckpointFile, Node


@dataclasses.dataclass
class _Saved:
    rows: np.ndarray  # [time, stream]: where each step is in the tables, oldest first.
    readers: list[Callable[[np.ndarray], np.ndarray]]  # For each leaf: its values at some rows.


def import_checkpoint(path: PathLike, buffer: Any, *, name: str | None = None) -> int:
    """Adds to `buffer` the steps that a TF-Agents buffer saved, and returns how many they are.

    `path` is a checkpoint or its folder. If that holds several buffers, `name` chooses one by its
    path in the checkpoint. Everything is checked before the first step is added.
    """
    core = buffer_of(buffer, "import_checkpoint")
    node = CheckpointFile(path).find(_is_buffer, "TF-Agents buffer", name)
    saved = _tf_buffer(node, core) if "_last_id" in node.children else _python_buffer(node, core)
    kept = saved.rows[-core.options.stream_capacity :]
    warn_if_left_out("checkpoint", saved.rows.size, kept.size)
    had_steps = core.size() > 0
    with core.limiter.prefill():
        core.cut()
        for rows in kept:
            core.add([read(rows) for read in saved.readers])
        if had_steps:  # Whoever added those would go on from the last imported step.
            core.cut()
    return kept.size


def _is_buffer(node: Node) -> bool:
    return bool(node.at("_last_id") and node.at("_data_table") or node.at("_np_state", "cur_id"))


def _python_buffer(node: Node, core: Buffer) -> _Saved:
    if core.options.num_streams != 1:
        raise _misfit(f"it has one stream, but the buffer has {core.options.num_streams}")
    size, head = (int(_npy(node.value("_np_state", name))) for name in ("size", "cur_id"))
    if size == 0:
        return _Saved(np.zeros((0, 1), np.int64), [])
    storage = node.at("_storage", "_np_state")
    count = sum(name.startswith("buffer") for name in storage.children) if storage else 0
    _check_leaf_count(count, core)
    tables = [_npy(node.value("_storage", "_np_state", f"buffer{at}")) for at in range(count)]
    capacity = tables[0].shape[0] if tables[0].ndim else 0
    if not 0 < size <= capacity:
        raise SnapshotError(f"the checkpoint is damaged: it has {size} steps in {capacity} rows")
    rows = (head - size + np.arange(size)) % capacity
    readers = []
    for leaf, table in zip(core.layout.leaves, tables):
        if leaf.path == "observation" and "_frame_buffer" in node.children:
            frames = read_frames(node.value("_frame_buffer"))
            readers.append(_stack_reader(leaf, table, capacity, rows, frames))
        else:
            readers.append(_table_reader(leaf, table, capacity))
    return _Saved(rows[:, None], readers)


def _tf_buffer(node: Node, core: Buffer) -> _Saved:
    ids, added = node.value("_id_table", "_storage"), int(node.value("_last_id")) + 1
    streams = core.options.num_streams
    length = len(ids) // streams
    times = np.arange(max(added - length, 0), added)
    rows = times[:, None] % max(length, 1) + np.arange(streams) * length
    # The stream count is not saved, but every stream has the newest id, and has it once.
    saved_streams = np.count_nonzero(ids == added - 1) if added > 1 else streams
    if saved_streams != streams or len(ids) % streams or (ids[rows] != times[:, None]).any():
        raise _misfit(f"it has {saved_streams} stream(s), but the buffer has {streams}")
    storage = node.at("_data_table", "_storage")
    _check_leaf_count(sum(part.has_value for _, part in storage.walk()) if storage else 0, core)
    readers = []
    for leaf, route in zip(core.layout.leaves, core.layout.nest.routes()):
        names = ["_data_table", "_storage", *map(str, route)]
        if node.at(*names) is None:
            raise _misfit(f"it lacks {named(leaf.path)}")
        table = node.value(*names)
        readers.append(_table_reader(leaf, table, len(ids)))
        # After a single add every id is 0, and only the data shows where the streams are.
        if added == 1 and np.count_nonzero(table) != np.count_nonzero(table[rows]):
            raise _misfit(f"it has another number of streams than the buffer's {streams}")
    return _Saved(rows, readers)


def _table_reader(leaf: Leaf, table: np.ndarray, capacity: int) -> Callable:
    _check_leaf(leaf, table.shape[1:], table.dtype)
    if table.shape[:1] != (capacity,):
        raise SnapshotError(f"the checkpoint is damaged: {named(leaf.path)} has too few rows")
    return table.__getitem__


def _stack_reader(
    leaf: Leaf, hashes: np.ndarray, capacity: int, rows: np.ndarray, frames: dict[int, np.ndarray]
) -> Callable:
    if hashes.ndim != 2 or len(hashes) != capacity:
        raise _misfit(f"{named(leaf.path)} is not where the hashes of its frames are")
    for key in np.unique(hashes[rows]).tolist():
        if key not in frames or frames[key].shape[-1:] != (1,):
            raise SnapshotError(
                "the checkpoint is torn: a step refers to a frame that was not saved. That happens "
                "when PyHashedReplayBuffer is saved while it is written to; try an older one."
            )
        _check_leaf(
            leaf, (*frames[key].shape[:-1], hashes.shape[1]), frames[key].dtype, exact=False
        )
    return lambda at: np.concatenate([frames[key] for key in hashes[at[0]].tolist()], axis=-1)


def _check_leaf(leaf: Leaf, shape: tuple, dtype: np.dtype, exact: bool = True) -> None:
    # The hashed buffer keeps frames in whatever dtype they came, not in its spec's.
    fits = dtype == leaf.spec.dtype or not exact and np.can_cast(dtype, leaf.spec.dtype)
    if leaf.spec.is_string:
        fits = dtype.kind in "OSU"
    if shape != leaf.spec.shape or not fits:
        raise _misfit(
            f"{named(leaf.path)} is {dtype}{list(shape)} in it, but {leaf.spec} in the buffer"
        )


def _check_leaf_count(count: int, core: Buffer) -> None:
    paths = core.layout.nest.paths()
    if count != len(paths):
        raise _misfit(f"it has {count} fields, but the buffer has {len(paths)}: {paths}")


def _npy(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, TypeError, MemoryError) as error:
        raise SnapshotError(f"the checkpoint holds an array that cannot be read: {error}") from None


def _misfit(detail: str) -> SnapshotError:
    return SnapshotError(f"the checkpoint does not fit the buffer: {detail}")
