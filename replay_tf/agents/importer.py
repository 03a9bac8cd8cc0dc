"""Reads the checkpoints of TF-Agents' own buffers."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import SnapshotError, warn_if_left_out
from replay_tf.core.paths import PathLike
from replay_tf.core.spec.arrays import numeric_spec
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.spec.nests import named
from replay_tf.tf.base_buffer import AnyBuffer
from replay_tf.tf.checkpoint_files import CheckpointFile, Node

_LeafReader = Callable[[np.ndarray], np.ndarray]  # It gives one leaf's values at some rows.


class _SavedSteps(NamedTuple):
    rows: np.ndarray  # [time, stream]: where each step is in the saved tables, oldest first.
    readers: list[_LeafReader]


def import_checkpoint(path: PathLike, buffer: AnyBuffer, *, name: str | None = None) -> int:
    """Adds to a buffer the steps that one of TF-Agents' buffers saved.

    It reads `TFUniformReplayBuffer`, `PyUniformReplayBuffer` and `PyHashedReplayBuffer`, but not
    the episodic buffer. Everything is checked before the first step is added. The steps are added
    oldest first, after any that the buffer has, and bypass its rate limiter. If they do not all
    fit, the newest are kept, with a warning.

    Restoring such a checkpoint into one of our buffers raises, where TensorFlow would have left the
    buffer empty. So leave the buffer out of that restore, and call this function once.

    The old tables are read whole, which takes as much memory as the old buffer did. The hashed
    buffer's frames are a pickle, from which only NumPy arrays are admitted.

    Args:
        path: A checkpoint's prefix, one of its files, or a folder, whose latest is then read.
        buffer: A `ReplayBuffer` or a drop-in, with the saved spec and number of streams.
        name: The saved buffer's path in the checkpoint, such as "replay", if that holds several.

    Returns:
        The number of steps that were added.

    Raises:
        FileNotFoundError: There is no checkpoint at `path`.
        SnapshotError: The checkpoint is damaged, holds no such buffer, or does not fit `buffer`.
        InvalidArgumentError: `buffer` is no such buffer, TensorFlow cannot read such a path, or
            `name` does not choose one of the saved buffers. The message then lists them.
    """
    core = buffer_of(buffer, "import_checkpoint")
    node = CheckpointFile(path).find(_is_buffer, "TF-Agents buffer", name)
    read_steps = _read_tf_buffer if "_last_id" in node.children else _read_python_buffer
    saved = read_steps(node, core)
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
    is_tf_buffer = node.at("_last_id") and node.at("_data_table")
    return bool(is_tf_buffer or node.at("_np_state", "cur_id"))


def _read_python_buffer(node: Node, core: Buffer) -> _SavedSteps:
    if core.options.num_streams != 1:
        raise _misfit(f"it has one stream, but the buffer has {core.options.num_streams}")
    size, head = (int(_read_array(node.value("_np_state", name))) for name in ("size", "cur_id"))
    if size == 0:
        return _SavedSteps(np.zeros((0, 1), np.int64), [])
    storage = node.at("_storage", "_np_state")
    count = sum(name.startswith("buffer") for name in storage.children) if storage else 0
    _check_leaf_count(count, core)
    tables = [
        _read_array(node.value("_storage", "_np_state", f"buffer{at}")) for at in range(count)
    ]
    capacity = tables[0].shape[0] if tables[0].ndim else 0
    if not 0 < size <= capacity:
        raise SnapshotError(f"the checkpoint is damaged: it has {size} steps in {capacity} rows")
    rows = (head - size + np.arange(size)) % capacity
    readers = []
    for leaf, table in zip(core.layout.leaves, tables):
        if leaf.path == "observation" and "_frame_buffer" in node.children:
            frames = _unpickle_frames(node.value("_frame_buffer"))
            readers.append(_stack_reader(leaf, table, capacity, rows, frames))
        else:
            readers.append(_table_reader(leaf, table, capacity))
    return _SavedSteps(rows[:, None], readers)


def _read_tf_buffer(node: Node, core: Buffer) -> _SavedSteps:
    ids = node.value("_id_table", "_storage")
    added = int(node.value("_last_id")) + 1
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
    return _SavedSteps(rows, readers)


def _table_reader(leaf: Leaf, table: np.ndarray, capacity: int) -> _LeafReader:
    _check_leaf(leaf, table.shape[1:], table.dtype)
    if table.shape[:1] != (capacity,):
        raise SnapshotError(f"the checkpoint is damaged: {named(leaf.path)} has too few rows")
    return table.__getitem__


def _stack_reader(
    leaf: Leaf, hashes: np.ndarray, capacity: int, rows: np.ndarray, frames: dict[int, np.ndarray]
) -> _LeafReader:
    """Returns a reader of the stacks that the hashed buffer saved as the hashes of their frames."""
    if hashes.ndim != 2 or len(hashes) != capacity:
        raise _misfit(f"{named(leaf.path)} is not where the hashes of its frames are")
    for key in np.unique(hashes[rows]).tolist():
        if key not in frames or frames[key].shape[-1:] != (1,):
            raise SnapshotError(
                "the checkpoint is torn: a step refers to a frame that was not saved. That happens "
                "when PyHashedReplayBuffer is saved while it is written to; try an older one."
            )
        stack_shape = (*frames[key].shape[:-1], hashes.shape[1])
        # The hashed buffer keeps frames in whatever dtype they came, not in its spec's.
        _check_leaf(leaf, stack_shape, frames[key].dtype, may_cast=True)
    return lambda at: np.concatenate([frames[key] for key in hashes[at[0]].tolist()], axis=-1)


def _check_leaf(leaf: Leaf, shape: tuple, dtype: np.dtype, may_cast: bool = False) -> None:
    fits = np.can_cast(dtype, leaf.spec.dtype) if may_cast else dtype == leaf.spec.dtype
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


def _read_array(data: bytes) -> np.ndarray:
    try:
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    except (ValueError, TypeError, MemoryError) as error:
        raise SnapshotError(f"the checkpoint holds an array that cannot be read: {error}") from None


def _misfit(detail: str) -> SnapshotError:
    return SnapshotError(f"the checkpoint does not fit the buffer: {detail}")


class _Recorded:
    """Stands in for a NumPy dtype or array, whose own unpickling trusts its input too far."""

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: tuple) -> None:
        self.state = state


_ADMITTED = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


# This is the pure-Python unpickler, as the compiled one sizes a table by an index in the file.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Callable[..., _Recorded]:
        if (module, name) not in _ADMITTED:
            raise SnapshotError(
                f"the checkpoint's frames name {module}.{name}; only NumPy arrays are admitted"
            )
        # A pickle can alter what it gets here, so it gets a new function and not the class.
        return lambda *arguments: _Recorded(*arguments)


def _unpickle_frames(data: bytes) -> dict[int, np.ndarray]:
    """Returns by hash the frames in a pickle of TF-Agents' `FrameBuffer`, and runs no code."""
    try:
        table = _Unpickler(io.BytesIO(data)).load()
        return {int(key): _recorded_array(frame) for key, (frame, _) in table.items()}
    except SnapshotError:
        raise
    except Exception as error:  # Unpickling damaged data can raise nearly anything.
        raise SnapshotError(f"the checkpoint's frames are damaged: {error!r:.200}") from error


def _recorded_array(recorded: _Recorded) -> np.ndarray:
    _, shape, dtype, is_fortran, data = recorded.state
    spec = numeric_spec(shape, str(dtype.arguments[0]))
    array = np.frombuffer(data, spec.dtype.newbyteorder(dtype.state[1]))
    return array.reshape(spec.shape, order="F" if is_fortran else "C")
