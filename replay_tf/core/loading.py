"""New buffers from snapshots."""

import functools
from collections.abc import Callable
from typing import Any

from replay_tf.core.buffer import SNAPSHOT_KIND, Buffer
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames.disk.file_pages import allocator_for
from replay_tf.core.frames.disk.mapped_file import MappedFile
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.options import Options, checked_directory
from replay_tf.core.paths import BinaryFile, PathLike
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.saving import Body, Manifest, Reading, require_kind
from replay_tf.core.snapshots.stream import Loader

# Its body is the snapshots of the shards, end to end. One of no bytes is of an empty shard.
SHARDED_KIND = "sharded replay buffer"
_READ_BYTES = 1 << 22


def load(
    path: PathLike | BinaryFile,
    memory_map: bool,
    directory: PathLike | None,
    keep_saves: int | None,
    progress: bool,
    **given: Any,
) -> Buffer:
    """Does the work of `ReplayBuffer.load`. It also takes the keywords of `Options.from_dict`."""
    directory, keep_saves = checked_directory(directory, keep_saves)
    if memory_map and directory:
        raise InvalidArgumentError("memory_map= leaves the frames in the file; pass no directory=")
    allocator = MappedFile(path) if memory_map else allocator_for(directory, keep_saves)
    read = functools.partial(read_new, allocator=allocator, **given)
    try:
        if isinstance(allocator, MappedFile):
            return files.read_as_asked(allocator.file, read, progress)
        return files.read(path, read, progress)
    except BaseException:
        allocator.abandon()
        raise


def read_new(
    manifest: Manifest, body: Body, allocator: PageAllocator | None = None, **given: Any
) -> Reading[Buffer]:
    """Reads a snapshot into a new buffer. It takes the keywords of `Options.from_dict`."""
    require_kind(manifest, SNAPSHOT_KIND)
    buffer = Buffer(Options.from_dict(manifest, **given), allocator)
    restore = yield from buffer.read_state(manifest, body)
    restore()
    return buffer


def read_shards(
    manifest: Manifest, body: Body, allocator_of: Callable[[Manifest, int], PageAllocator]
) -> Reading[list[Buffer]]:
    """Reads a snapshot into one buffer, or one for each shard, with portable options.

    `allocator_of` takes the manifest of each, and the size of them all.
    """
    all_bytes = body.left

    def read_one(own: Manifest, own_body: Body) -> Reading[Buffer]:
        require_kind(own, SNAPSHOT_KIND)
        return read_new(own, own_body, allocator_of(own, all_bytes), is_portable=True)

    if manifest["kind"] != SHARDED_KIND:
        return [(yield from read_one(manifest, body))]
    buffers = []
    sizes = [size for size in manifest["shards"] if size]
    for size in sizes:
        loader = Loader(size, read_one)
        for portion in body.portions(size, _READ_BYTES, "a shard"):
            yield portion
            loader.feed(portion)
        buffers.append(loader.result())
    yield from body.verify_checksum()
    return buffers
