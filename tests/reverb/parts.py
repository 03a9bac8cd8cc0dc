"""Small servers and items, and a check that a server's insides are consistent."""

import multiprocessing
import time
import warnings

import numpy as np
import tensorflow as tf

from replay_tf import reverb
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.core.tables import table_kernels
from tests.helpers import STACK, assert_same, sliding
from tests.invariants import check_frames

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
    """Appends the steps of these times, and makes an item of every window of them."""
    writer = client.trajectory_writer(length)
    for t in times:
        writer.append(numbered(t))
        for name in tables if writer.episode_steps >= length else ():
            writer.create_item(name, priority, last(writer, length))
    writer.close()
    return writer


def sample(client, name="t"):
    """Returns the info and the times of a sampled item, whose images must be right."""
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


class Fork:
    """A forked process that runs `function(tell, *arguments)`. It is quicker than a new one."""

    def __init__(self, function, *arguments):
        context = multiprocessing.get_context("fork")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=function, args=(theirs.send, *arguments))
        with theirs, warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # This process has threads.
            self.process.start()

    def told(self):
        assert self._pipe.poll(120)
        return self._pipe.recv()

    def join(self):
        self.process.join(120)
        assert self.process.exitcode == 0

    def kill(self):
        self.process.kill()
        self.process.join()


def serve(tell, port=None, *tables):
    """Is what a `Fork` runs to be a server."""
    server = reverb.Server(tables or [table()], port)
    tell(server.port)
    server.wait()


def eventually(is_true):
    deadline = time.monotonic() + 120
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def frame_store(server):
    return server._core._contents.steps.frames


def snapshot_of(server):
    return b"".join(Snapshot(*server._core.get_state()))


def restore(server, data):
    loaded(server._core.read_state, data)()
    check_invariants(server)


def check_invariants(server):
    """Asserts that the reference counts, the trees and the lists all agree with the items."""
    with server._core._lock:
        contents = server._core._contents
        steps = contents.steps
        references, _ = steps.count_references(contents.all_spans(steps.writers_spans()))
        check_frames(steps.frames, references)
        for one in contents.tables.values():
            _check_table(one)


def _check_table(table):
    cells, state = table.cells, table.state
    assert np.count_nonzero(cells["updated_at"]) == state.num_items <= table.settings.max_size
    arrays = table_kernels.TableArrays(*table.arrays)
    rebuilt = arrays._replace(nodes=np.zeros_like(arrays.nodes))
    table_kernels.rebuild_trees(rebuilt)
    assert np.array_equal(rebuilt.nodes, arrays.nodes), "a stale tree"
    is_vacant = cells["length"] == 0
    is_waiting = ~is_vacant & (cells["updated_at"] == 0)
    for link, is_listed in (state.first_vacant, is_vacant), (state.first_waiting, is_waiting):
        listed = []
        while link:
            listed.append(link - 1)
            link = cells["next"][link - 1]
        assert sorted(listed) == np.flatnonzero(is_listed).tolist(), "a wrong list of cells"
