"""Opens whatever holds a buffer, only to read it: a saved file, a checkpoint, or a run's folder."""

import functools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from replay_tf.core import paths
from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.frames.disk.file_pages import FilePages, ReadOnlyPages
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.frames.saved_pages import files_named
from replay_tf.core.loading import read_shards
from replay_tf.core.selecting import list_starts, select
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.saving import Manifest
from replay_tf.training import run_folder
from replay_tf.training.quiet import held_stderr

_DECODED_BYTES = 1 << 24


def open_shards(path: str, name: str | None, directory: str | None) -> tuple[str, list[Buffer]]:
    """Loads the buffer at `path`, which verifies every frame but for decoding JPEGs.

    Args:
        path: A saved file, a run's folder, or a checkpoint's prefix, folder or any of its files.
        name: Which buffer to load, if a checkpoint holds several.
        directory: Where the buffer's page files are, if they have moved apart from the checkpoint.

    Returns:
        The file or checkpoint that was read, and a buffer for each shard. Most have only one.
    """
    if paths.is_folder(paths.join(path, run_folder.CHECKPOINTS)):
        path = paths.join(path, run_folder.CHECKPOINTS)
    if os.path.basename(path) == "checkpoint" and paths.is_file(path):
        path = path if files.is_snapshot(path) else paths.parent(path)
    given_folder = paths.local_path(directory) if directory else None
    allocator_of = functools.partial(_allocator_for, path, given_folder)
    read = functools.partial(read_shards, allocator_of=allocator_of)
    suffix = os.path.splitext(path)[1]
    if paths.is_file(path) and suffix != ".index" and not suffix.startswith(".data-"):
        shards = files.read(path, read, progress=False)
    elif paths.exists(path) or paths.exists(f"{path}.index"):
        with held_stderr():  # Only a checkpoint needs TensorFlow.
            from replay_tf.tf.checkpoint_files import CheckpointFile
        checkpoint = CheckpointFile(path)
        path = checkpoint.prefix
        shards = checkpoint.load_snapshot(read, name)
    else:
        raise InvalidArgumentError(f"there is no run, checkpoint or saved buffer at {path}")
    if not shards:
        raise SnapshotError(f"every shard in {path} was down, and had no snapshot")
    return path, shards


def decode_jpegs(shard: Buffer) -> None:
    """Decodes every step of a buffer that holds JPEGs, and so raises if one is damaged."""
    if shard.is_slow_to_decode():
        plan = shard.plan(None)
        keys = shard.with_state(list_starts, plan)
        count = max(_DECODED_BYTES // shard.layout.sampled_bytes, 1)
        for start in range(0, len(keys), count):
            plan.build(shard.with_state(select, plan, keys[start : start + count]))


def _allocator_for(
    path: str, given_folder: Path | None, manifest: Manifest, snapshot_bytes: int
) -> PageAllocator:
    """Returns the home of one shard's pages: its own page files, memory, or a temporary folder."""
    if names := files_named(manifest["store"]):
        saved_in = Path(manifest["store"]["directory"])
        if given_folder:
            folders = [given_folder, given_folder / saved_in.name]
        else:
            folders = list(_folders_near(path, saved_in))
        found = (one for one in folders if any(os.path.exists(one / name) for name in names))
        return ReadOnlyPages(str(next(found, given_folder or saved_in)))
    if snapshot_bytes < _max_bytes_in_memory():
        return PageAllocator()
    scratch = tempfile.mkdtemp(prefix="replay_tf-")
    allocator = FilePages(scratch, keep_saves=1)
    weakref.finalize(allocator, shutil.rmtree, scratch, ignore_errors=True)
    return allocator


def _folders_near(path: str, saved_in: Path) -> Iterator[Path]:
    """Yields where the folder `saved_in` may be, if it has moved along with the checkpoint."""
    if not paths.is_url(path):
        start = Path(paths.resolved(path))
        for above in (start, *start.parents):
            yield above  # The checkpoints may be in the folder itself.
            for count in range(1, len(saved_in.parts)):
                yield above.joinpath(*saved_in.parts[-count:])


def _max_bytes_in_memory() -> float:
    if os.name != "posix":
        return float("inf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
