"""Small servers and items."""

import numpy as np
import tensorflow as tf

from replay_tf import reverb
from replay_tf.core.snapshots.stream import Snapshot, loaded
from tests.helpers import STACK, assert_same, sliding

selectors, limiters = reverb.selectors, reverb.rate_limiters


def table(name="t", sampler=None, remover=None, max_size=100, limiter=None, **options):
    sampler, remover = sampler or selectors.Uniform(), remover or selectors.Fifo()
    return reverb.Table(name, sampler, remover, max_size, limiter or limiters.MinSize(1), **options)


def served(*tables, **options):
    server = reverb.Server(tables or [table()], **options)
    return server, server.localhost_client()


def numbered(t):
    noise = np.random.default_rng(t).integers(0, 256, STACK.shape, np.uint8)
    return {"image": sliding(t) if t % 3 else noise, "t": t}


def last(writer, length):
    return {name: column[-length:] for name, column in writer.history.items()}


def write(client, times, length=1, tables=("t",), priority=1.0):
    """An item for every window of these steps."""
    writer = client.trajectory_writer(length)
    for t in times:
        writer.append(numbered(t))
        for name in tables if writer.episode_steps >= length else ():
            writer.create_item(name, priority, last(writer, length))
    writer.close()
    return writer


def sample(client, name="t"):
    """The info and the times of an item, whose images must be right."""
    ((info, (images, times)),) = client.sample(name, emit_timesteps=False)
    assert_same(images, np.stack([numbered(t)["image"] for t in times]))
    return info, times.tolist()


def drained(client, name="t"):
    return [sample(client, name)[1] for _ in range(size(client, name))]


def size(client, name="t"):
    return client.server_info()[name].current_size


def dataset(client, length=None, in_flight=1, name="t", **options):
    dtypes, shapes = (
        {"image": tf.uint8, "t": tf.int64},
        {"image": (length, *STACK.shape), "t": [length]},
    )
    return reverb.TrajectoryDataset(
        client.server_address, name, dtypes, shapes, in_flight, **options
    )


def frame_store(server):
    return server._core._contents.steps.frames


def snapshot_of(server):
    return b"".join(Snapshot(*server._core.get_state()))


def restore(server, data):
    loaded(server._core.read_state, data)()
    server._core.check_invariants()
