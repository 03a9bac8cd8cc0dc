import gc
import itertools
import threading

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ClosedError, InvalidArgumentError, InvalidStepError, reverb
from replay_tf.reverb import _waiting
from tests.core.test_interruptions import failing_at_line
from tests.helpers import assert_same, colour_sliding, signalled_everywhere
from tests.reverb.parts import (
    check_invariants,
    drained,
    frame_store,
    last,
    limiters,
    numbered,
    restore,
    sample,
    selectors,
    served,
    size,
    snapshot_of,
    table,
    write,
)

Table = reverb.Table


def test_steps_are_stored_once_and_freed_with_their_last_item():
    plain, client = served()
    write(client, range(30))
    once = len(frame_store(plain))
    server, client = served(table("a"), table("b"), Table.queue("queue", 100))
    write(client, range(30), 5, ["a", "b", "queue"])
    client.reset("a")
    client.reset("b")
    assert len(frame_store(server)) == once
    assert drained(client, "queue") == [list(range(t, t + 5)) for t in range(26)]
    assert len(frame_store(server)) == 0


def test_memory_follows_the_items_though_an_old_one_stays():
    server, client = served(
        table(sampler=selectors.Fifo(), remover=selectors.MinHeap(), max_size=50)
    )
    write(client, [0], priority=9)
    write(client, range(1, 1000))
    early = frame_store(server).bytes_used()
    write(client, range(1000, 6000))
    assert frame_store(server).bytes_used() < 1.5 * early and sample(client)[1] == [0]


@pytest.mark.parametrize("way", ["reset", "sample"])
def test_an_emptied_table_gives_its_pages_back(way):
    server, client = served(Table.queue("t", 3000))
    write(client, range(0, 6000, 3))
    full = frame_store(server).bytes_used()
    client.reset("t") if way == "reset" else drained(client)
    assert frame_store(server).bytes_used() < full / 4


def test_a_dropped_writer_releases_its_steps():
    server, client = served()
    client.trajectory_writer(5).append(numbered(0))
    gc.collect()
    write(client, [1], tables=[])
    assert len(frame_store(server)) == 0


@pytest.mark.parametrize("role", ["sampler", "remover"])
@pytest.mark.parametrize("exponent", [None, 0.5])
def test_random_selectors_keep_to_their_probabilities(role, exponent):
    tf.random.set_seed(0)
    selector = selectors.Uniform() if exponent is None else selectors.Prioritized(exponent)
    count, counts = 12, np.zeros(12)
    options = {"sampler": selectors.Fifo(), "max_times_sampled": 1, "max_size": count - 1}
    _, client = served(table(**(options if role == "remover" else {}), **{role: selector}))
    writer = client.trajectory_writer(count)
    for t in range(count):
        writer.append(t)
    for turn in range(600):
        for t in range(count) if role == "remover" or not turn else ():
            writer.create_item("t", t + 1, writer.history[t])
        drawn = [int(one.data[0]) for one in client.sample("t", count - 1, emit_timesteps=False)]
        np.add.at(counts, drawn if role == "sampler" else list({*range(count)} - {*drawn}), 1)
    expected = np.arange(1, count + 1) ** (exponent or 0)
    expected = expected / expected.sum() * counts.sum()
    assert ((counts - expected) ** 2 / expected).sum() < 31.3  # Chi-square at 0.1%.


def test_the_global_seed_fixes_the_draws():
    def draws(seed):
        tf.random.set_seed(seed)
        write(client := served()[1], range(50))
        return [sample(client)[1] for _ in range(20)]

    assert draws(1) == draws(1) != draws(2)


def test_order_holds_as_a_table_grows():
    _, client = served(table(sampler=selectors.MaxHeap(), max_size=10**9, max_times_sampled=1))
    priorities = np.random.default_rng(0).normal(size=700).round(1)
    for t, priority in enumerate(priorities):
        client.insert(numbered(t), {"t": priority})
    assert sum(drained(client), []) == np.argsort(-priorities, kind="stable").tolist()


@pytest.mark.usefixtures("both_ways")
def test_a_key_means_nothing_in_another_table_or_after_its_item():
    _, client = served(table("a", max_size=1), table("b", max_size=1))
    write(client, [0], 1, "ab")
    key = sample(client, "a")[0].key
    client.mutate_priorities("b", deletes=[key])
    write(client, [1, 2], 1, "a")
    client.mutate_priorities("a", {key: 5.0, 2**64 - 1: 5.0, np.uint64(3): 5.0}, [key])
    assert size(client, "b") == 1 and sample(client, "a")[0].priority == 1


@pytest.mark.usefixtures("both_ways")
def test_columns_may_be_any_part_of_the_history():
    _, client = served()
    writer = client.trajectory_writer(5)
    for t in range(7):
        writer.append(t)
    history, times = writer.history, np.arange(7)
    parts = [
        -1,
        3,
        slice(2, 4),
        slice(-5, None, 2),
        slice(None, 3, -1),
        [6, -5, 6],
        np.array([4, 2]),
    ]
    writer.create_item("t", 1, [history[part] for part in parts] + [history[-4:][1:][-2]])
    expected = [times[part] for part in parts] + [times[5]]
    assert_same(next(client.sample("t", emit_timesteps=False)).data, expected)
    assert_same([history[part].numpy() for part in parts], expected[:-1])
    assert [history[part].shape for part in parts] == [one.shape for one in expected[:-1]]
    steps = list(history[-3:])
    assert reverb.TrajectoryColumn(steps[::-1]).numpy().tolist() == [6, 5, 4]
    assert reverb.TrajectoryColumn(steps[:1], squeeze=True).shape == ()
    with pytest.raises(InvalidArgumentError, match="emit_timesteps=False"):
        next(client.sample("t"))


@pytest.mark.usefixtures("both_ways")
def test_one_table_takes_steps_of_any_layout():
    server, client = served(Table.queue("t", 9))
    steps = [
        [colour_sliding(0), np.float16(1)],
        [np.zeros((0, 3)), True, np.ones(5000, np.complex64)],
        [tf.constant(1.5, tf.bfloat16), tf.Variable([1, 2])],
    ]
    for step in steps:
        client.insert(step, {"t": 1})
    check_invariants(server)
    for step, (got,) in zip(steps, client.sample("t", 3)):
        assert_same(got.data, [one.numpy() if tf.is_tensor(one) else one for one in step])


def test_whole_episodes_of_many_lengths_leave_little_behind():
    server, client = served(table(sampler=selectors.Lifo(), max_size=2))
    screens = np.stack([numbered(t)["image"][..., 0] for t in range(1, 1200)])
    for length in range(40, 1100):
        client.insert(screens[:length, :8, :8].reshape(length, 64), {"t": 1})
    restore((copy := served())[0], snapshot_of(server))
    assert_same(next(client.sample("t"))[0].data, [screens[:1099, :8, :8].reshape(1099, 64)])
    assert size(copy[1]) == 2 and len(frame_store(server).encoder.writers()) < 50
    assert server._core._contents.steps._workspace.cache_info().currsize < 20


@pytest.mark.usefixtures("both_ways")
def test_a_signature_is_checked_and_gives_the_structure():
    whole, single = ({"x": tf.TensorSpec(shape, tf.int64)} for shape in ([None], []))
    _, client = served(table(signature=whole), table("steps", signature=single))
    with pytest.raises(ValueError, match=r"int64 of shape \(None,\) as array 0.*shape \(\)"):
        client.insert({"x": 1}, {"steps": 1, "t": 1})
    assert size(client, "steps") == 0
    client.insert({"x": 1}, {"steps": 1})
    assert next(client.sample("steps", unpack_as_table_signature=True))[0].data == {"x": 1}
    for validates, count in ((True, 0), (False, 1)):
        (writer := client.trajectory_writer(1, validate_items=validates)).append(1.5)
        try:
            writer.create_item("t", 1, writer.history[:])
        except ValueError as error:
            assert "float64" in str(error)
        assert size(client) == count


def test_items_wait_for_a_full_queue_in_order_and_flush_waits_for_them():
    _, client = served(Table.queue("t", 2))
    writer = write(client, range(6))
    with pytest.raises(reverb.DeadlineExceededError, match="4 item.* the table 't'"):
        writer.flush(timeout_ms=0)
    writer.flush(block_until_num_items=4)
    flushing = threading.Thread(target=writer.flush)
    flushing.start()
    assert [sample(client)[1] for _ in range(3)] == [[0], [1], [2]] and flushing.is_alive()
    assert sample(client)[1] == [3]
    flushing.join(60)
    assert not flushing.is_alive() and drained(client) == [[4], [5]]


@pytest.mark.usefixtures("both_ways")
def test_threads_pass_every_item_through_a_queue_once():
    server, client = served(Table.queue("t", 5))
    got = []
    calls = [lambda at=at: write(client, range(at, at + 201), 2).flush() for at in (0, 1000)]
    calls += [lambda: got.extend(sample(client)[1] for _ in range(200))] * 2
    for thread in (threads := [threading.Thread(target=call, daemon=True) for call in calls]):
        thread.start()
    for thread in threads:
        thread.join(120)
    assert sorted(got) == [[t, t + 1] for at in (0, 1000) for t in range(at, at + 200)]
    assert len(frame_store(server)) == 0


def test_a_wait_without_a_timeout_warns_once_and_ends(monkeypatch, caplog):
    monkeypatch.setattr(_waiting, "SECONDS_BEFORE_WARNING", 0.05)
    monkeypatch.setattr(_waiting, "LONGEST_SECONDS", 0.5)
    _, client = served(table("starved", limiter=limiters.MinSize(3)))
    with pytest.raises(reverb.DeadlineExceededError, match="has 0 items, and needs 3"):
        sample(client, "starved")
    assert caplog.text.count("Still waiting") == 1


@pytest.mark.usefixtures("both_ways")
def test_stopping_wakes_whoever_waits():
    server, client = served()
    threading.Timer(0.2, server.stop).start()
    with pytest.raises(ClosedError, match="stopped"):
        sample(client)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda c, w: w.append({"t": 1}), InvalidStepError, "missing .'image'"),
        (lambda c, w: w.append({**numbered(1), "t": 1.5}), InvalidStepError, "field 't'"),
        (lambda c, w: w.append({"t": 1, "image": np.zeros(3)}), InvalidStepError, "shape"),
        (lambda c, w: c.insert({"name": None}, {"t": 1}), InvalidStepError, "'name'"),
        (lambda c, w: c.insert(numbered(1), {"t": 1, "x": 1}), ValueError, "no table 'x'"),
        (lambda c, w: c.insert(numbered(1), {}), ValueError, "priorities"),
        (lambda c, w: w.create_item("tt", 1, last(w, 1)), ValueError, "did you mean 't'"),
        (lambda c, w: w.create_item("t", -1, last(w, 1)), ValueError, "from 0"),
        (lambda c, w: w.create_item("t", np.nan, last(w, 1)), ValueError, "nan"),
        (lambda c, w: w.create_item("t", [1, 2], last(w, 1)), ValueError, "one number"),
        (lambda c, w: w.create_item("t", 1, last(w, 3)), ValueError, "num_keep_alive_refs=2"),
        (lambda c, w: w.create_item("t", 1, last(w, 9)), ValueError, "history has 4"),
        (lambda c, w: w.create_item("t", 1, w.history["t"][2:2]), ValueError, "none of 4"),
        (lambda c, w: w.create_item("t", 1, w.history), TypeError, "indexed"),
        (lambda c, w: w.create_item("t", 1, ()), TypeError, "indexed"),
        (lambda c, w: c.trajectory_writer(1).create_item("t", 1, last(w, 1)), ValueError, "own"),
        (lambda c, w: c.trajectory_writer(1).history, RuntimeError, "first append"),
        (lambda c, w: c.trajectory_writer(0), ValueError, "at least 1"),
        (lambda c, w: write(c, []).append(1), RuntimeError, "closed"),
        (lambda c, w: w.end_episode(timeout_ms="soon"), ValueError, "timeout_ms"),
        (lambda c, w: c.mutate_priorities("t", {1: 2, 2: np.inf}), ValueError, "inf"),
        (lambda c, w: c.mutate_priorities("t", {1.0: 2}), ValueError, "integers"),
        (lambda c, w: table(max_size=0), ValueError, "max_size"),
        (lambda c, w: table(""), ValueError, "name"),
        (lambda c, w: table(sampler=selectors.Uniform), ValueError, r"Uniform\(\)"),
        (lambda c, w: table(limiter=limiters.MinSize(101)), ValueError, "never reaches"),
        (lambda c, w: table(signature={"x": 1}), ValueError, "signature"),
        (lambda c, w: limiters.SampleToInsertRatio(2, 1, 1), ValueError, "could block"),
        (lambda c, w: limiters.SampleToInsertRatio(2, 5, (20, 40)), ValueError, "start at 10"),
        (lambda c, w: reverb.Server([table(), table()]), ValueError, "different names"),
        (lambda c, w: reverb.Server([]), ValueError, "list of tables"),
    ],
)
@pytest.mark.usefixtures("both_ways")
def test_bad_input_is_refused_and_changes_no_table(call, error, words):
    server, client = served(table(sampler=selectors.Prioritized(1)))
    writer = client.trajectory_writer(2)
    for t in range(4):
        writer.append(numbered(t))
    writer.create_item("t", 1, last(writer, 2))
    with pytest.raises(error, match=words):
        call(client, writer)
    check_invariants(server)
    assert size(client) == 1 and sample(client)[1] == [2, 3]
    assert last(writer, 2)["t"].numpy().tolist() == [2, 3]


def busy_server():
    server, client = served(table(max_size=9), Table.queue("queue", 4))
    writer, times = client.trajectory_writer(3), itertools.count()

    def work():
        for _ in range(2):
            writer.append(numbered(next(times)))
        for name in ("t", "queue"):
            writer.create_item(name, 1, last(writer, 2))
        info, _ = sample(client)
        client.mutate_priorities("t", {info.key: 2.0}, [info.key] * (info.times_sampled > 1))
        sample(client, "queue")
        if next(times) % 7 == 0:
            client.reset("queue")
            writer.end_episode()

    for _ in range(9):
        work()
    return server, client, work


def test_an_exception_at_any_line_leaves_the_tables_sound():
    server, client, work = busy_server()
    for count in itertools.count():
        with failing_at_line(count, KeyboardInterrupt) as raised:
            work()
        check_invariants(server)
        client.reset("queue")
        if not raised:
            break
    assert count > 300 and snapshot_of(server)


def test_ctrl_c_arrives_as_itself_and_leaves_no_lock_held():
    server, client = served(table(max_size=3))
    writer = client.trajectory_writer(1)

    def work():
        writer.append(numbered(1))
        writer.create_item("t", 1, last(writer, 1))
        list(client.sample("t"))

    work()
    outcomes = list(signalled_everywhere(work))
    assert len(outcomes) > 100 and {type(raised) for _, raised in outcomes} == {KeyboardInterrupt}
    (other := threading.Thread(target=check_invariants, args=[server], daemon=True)).start()
    other.join(60)
    assert not other.is_alive()
