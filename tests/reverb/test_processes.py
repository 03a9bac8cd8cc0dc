"""Clients, writers and datasets whose server is in another process, which may die, as may they."""

import multiprocessing.util
import os
import pickle
import signal
import struct
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ClosedError, reverb
from replay_tf.actors import sockets
from replay_tf.reverb import _ports
from tests.helpers import assert_same, python
from tests.reverb.parts import (
    check_invariants,
    dataset,
    drained,
    eventually,
    frame_store,
    last,
    numbered,
    sample,
    serve,
    served,
    size,
    table,
    write,
)

Table = reverb.Table
UNRELATED_SERVER = """
    import replay_tf.reverb; replay_tf.reverb.install()
    import pickle, sys, reverb, tensorflow as tf
    from tests.reverb.parts import selectors, table, write
    theirs = pickle.loads(bytes.fromhex(sys.argv[2]))
    write(theirs, [3])  # It is never flushed.
    weights = {"step": tf.TensorSpec([], tf.int64), "layers": (tf.TensorSpec([40, 40]),)}
    tables = [table(sampler=selectors.Prioritized(1)), table("w", max_size=1, signature=weights)]
    server = reverb.Server(tables, None, reverb.checkpointers.DefaultCheckpointer(sys.argv[1]))
    print(server.port, flush=True)
    try:
        server.wait()
    except KeyboardInterrupt:
        print(server.localhost_client().server_info()["w"].current_size)
        write(theirs, [4])
"""


def test_every_call_reaches_an_unrelated_process_that_waits_until_ctrl_c(tmp_path):
    _, ours = served(Table.queue("t", 9))
    elsewhere = dict.fromkeys(["TMPDIR", "XDG_RUNTIME_DIR", "HOME"], str(tmp_path))
    command, options = python(UNRELATED_SERVER, tmp_path, pickle.dumps(ours).hex(), **elsewhere)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as child:
        try:
            port = int(child.stdout.readline())
            client, graph = reverb.Client(f"localhost:{port}"), reverb.TFClient(f"localhost:{port}")
            assert sample(ours)[1] == [3]

            write(client, range(4), 2)
            info, data = next(iter(dataset(client, 2, 8).batch(100)))
            images = [[numbered(t)["image"] for t in times] for times in data["t"].numpy()]
            assert_same(data["image"], np.array(images))
            keys = dict(zip(data["t"].numpy()[:, 0], info.key.numpy()))
            client.mutate_priorities("t", {keys[0]: 0}, deletes=[keys[1]])
            assert [sample(client)[1] for _ in range(5)] == [[2, 3]] * 5 and size(client) == 2
            tf.function(graph.update_priorities)("t", np.array([keys[0], keys[2]]), [1.0, 0.0])
            assert sample(client)[1] == [0, 1]
            assert client.checkpoint() == str(tmp_path / "server.replay")
            client.reset("t")
            client.insert(numbered(7), {"t": 2.5})
            assert (sample(client)[0].priority, size(client)) == (2.5, 1)

            weights = {"step": np.int64(9), "layers": (np.random.rand(40, 40).astype("f4"),)}
            graph.insert(weights, ["w"], [1.0])
            signature = client.server_info()["w"].signature
            dtypes = tf.nest.map_structure(lambda spec: spec.dtype, signature)
            assert_same(tf.function(lambda: graph.sample("w", dtypes))().data, weights)

            child.send_signal(signal.SIGINT)
            assert child.stdout.read() == "1\n" and child.wait(120) == 0
        finally:
            child.kill()
    assert drained(ours) == [[4]] and not os.path.exists(_ports.socket_path(port))


def test_wait_lasts_until_the_server_is_stopped():
    server, _ = served()
    (waiting := threading.Thread(target=server.wait, daemon=True)).start()
    waiting.join(0.25)
    assert waiting.is_alive()
    server.stop()
    waiting.join(60)
    assert not waiting.is_alive()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_forked_child_uses_its_parent_s_client_but_no_begun_writer(is_remote, fork):
    client = reverb.Client(f"localhost:{fork(serve).told()}") if is_remote else served()[1]
    begun, fresh = client.trajectory_writer(2), client.trajectory_writer(1)
    begun.append(numbered(0))

    def child(tell):
        with pytest.raises(ClosedError, match="fork"):
            begun.append(numbered(1))
        fresh.append(numbered(2))
        fresh.create_item("t", 1, last(fresh, 1))  # It is sent as the process ends.

    fork(child).join()
    assert sample(client)[1] == [2]
    client.reset("t")
    begun.append(numbered(3))
    begun.create_item("t", 1, last(begun, 2))
    assert sample(client)[1] == [0, 3]


def test_collectors_pass_every_item_through_a_queue_once_and_in_order(fork):
    server, client = served(Table.queue("t", 5))
    collectors = [
        fork(lambda tell, at: write(client, range(at, at + 151), 2).flush(), at) for at in (0, 1000)
    ]
    got = [sample(client)[1] for _ in range(300)]
    for collector, at in zip(collectors, (0, 1000)):
        collector.join()
        assert [one for one in got if at <= one[0] < at + 151] == [
            [t, t + 1] for t in range(at, at + 150)
        ]
    eventually(lambda: len(frame_store(server)) == 0)


@pytest.mark.usefixtures("own_folder")
def test_when_the_server_dies_its_clients_raise_and_then_reach_its_successor(fork):
    def start():
        server = fork(serve, 8123, Table.queue("t", 1), table("empty"))
        server.told()
        return server

    first, client, graph = start(), reverb.Client("localhost:8123"), reverb.TFClient("[::1]:8123")
    items, starved = dataset(client), dataset(client, name="empty")
    traced = tf.function(lambda: graph.sample("t", [tf.uint8, tf.int64]).data[1])
    write(client, range(2))
    old_iterator = iter(items)
    assert (next(old_iterator).data["t"], traced()) == (0, 1)
    old_writer = client.trajectory_writer(1)
    old_writer.append(numbered(0))
    with ThreadPoolExecutor() as pool:
        blocked = [
            pool.submit(write(client, range(3)).flush),
            pool.submit(sample, client, "empty"),
            pool.submit(next, iter(starved)),
        ]
        time.sleep(0.2)
        assert not any(one.done() for one in blocked)
        first.kill()
        errors = [one.exception(60) for one in blocked]
    assert list(map(type, errors)) == [ClosedError, ClosedError, tf.errors.InvalidArgumentError]
    assert all("stopped or died" in str(error) for error in errors)
    later = [client.server_info, client.checkpoint, lambda: client.trajectory_writer(1)]
    for call in [*later, traced, lambda: next(iter(items))]:
        with pytest.raises((ClosedError, tf.errors.OpError), match="stopped or died"):
            call()

    start()
    write(client, range(5, 8))
    with pytest.raises(ClosedError, match="stopped or died"):
        old_writer.append(numbered(1))
    with pytest.raises(tf.errors.OpError, match="stopped or died"):
        next(old_iterator)
    assert (sample(client)[1], traced(), next(iter(items)).data["t"]) == ([5], 6, 7)


def test_a_suspended_server_runs_out_timeouts_and_loses_nothing(fork):
    server = fork(serve, None, Table.queue("t", 9))
    client = reverb.Client(f"localhost:{server.told()}")
    assert size(client) == 0
    os.kill(server.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
    with pytest.raises(reverb.DeadlineExceededError, match="does not answer"):
        client.server_info(timeout=0.02)
    writer = write(client, range(3))
    writer.flush(block_until_num_items=3)
    with pytest.raises(reverb.DeadlineExceededError, match="not yet confirmed 3 item"):
        writer.flush(timeout_ms=20)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.15, os.kill, (os.getpid(), signal.SIGINT)).start()
        writer.flush()
    os.kill(server.process.pid, signal.SIGCONT)
    writer.flush()
    assert drained(client) == [[0], [1], [2]]

    held_up = client.trajectory_writer(1)
    for t in range(10):
        held_up.append(numbered(t))
        held_up.create_item("t", 1.0, last(held_up, 1))
    held_up.flush(block_until_num_items=1)
    assert size(client) == 9
    os.kill(server.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, server.process.pid, os.WSTOPPED)
    with pytest.raises(reverb.DeadlineExceededError, match="does not answer"):
        held_up.flush(timeout_ms=20)
    os.kill(server.process.pid, signal.SIGCONT)


def test_items_arrive_from_a_thread_that_outlasts_its_process_s_target():
    server, client = served(Table.queue("t", 9))

    def write_late():
        eventually(multiprocessing.util.is_exiting)
        writer = client.trajectory_writer(1)
        writer.append(numbered(7))
        writer.create_item("t", 1.0, last(writer, 1))

    def start_thread():
        threading.Thread(target=write_late).start()

    child = multiprocessing.get_context("fork").Process(target=start_thread)
    child.start()
    child.join(60)
    assert drained(server.localhost_client()) == [[7]]


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_killed_or_suspended_client_affects_no_other_and_what_it_held_is_freed(fate, fork):
    server, client = served(Table.queue("t", 9), Table.queue("full", 1))

    def wait_to_sample(tell):
        size(client)
        tell("ready")
        sample(client)

    def wait_to_flush(tell):
        writer = client.trajectory_writer(9)
        for t in range(20, 25):
            writer.append(numbered(t))
        for _ in range(2):
            writer.create_item("full", 1, last(writer, 1))
        tell(size(client, "full"))
        writer.flush()

    def send_half(tell):
        channel = sockets.connect(_ports.socket_path(server.port), 60)
        channel.socket.sendall(struct.pack("<I", 1 << 30) + b"half")
        tell("ready")
        time.sleep(120)

    threads = set(threading.enumerate())
    victims = [fork(one) for one in (wait_to_sample, wait_to_flush, send_half)]
    for victim in victims:
        victim.told()
    time.sleep(0.05)
    for victim in victims:
        os.kill(victim.process.pid, fate)
        os.waitid(os.P_PID, victim.process.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
    time.sleep(0.05)  # A request that was sent just before has been answered.

    def go_on(tell):
        write(client, range(3)).flush()
        assert drained(client) == [[0], [1], [2]]
        assert [sample(client, "full")[1] for _ in range(2)] == [[24], [24]]

    fork(go_on).join()
    for victim in victims:
        victim.kill()
    eventually(lambda: set(threading.enumerate()) <= threads)
    assert len(frame_store(server)) == 0
    check_invariants(server)
