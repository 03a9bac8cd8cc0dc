"""Nothing that happens to a buffer makes an op read memory that has been freed."""

import contextlib
import gc
import itertools
import threading
import time
import traceback
import weakref

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ArraySpec, Hindsight, Prioritized, ReplayBuffer
from replay_tf.core.codecs.zstd import Zstd
from replay_tf.core.sampling.distribution import Distribution
from replay_tf.core.sampling.output_pool import POOL
from replay_tf.core.selecting import select_starts
from replay_tf.tf.native.dispatch import MOST_JOBS
from tests.core.sampling.test_hindsight import is_reached, walked
from tests.core.test_interruptions import failing_at_line
from tests.helpers import INT, assert_same, check, filled, restore, run_python, snapshot_of
from tests.tf.native.test_sampling import traced

NOISE = {"number": INT, "image": ArraySpec((64, 64), np.uint8)}


def noise(number):
    image = np.random.default_rng(number).integers(0, 256, (64, 64), np.uint8)
    return {"number": np.int32(number), "image": image}


def assert_exact(items):
    numbers = items["number"].numpy()
    assert_same(items["image"].numpy(), np.stack([noise(at)["image"] for at in numbers]))


def address_of(tensor):
    return np.asarray(memoryview(tensor)).ctypes.data


def test_output_memory_is_used_again_but_none_that_is_held_and_it_outlives_the_buffer():
    buffer = filled(ReplayBuffer(NOISE, 99), map(noise, range(50)))
    iterator = iter(buffer.as_dataset(64))
    assert len({address_of(next(iterator)[0]["image"]) for _ in range(20)}) <= 2
    held = [next(iterator)[0] for _ in range(50)]
    del held[::2], buffer, iterator
    gc.collect()
    assert POOL.records["idle_bytes"] == 0
    for items in held:
        assert_exact(items)
    del held, items
    assert POOL.records["idle_bytes"] == 0


@pytest.mark.parametrize("end", [ReplayBuffer.clear, ReplayBuffer.close])
def test_output_memory_is_given_back(end):
    buffer = filled(ReplayBuffer(NOISE, 99), [noise(0)])
    traced(lambda: buffer.sample(64))()
    assert POOL.records["idle_bytes"] > 0
    end(buffer)
    assert POOL.records["idle_bytes"] == 0


def test_pages_stay_while_an_op_reads_them_and_no_longer():
    def reward_fn(*arguments):  # The op calls it before it ends its lease.
        if page:
            buffer.clear()
            gc.collect()
            was_kept.append(page() is not None)
        return is_reached(*arguments)

    buffer, page, was_kept = walked(5), None, []
    sample = traced(lambda: buffer.sample(8, Hindsight(reward_fn)))
    sample()
    page = weakref.ref(buffer._core.gate.state.store)
    sample()
    buffer.cut()
    gc.collect()
    assert (was_kept, page()) == ([True], None)


def test_a_function_that_outlives_its_buffer_fails_and_keeps_none_of_it():
    buffer = filled(ReplayBuffer(INT, 9, sampler=Prioritized()), [7])
    proxy, store = weakref.proxy(buffer), weakref.ref(buffer._core.gate.state.store)
    calls = [traced(lambda: proxy.sample(1)), traced(lambda: proxy.update_priorities([0], 2.0))]
    for call in calls:
        call()
    del buffer
    gc.collect()
    assert store() is None
    successor = filled(ReplayBuffer(INT, 9), [8])  # Its job gets a slot of theirs.
    assert traced(lambda: successor.sample(1))()[0].numpy().tolist() == [8]
    for call in calls:
        with pytest.raises(tf.errors.OpError, match="the buffer has been deleted"):
            call()


def test_a_buffer_that_is_dropped_under_a_running_op_is_freed_when_that_ends():
    def reward_fn(*arguments):
        buffers.clear()  # The op's call now has the last reference.
        return is_reached(*arguments)

    buffers = [walked(5)]
    store = weakref.ref(buffers[0]._core.gate.state.store)
    traced(lambda: buffers[0].sample(8, Hindsight(reward_fn)))()
    deadline = time.monotonic() + 30
    while store() and time.monotonic() < deadline:
        time.sleep(0.01)
    assert store() is None


def test_the_traceback_of_a_reward_function_s_error_holds_none_of_the_op_s_memory():
    def reward_fn(*_):
        raise KeyError

    with pytest.raises(KeyError) as raised:
        next(iter(walked(5).as_dataset(8, Hindsight(reward_fn))))
    frames = [frame for frame, _ in traceback.walk_tb(raised.value.__traceback__)]
    assert "complete" in [frame.f_code.co_name for frame in frames]
    assert not any({"items", "selection", "after"} & frame.f_locals.keys() for frame in frames)


def test_a_batch_keeps_its_codec_table_if_a_writer_adds_a_codec_meanwhile(monkeypatch):
    buffer = filled(ReplayBuffer(NOISE, 9), [noise(0)])
    core, listed = buffer._core, Distribution.entries
    frames = core.gate.state.store.frames
    monkeypatch.setattr(
        Distribution, "entries", lambda it: (frames._number_of(Zstd()), listed(it))[1]
    )
    selection = core.with_state(select_starts, core.plan(None), np.asarray([0]))
    assert selection.headers["codecs"][0] == selection.frames.table.ctypes.data


def test_ctrl_c_ends_a_long_call_that_samples_on_the_main_thread():
    code = """
        import os, signal, threading, tensorflow as tf, replay_tf
        from tests.helpers import INT, filled
        batches = filled(replay_tf.ReplayBuffer(INT, 9), [1]).as_dataset(1)
        iterator = iter(batches.filter(lambda items, _: items[0] < 0))
        next(iter(batches))
        threading.Timer(1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            next(iterator)
        except (KeyboardInterrupt, tf.errors.UnknownError):
            print("ended")
    """
    assert run_python(code) == "ended\n"


@pytest.mark.parametrize(
    "foreign", [lambda id: id + MOST_JOBS, lambda id: -id, lambda _: 0, lambda _: np.zeros(0, "i8")]
)
def test_a_graph_with_an_id_that_this_process_never_gave_fails(foreign):
    buffer = filled(ReplayBuffer(INT, 9), [7])
    graph = traced(lambda: buffer.sample(1)).get_concrete_function().graph.as_graph_def()
    [id] = (node.attr["value"].tensor for node in graph.node if node.op == "Const")
    id.CopyFrom(tf.make_tensor_proto(foreign(int(tf.make_ndarray(id))), tf.int64))
    run = traced(lambda: tf.graph_util.import_graph_def(graph, return_elements=["sample:0"]))
    with pytest.raises(tf.errors.OpError, match="another process's"):
        run()


@pytest.mark.parametrize("operation", ["add", "restore"])
def test_ops_go_on_wherever_python_is_interrupted(operation):
    buffer = filled(ReplayBuffer(NOISE, 20, sampler=Prioritized()), map(noise, range(20)))
    sample, snapshot = traced(lambda: buffer.sample(8)[0]), snapshot_of(buffer)
    sample()
    for count in itertools.count(0, 1 if operation == "add" else 23):
        with failing_at_line(count, KeyboardInterrupt) as raised:
            if operation == "add":
                buffer.extend(tf.nest.map_structure(lambda *x: np.stack(x), *[noise(count)] * 2))
            else:
                restore(buffer, snapshot)
        assert_exact(sample())
        check(buffer)
        if not raised:
            break
    assert count > (50 if operation == "add" else 20 * 23)


def test_ops_read_exact_bytes_while_pages_are_freed_and_overwritten():
    buffer = filled(ReplayBuffer(NOISE, 40, max_bytes=400_000), map(noise, range(40)))
    snapshot, is_done = snapshot_of(buffer), threading.Event()

    def churn():
        for number in itertools.takewhile(lambda _: not is_done.is_set(), itertools.count()):
            buffer.add_batch(noise(number))
            if number % 50 == 0:
                restore(buffer, snapshot)
            if number % 7 == 0:
                buffer.clear()

    (writer := threading.Thread(target=churn)).start()
    iterator, checked = iter(buffer.as_dataset(300, num_parallel_calls=3)), 0
    try:
        while checked < 100:
            with contextlib.suppress(tf.errors.UnknownError):  # It was empty.
                assert_exact(next(iterator)[0])
                checked += 1
    finally:
        is_done.set()
        writer.join()
    check(buffer)


def test_forks_and_the_exit_are_safe_while_ops_run():
    code = """
        import os, signal, threading, tensorflow as tf, replay_tf
        from tests.helpers import check, filled
        from tests.tf.native.test_safety import NOISE, noise

        buffer = replay_tf.ReplayBuffer(NOISE, 99, sampler=replay_tf.Prioritized())
        filled(buffer, map(noise, range(99)))

        def body(done):
            _, info = buffer.sample(300)
            with tf.control_dependencies([buffer.update_priorities(info.keys, info.weights + 1)]):
                return [done + 1]

        learn = tf.function(lambda count: tf.while_loop(lambda done: done < count, body, [0]))
        learn(tf.constant(1)), buffer.sample(300), check(buffer)
        threading.Thread(target=learn, args=(tf.constant(2**30),), daemon=True).start()
        statuses = set()

        def fork_children():
            for _ in range(15):
                if not (child := os.fork()):
                    signal.alarm(60)
                    buffer.add_batch(noise(100))
                    check(buffer)
                    items, _ = buffer.sample(300)
                    os._exit(int((items["image"][0] != noise(items["number"][0])["image"]).any()))
                statuses.add(os.waitpid(child, 0)[1])

        (other := threading.Thread(target=fork_children)).start()
        fork_children()
        other.join()
        print(statuses)
    """
    assert run_python(code) == "{0}\n"
