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
) -> Reading:
    """Its result is a buffer. It takes the keywords of `Options.from_dict`."""
    require_kind(manifest, SNAPSHOT_KIND)
    buffer = Buffer(Options.from_dict(manifest, **given), allocator)
    finish = yield from buffer.read_state(manifest, body)

    def result() -> Buffer:
        finish()()
        return buffer

    return result


def read_shards(
    manifest: Manifest, body: Body, allocator_of: Callable[[Manifest, int], PageAllocator]
) -> Reading:
    """Its result is a list of bare buffers: one, or one for each shard.

    `allocator_of` takes the manifest of each, and the size of them all.
    """
    all_bytes = body.left

    def read(own: Manifest, own_body: Body) -> Reading:
        require_kind(own, SNAPSHOT_KIND)
        return read_new(own, own_body, allocator_of(own, all_bytes), is_bare=True)

    finishes: list[Callable[[], Buffer]] = []
    if manifest["kind"] != SHARDED_KIND:
        finishes.append((yield from read(manifest, body)))
    else:
        for size in (size for size in manifest["shards"] if size):
            finishes.append((loader := Loader(size, read)).result)
            for portion in body.portions(size, _READ_BYTES, "a shard"):
                yield portion
                loader.feed(portion)
    return lambda: [finish() for finish in finishes]
