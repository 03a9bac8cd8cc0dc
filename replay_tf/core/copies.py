"""What `pickle` and `copy.deepcopy` carry: a snapshot, and the objects that no snapshot holds."""

import functools
from typing import Any

from replay_tf.core.buffer import Buffer
from replay_tf.core.codecs.choice import picklable
from replay_tf.core.frames.handle_store import HandleStore
from replay_tf.core.loading import read_new
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.snapshots.stream import Snapshot, loaded


def reduced_buffer(buffer: Buffer) -> tuple:
    snapshot, options = b"".join(Snapshot(*buffer.get_state())), buffer.options
    return rebuilt_buffer, (snapshot, options.data_spec, picklable(options.codec), options.sampler)


def reduced_for_child(buffer: Buffer) -> tuple:
    """Reduces a buffer that `multiprocessing` sends, so that it draws as a forked one would."""
    buffer.seeding.children += 1
    # Pickle calls the last of these with the new buffer and the second, its "state".
    return *reduced_buffer(buffer), buffer.seeding.children, None, None, _become_child


def _become_child(buffer: Buffer, number: int) -> None:
    buffer.seeding.become_child(number)


def reduced_store(store: HandleStore) -> tuple:
    return rebuilt_store, (b"".join(Snapshot(*store.get_state())), picklable(store.codec))


def rebuilt_buffer(snapshot: bytes, data_spec: Any, codec: Any, sampler: Sampler) -> Buffer:
    read = functools.partial(read_new, data_spec=data_spec, codec=codec, sampler=sampler)
    return loaded(read, snapshot)


def rebuilt_store(snapshot: bytes, codec: Any) -> HandleStore:
    loaded((store := HandleStore(codec)).read_state, snapshot)()
    return store
