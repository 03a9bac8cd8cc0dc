"""New buffers from snapshots."""

from collections.abc import Callable
from typing import Any

from replay_tf.core.buffer import SNAPSHOT_KIND, Buffer
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.options import Options
from replay_tf.core.snapshots.saving import Body, Manifest, Reading, require_kind
from replay_tf.core.snapshots.stream import Loader

# Its body is the snapshots of the shards, end to end. One of no bytes is of an empty shard.
SHARDED_KIND = "sharded replay buffer"
_READ_BYTES = 1 << 22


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
