"""Opens whatever holds a buffer: a saved file, a checkpoint, or a run's folder."""

import functools
import os

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.loading import read_shards
from replay_tf.core.paths import Location, local_path
from replay_tf.core.snapshots import files
from replay_tf.inspection.page_folders import allocator_to_read
from replay_tf.training import run_folder
from replay_tf.training.quiet import held_stderr


def open_shards(
    path: Location, name: str | None = None, directory: str | None = None
) -> tuple[str, list[Buffer]]:
    """What was read, and its buffers: one, unless it is sharded. Loading verifies every frame."""
    if (path / run_folder.CHECKPOINTS).is_folder():
        path /= run_folder.CHECKPOINTS
    if path.is_file() and path.name == "checkpoint" and not files.is_snapshot(path):
        path = path.parent
    allocator_of = functools.partial(allocator_to_read, path, directory and local_path(directory))
    read = functools.partial(read_shards, allocator_of=allocator_of)
    suffix = os.path.splitext(path.name)[1]
    is_checkpoint_file = suffix == ".index" or suffix.startswith(".data-")
    if path.is_file() and not is_checkpoint_file:
        source, shards = str(path), files.read(path, read, progress=False)
    else:
        if not path.exists() and not path.with_ending(".index").exists():
            raise InvalidArgumentError(f"there is no run, checkpoint or saved buffer at {path}")
        with held_stderr():
            from replay_tf.tf.checkpoint_files import CheckpointFile
        checkpoint = CheckpointFile(path)
        source, shards = checkpoint.prefix, checkpoint.load_snapshot(read, name)
    if not shards:
        raise SnapshotError(f"every shard in {source} was down, and had no snapshot")
    return source, shards
