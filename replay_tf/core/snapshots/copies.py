"""What `pickle` and `copy.deepcopy` carry: a snapshot, and the objects that no snapshot holds."""

from typing import Any

from replay_tf.core.buffer import Buffer
from replay_tf.core.compression.codec import portable_codec, restored_codec
from replay_tf.core.sampling.samplers import Sampler
from replay_tf.core.snapshots import buffers, handles
from replay_tf.core.store.handle_store import HandleStore


def reduced_buffer(buffer: Buffer) -> tuple:
    snapshot, codec = b"".join(buffers.capture(buffer)), portable_codec(buffer.codecs.choice)
    return rebuilt_buffer, (snapshot, buffer.layout.data_spec, codec, buffer.sampler)


def reduced_store(store: HandleStore) -> tuple:
    return rebuilt_store, (b"".join(handles.capture(store)), portable_codec(store.codecs.choice))


# Pickles name these two functions, so they must stay where they are.


def rebuilt_buffer(snapshot: bytes, data_spec: Any, codec: Any, sampler: Sampler) -> Buffer:
    loader = buffers.loader(
        len(snapshot), data_spec=data_spec, codec=restored_codec(codec), sampler=sampler
    )
    loader.feed(snapshot)
    return loader.result()


def rebuilt_store(snapshot: bytes, codec: Any) -> HandleStore:
    store = HandleStore(restored_codec(codec))
    loader = handles.restorer(store, len(snapshot))
    loader.feed(snapshot)
    loader.result()()
    return store
