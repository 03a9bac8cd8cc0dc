import collections
import signal
import subprocess
import threading
import time

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import reverb
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.reverb._local import LocalService
from tests.helpers import assert_same, python, run_python
from tests.reverb.parts import (
    dataset,
    limiters,
    numbered,
    sample,
    selectors,
    served,
    size,
    table,
    write,
)

Table = reverb.Table


def interleaved(client, count=8, **options):
    """Reads a table as TF-Agents does, through many datasets at once."""
    one = lambda _: dataset(client, 1, **options).map(lambda item: item.data["t"][0])  # noqa: E731
    many = tf.data.Dataset.range(count)
    return many.interleave(one, count, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False)


def test_items_of_many_lengths_are_exact_and_equally_likely():
    tf.random.set_seed(0)
    _, client = served()
    write(client, range(9), 1)
    write(client, range(10, 13), 3)
    counts = collections.Counter()
    for info, data in dataset(client, in_flight=4).take(2000).as_numpy_iterator():
        assert_same(data["image"], np.stack([numbered(t)["image"] for t in data["t"]]))
        assert info[1:4] == (0.1, 10, 1.0)
        counts[info.key] += 1
        assert info.times_sampled == counts[info.key]
    assert sum((count - 200) ** 2 / 200 for count in counts.values()) < 27.9  # Chi-square at 0.1%.


@pytest.mark.usefixtures("both_ways")
def test_a_queue_loses_no_item_to_reading_ahead():
    _, client = served(Table.stack("t", 20))
    write(client, range(9))
    assert [int(next(iter(dataset(client, 1, 50))).data["t"][0]) for _ in range(3)] == [8, 7, 6]
    assert len(list(dataset(client, 1, 50, max_samples=2))) == 2 and size(client) == 4


def test_a_timeout_ends_each_iterator_after_its_own_wait():
    _, client = served(Table.queue("t", 20))
    items = interleaved(client, rate_limiter_timeout_ms=150)
    for _ in range(2):
        write(client, range(9))
        assert sorted(items.as_numpy_iterator()) == list(range(9))


@pytest.mark.usefixtures("both_ways")
def test_a_ratio_holds_the_dataset_back():
    _, client = served(table(limiter=limiters.SampleToInsertRatio(2, 3, 4)))
    write(client, range(5))
    assert len(list(dataset(client, 1, 3, rate_limiter_timeout_ms=0))) == 5 * 2 - 2


@pytest.mark.usefixtures("both_ways")
def test_no_reader_keeps_a_ratio_s_samples_from_the_others():
    _, client = served(table(limiter=limiters.SampleToInsertRatio(32, 10, 512)))
    write(client, range(11))
    batches = iter(interleaved(client, 32, in_flight=24, rate_limiter_timeout_ms=30_000).batch(256))
    for _ in range(6):
        write(client, range(8)).flush(timeout_ms=30_000)
        assert len(next(batches)) == 256
    counted = client.server_info()["t"].rate_limiter_info.sample_stats.completed
    # Only another process reads ahead from such a table, and test_protocol.py bounds that.
    if isinstance(client._link.service(), LocalService):
        assert counted <= 6 * 256 + 32 * 4 + 256  # What tf.data itself holds, with a batch ahead.


@pytest.mark.usefixtures("both_ways")
def test_a_waiting_dataset_gets_later_items_and_can_be_deleted():
    _, client = served(Table.queue("t", 20))
    iterator = iter(interleaved(client).prefetch(2))
    threading.Timer(0.3, write, (client, [7])).start()
    assert next(iterator) == 7
    assert tf.function(lambda: tf.reduce_sum(tf.ones(9)) + tf.reduce_max(tf.ones(9)))() == 10
    del iterator
    write(client, [8])
    time.sleep(0.3)
    assert sample(client)[1] == [8]


@pytest.mark.usefixtures("both_ways")
def test_stopping_the_server_ends_a_wait_without_a_word_in_the_log(capfd):
    server, client = served()
    threading.Timer(0.3, server.stop).start()
    with pytest.raises(tf.errors.OpError, match="the server has stopped"):
        next(iter(interleaved(client)))
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.usefixtures("both_ways")
def test_an_item_that_does_not_fit_the_spec_is_not_used_up():
    _, client = served(Table.queue("t", 20))
    write(client, range(3), 3)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"shape \(2, 24, 24, 3\) as array 0"):
        next(iter(dataset(client, 2)))
    assert size(client) == 1


@pytest.mark.usefixtures("both_ways")
def test_a_signature_gives_the_spec_with_lists_as_tuples():
    spec = {"state": [tf.TensorSpec([None], tf.int64), tf.TensorSpec([], tf.float64)]}
    _, client = served(table(signature=spec), table("bare"))
    with client.trajectory_writer(2) as writer:
        writer.append([1, 2.5])
        writer.create_item("t", 1, {"state": [writer.history[0][:], writer.history[1][-1]]})
    items = reverb.TrajectoryDataset.from_table_signature(client.server_address, "t", 1)
    assert items.element_spec.data == {"state": tuple(spec["state"])}
    assert_same(next(iter(items)).data, {"state": (np.array([1]), 2.5)})
    with pytest.raises(ValueError, match="no signature"):
        reverb.TrajectoryDataset.from_table_signature(client.server_address, "bare", 1)


def test_any_function_can_be_mapped():
    _, client = served()
    write(client, [5])
    factor = tf.Variable(3, dtype=tf.int64)

    @tf.function
    def summed(item):
        total = tf.zeros((), tf.int64)
        for t in tf.range(item.data["t"][0]):
            total += t if t > 2 else tf.zeros_like(t)
        return total

    assert next(iter(dataset(client).map(summed))) == 7
    assert next(iter(dataset(client).map(lambda item: factor * summed(item)))) == 21
    assert next(iter(dataset(client).map(summed, num_parallel_calls=2))) == 7


@pytest.mark.parametrize("wrap", [tf.function, lambda plain: plain])
@pytest.mark.usefixtures("both_ways")
def test_priorities_are_updated_from_a_batch_s_own_keys(wrap):
    _, client = served(table(sampler=selectors.Prioritized(1)))
    write(client, range(3))
    info, data = next(iter(dataset(client, 1).batch(200)))
    update = wrap(reverb.TFClient(client.server_address).update_priorities)
    update("t", info.key[:, None], tf.cast(data["t"] == 2, tf.float32))
    assert [sample(client)[1] for _ in range(9)] == [[2]] * 9
    with pytest.raises(tf.errors.InvalidArgumentError, match="expected 200 priorities"):
        update("t", info.key, [1.0])


def test_a_v1_graph_reads_too():
    _, client = served()
    write(client, [4])
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        assert (
            session.run(tf.compat.v1.data.make_one_shot_iterator(interleaved(client)).get_next())
            == 4
        )


WAITING = """
    import sys, tensorflow as tf
    from replay_tf import reverb
    from tests.reverb.parts import dataset, served, write
    from tests.reverb.test_datasets import interleaved
    server, client = served(reverb.Table.queue("t", 9))
    ahead = iter(interleaved(client).prefetch(3))
    write(client, [0])
    next(ahead)
"""


def test_exit_while_datasets_wait():
    assert run_python(WAITING + "    print('done')") == "done\n"


@pytest.mark.long
def test_ctrl_c_ends_every_kind_of_wait():
    """Another dataset waits all the while, and must not keep the signal to itself."""
    code = """
    graph = reverb.TFClient(client.server_address)
    traced = tf.function(lambda: graph.sample("t", [tf.uint8, tf.int64])).get_concrete_function()
    batches = iter(interleaved(client).batch(4))
    prefetched = iter(interleaved(client).prefetch(3))
    in_function = tf.function(lambda: next(prefetched)).get_concrete_function()
    single = iter(dataset(client).map(lambda item: item.data).batch(1))
    waits = batches.__next__, in_function, traced, single.__next__, client.sample("t").__next__
    for wait in waits:
        try:
            print("ready", flush=True)
            wait()
        except BaseException as error:
            # TensorFlow's own iterators may make another error of it.
            is_named = "KeyboardInterrupt" in repr(error) + str(error)
            print("interrupted" if is_named else error, flush=True)
    """
    command, options = python(WAITING + code)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as child:
        try:
            for _ in range(5):
                assert child.stdout.readline() == "ready\n"
                time.sleep(1)
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "interrupted\n"
            assert child.wait(120) == 0
        finally:
            child.kill()


@pytest.mark.long
def test_a_signal_that_the_program_handles_ends_a_wait_only_if_it_comes_again():
    code = """
    import os, pytest, signal, threading
    handled = []
    signal.signal(signal.SIGTERM, lambda *_: handled.append(1))
    threading.Timer(1, os.kill, (os.getpid(), signal.SIGTERM)).start()
    threading.Timer(2, write, (client, [7])).start()
    assert next(ahead) == 7 and handled
    for seconds in (1, 1.3):
        threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGTERM)).start()
    with pytest.raises(tf.errors.OpError, match="a signal ended the wait"):
        next(ahead)
    print("done")
    """
    assert run_python(WAITING + code) == "done\n"


@pytest.mark.usefixtures("both_ways")
def test_strings_come_back_exactly_also_after_a_restore():
    (server, client), (other, restored) = served(), served()
    given = [b"go\0", "ü", np.array("a"), tf.constant(b"\0"), b""]
    with client.trajectory_writer(len(given)) as writer:
        for string in given:
            writer.append({"said": string, "wide": np.ones(300)})
        writer.create_item("t", 1, writer.history["said"][:])
    loaded(other._core.read_state, b"".join(Snapshot(*server._core.get_state())))()
    for one in (client, restored):
        items = reverb.TrajectoryDataset(one.server_address, "t", tf.string, tf.TensorShape([5]), 1)
        assert next(iter(items)).data.numpy().tolist() == [b"go\0", "ü".encode(), b"a", b"\0", b""]
    with pytest.raises(ValueError, match="must hold bytes or str"):
        client.trajectory_writer(1).append({"said": None})
