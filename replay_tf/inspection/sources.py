"""Opens whatever holds a buffer: a saved file, a checkpoint, or a run's folder."""

import functools
import os

from replay_tf.core import paths
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.loading import read_shards
from replay_tf.core.snapshots import files
from replay_tf.inspection.page_folders import allocator_to_read
from replay_tf.training import run_folder
from replay_tf.training.quiet import held_stderr


def open_shards(
    path: str, name: str | None = None, directory: str | None = None
) -> tuple[str, list[Buffer]]:
    """What was read, and its buffers: one, unless it is sharded. Loading verifies every frame."""
    checkpoints = paths.join(path, run_folder.CHECKPOINTS)
    if paths.is_folder(checkpoints):
        path = checkpoints
    if (
        paths.is_file(path)
        and os.path.basename(path) == "checkpoint"
        and not files.is_snapshot(path)
    ):
        path = paths.parent(path)
    allocator_of = functools.partial(
        allocator_to_read, path, directory and paths.local_path(directory)
    )
    read = functools.partial(read_shards, allocator_of=allocator_of)
    suffix = os.path.splitext(path)[1]
    is_checkpoint_file = suffix == ".index" or suffix.startswith(".data-")
    if paths.is_file(path) and not is_checkpoint_file:
        source, shards = path, files.read(path, read, progress=False)
    else:
        if not paths.exists(path) and not paths.exists(f"{path}.index"):
            raise InvalidArgumentError(f"there is no run, checkpoint or saved buffer at {path}")
        with held_stderr():
            from replay_tf.tf.checkpoint_files import CheckpointFile
        checkpoint = CheckpointFile(path)
        source, shards = checkpoint.prefix, checkpoint.load_snapshot(read, name)
    if not shards:
        raise SnapshotError(f"every shard in {source} was down, and had no snapshot")
    return source, shards
