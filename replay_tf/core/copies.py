"""What `pickle` and `copy.deepcopy` carry: a snapshot, and the objects that no snapshot holds."""

import functools

from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs.choice import CodecLike, picklable
from replay_tf.core.frames.handle_store import HandleStore
from replay_tf.core.loading import read_new
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.core.spec.types import NestedSpec


def reduced_buffer(buffer: Buffer) -> tuple:
    """Returns what `__reduce__` would, for a buffer."""
    snapshot = b"".join(Snapshot(*buffer.get_state()))
    options = buffer.options
    return _new_buffer, (snapshot, options.data_spec, picklable(options.codec), options.sampler)


def reduced_for_child(buffer: Buffer) -> tuple:
    """Reduces a buffer that `multiprocessing` sends, so that it draws as a forked one would."""
    buffer.seeding.children += 1
    # Pickle calls the last of these with the new buffer and the child's number, as its "state".
    return *reduced_buffer(buffer), buffer.seeding.children, None, None, _become_child


def reduced_store(store: HandleStore) -> tuple:
    """Returns what `__reduce__` would, for the store of a `FrameBuffer`."""
    return _new_store, (b"".join(Snapshot(*store.get_state())), picklable(store.codec))


def _new_buffer(
    snapshot: bytes, data_spec: NestedSpec, codec: CodecLike, sampler: Sampler
) -> Buffer:
    read = functools.partial(read_new, data_spec=data_spec, codec=codec, sampler=sampler)
    return loaded(read, snapshot)


def _become_child(buffer: Buffer, number: int) -> None:
    buffer.seeding.become_child(number)


def _new_store(snapshot: bytes, codec: CodecLike) -> HandleStore:
    store = HandleStore(codec)
    restore = loaded(store.read_state, snapshot)
    restore()
    return store
