"""What crosses a server's socket. Both ends are in this process, so that both can be watched."""

import collections
import contextlib
import gc
import itertools
import json
import os
import pickle

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework.tensor_spec import BoundedTensorSpec

from replay_tf import ReplayError, reverb
from replay_tf.actors import messages, sockets
from replay_tf.reverb import _outbox, _ports, _protocol
from replay_tf.reverb._sessions import Hosted, Session
from replay_tf.tf.datasets import with_our_options
from tests.core.test_interruptions import failing_at_line
from tests.helpers import assert_same
from tests.reverb import programs
from tests.reverb.parts import (
    check_invariants,
    dataset,
    drained,
    eventually,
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
from tests.reverb.test_datasets import interleaved

Table = reverb.Table
Exchange = collections.namedtuple("Exchange", "name request reply")
UNRECORDED_ANSWER = Session.answer
pytestmark = pytest.mark.usefixtures("through_sockets")


@pytest.fixture
def traffic(monkeypatch):
    """Every request and its reply."""
    exchanges, answer = [], Session.answer

    def recorded(session, request):
        reply = answer(session, request)
        exchanges.append(Exchange(messages.decode(request)[0][0], request, reply))
        return reply

    monkeypatch.setattr(Session, "answer", recorded)
    return exchanges


def samples_taken(client):
    return client.server_info()["t"].rate_limiter_info.sample_stats.completed


@pytest.mark.parametrize("seed", range(6))
def test_a_random_program_matches_tables_made_of_lists(seed):
    programs.transcript(reverb, seed, length=100, check=check_invariants)


def test_real_frames_cross_compressed_and_many_to_a_message(seaquest, traffic, monkeypatch):
    stacks = np.stack([step.observation for step in seaquest[:600]])
    server, client = served(table(max_size=1000))
    monkeypatch.setattr(_outbox, "_LONGEST_HOLD_SECONDS", 60)
    with client.trajectory_writer(2) as writer:
        for t, stack in enumerate(stacks):
            writer.append({"image": stack, "t": t})
            if t:
                writer.create_item("t", 1, last(writer, 2))
            writer.flush(block_until_num_items=1000)
    sent = [len(one.request) for one in traffic if one.name == "write"]
    assert len(sent) <= 6 and sum(sent) < stacks.nbytes / 20
    assert frame_store(server).bytes_used() < stacks.nbytes / 10

    dtypes, shapes = {"image": tf.uint8, "t": tf.int64}, {"image": (2, 84, 84, 4), "t": [2]}
    one = lambda _: reverb.TrajectoryDataset(client.server_address, "t", dtypes, shapes, 3)  # noqa: E731
    _, data = next(iter(tf.data.Dataset.range(32).interleave(one, 32).batch(800)))
    assert_same(data["image"], stacks[data["t"]])
    received = [len(one.reply) for one in traffic if one.name == "sample"]
    assert len(received) < 800 / 10 and sum(received) < data["image"].numpy().nbytes / 10


def test_an_item_arrives_without_a_flush_and_a_dropped_writer_s_steps_go():
    server, client = served(own := Table.queue("t", 9))
    writer = client.trajectory_writer(5)
    for t in range(3):
        writer.append(numbered(t))
    writer.create_item("t", 1, last(writer, 1))
    eventually(lambda: own.info.current_size == 1)
    assert drained(client) == [[2]] and len(frame_store(server))
    del writer
    gc.collect()
    eventually(lambda: len(frame_store(server)) == 0)


def test_flush_waits_for_the_rate_limiter_and_a_writer_outlasts_a_restore():
    server, client = served(Table.queue("t", 2))
    writer = client.trajectory_writer(3)
    for t in range(6):
        writer.append(numbered(t))
        writer.create_item("t", 1, last(writer, 1))
    writer.flush(block_until_num_items=4)
    with pytest.raises(reverb.DeadlineExceededError, match="4 item.* the table 't'"):
        writer.flush(timeout_ms=0)
    restore(server, snapshot_of(server))
    writer.append(numbered(6))
    writer.create_item("t", 1, last(writer, 3))
    assert [sample(client)[1] for _ in range(5)] == [[0], [1], [2], [3], [4]]
    writer.flush(timeout_ms=60_000)
    assert drained(client) == [[5], [4, 5, 6]]


def test_writers_of_many_layouts_take_turns():
    _, client = served(Table.queue("t", 999))
    writers = [client.trajectory_writer(2) for _ in range(20)]
    written = []
    for turn, (number, writer) in itertools.product(range(3), enumerate(writers)):
        written.append(np.full((40, 40 + number % 18), turn + number, np.uint8))
        writer.append(written[-1])
        writer.create_item("t", 1, writer.history[-1])
        writer.flush(block_until_num_items=number % 2)
    got = client.sample("t", len(written), emit_timesteps=False)
    assert_same([one.data[0] for one in got], written)


def test_ctrl_c_at_any_line_leaves_a_writer_and_a_client_usable():
    server, client = served(table(sampler=selectors.Lifo(), max_size=3))
    writer, times = client.trajectory_writer(2), itertools.count()

    def work():
        writer.append(numbered(t := next(times)))
        writer.create_item("t", 1, last(writer, 1))
        writer.flush(timeout_ms=60_000)
        assert sample(client)[1] == [t]

    work()
    for count in itertools.count(0, 2):
        with failing_at_line(count, KeyboardInterrupt) as raised:
            work()
        work()
        if not raised:
            break
    assert count > 200
    check_invariants(server)


def test_a_table_s_info_is_the_same_in_every_process():
    Pair = collections.namedtuple("Pair", "right left")
    bounded = BoundedTensorSpec([None, 2], tf.float32, [-np.inf, 0], 1.5, "action")
    signature = {"z": [tf.TensorSpec(None, tf.string), ()], "a": Pair(bounded, {3: bounded})}
    tables = [
        table("a", selectors.Prioritized(0.7), selectors.MinHeap(), signature=signature),
        table("b", selectors.MaxHeap(), limiter=limiters.SampleToInsertRatio(2, 3, 4)),
        Table.stack("t", 9),
    ]
    _, client = served(*tables)
    write(client, range(3))
    sample(client)
    infos = client.server_info()
    assert infos == {one.name: one.info for one in tables} and infos["t"].current_size == 2
    assert infos["a"].signature["a"]._fields == Pair._fields
    assert_same(infos["a"].signature["a"].right.minimum, bounded.minimum)


def test_errors_keep_their_types(tmp_path, monkeypatch):
    server, client = served(checkpointer=reverb.checkpointers.DefaultCheckpointer(tmp_path / "a/b"))
    (tmp_path / "a").touch()
    with pytest.raises(OSError) as here:
        server._service.checkpoint()
    with pytest.raises(OSError) as there:
        client.checkpoint()
    assert (there.type, str(there.value)) == (here.type, str(here.value))
    monkeypatch.setattr(server._core, "append_encoded", lambda *_: bytearray(1 << 60))
    with pytest.raises(MemoryError):
        write(client, [0]).flush()
    monkeypatch.delattr(server._core, "append_encoded")
    write(client, [1]).flush()
    assert drained(client) == [[1]]


def test_a_server_of_another_version_is_refused(monkeypatch):
    monkeypatch.setattr(Session, "answer", lambda *_: messages.encode([[0, []], None]))
    with pytest.raises(reverb.ReverbError, match="another version"):
        size(served()[1])


def damaged(message, random):
    """Returns a well-formed message with one number or one byte changed."""
    header, arrays = messages.decode(message)
    arrays = list(map(np.copy, arrays))
    array = arrays[random.integers(len(arrays))].reshape(-1).view(np.uint8) if arrays else []
    letters = list(json.dumps(header))
    digits = [at for at, letter in enumerate(letters) if letter.isdigit()]
    if len(array) and (not digits or random.random() < 0.6):
        array[random.integers(len(array))] = random.choice([0, 1, 2, 49, 127, 255])
    else:
        letters[random.choice(digits)] = str(random.integers(1, 10))
        header = json.loads("".join(letters))
    return messages.encode(header, arrays)


def test_a_damaged_request_is_refused_or_harmless(traffic, monkeypatch):
    server, client = served(own := table(max_size=9))
    write(client, range(9), 3).flush()
    client.mutate_priorities("t", {sample(client)[0].key: 2.0}, [5])
    monkeypatch.setattr(Session, "answer", UNRECORDED_ANSWER)
    firsts = {one.name: one.request for one in reversed(traffic)}
    random, refused = np.random.default_rng(0), 0
    for name in ["write"] * 250 + ["mutate", "sample"] * 25:
        session = Session(Hosted(server._core, [own], None))
        (_, error), _ = messages.decode(session.answer(damaged(firsts[name], random)))
        assert not error or "the server failed" not in error[1]
        refused += bool(error)
        session.close()
        server._service.sample("t", 9, reverb.client._WHOLE)
    check_invariants(server)
    assert 50 < refused < 290
    for garbage in (b"", messages.encode(["close"]), messages.encode(7)):
        (_, error), _ = messages.decode(session.answer(garbage))
        assert error[0] == "ReplayError" and "malformed" in error[1]


def test_neither_end_unpickles(tmp_path, monkeypatch):
    class Trace:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    server, client = served()
    channel = sockets.connect(_ports.socket_path(server.port), 60)
    with contextlib.closing(channel):
        channel.send(pickle.dumps(Trace()))
        assert b"malformed" in channel.receive()
    monkeypatch.setattr(Session, "answer", lambda *_: pickle.dumps(Trace()))
    with pytest.raises(ReplayError, match="malformed"):
        size(client)
    assert not list(tmp_path.iterdir())


def test_a_damaged_sample_is_refused_or_harmless(monkeypatch):
    _, client = served()
    write(client, range(4), 4).flush()
    random, refused, answer = np.random.default_rng(0), 0, Session.answer
    monkeypatch.setattr(Session, "answer", lambda *given: damaged(answer(*given), random))
    for _ in range(300):
        client._link.service()._unpacker = _protocol.StepUnpacker()
        try:
            list(client.sample("t", emit_timesteps=False))
        except ReplayError:
            refused += 1
    assert 50 < refused < 290


@pytest.mark.parametrize(
    "own", [Table.queue("t", 999), table(limiter=limiters.SampleToInsertRatio(500, 1, 1e6))]
)
def test_a_rationed_table_is_read_ahead_but_no_further_than_by_reverb(own, traffic):
    _, client = served(own.replace())
    write(client, range(400))
    items = tf.data.Dataset.range(4).interleave(lambda _: dataset(client, 1, 6), 4)
    for count, _ in enumerate(with_our_options(items.take(300)), 1):
        assert count % 7 or count <= samples_taken(client) <= count + 4 * 6
    assert sum(one.name == "sample" for one in traffic) < 40


def test_a_queue_s_items_outlast_an_iterator_but_not_a_reset():
    _, client = served(Table.queue("t", 99))
    write(client, range(40))
    items = dataset(client, 1, 8).map(lambda item: item.data["t"][0])
    assert [*items.take(10).as_numpy_iterator(), *items.take(9).as_numpy_iterator()] == [*range(19)]
    assert size(client) < 40 - 19
    client.reset("t")
    write(client, range(50, 90))
    assert next(iter(items)) == 50
    limited = dataset(client, 1, 8, max_samples=13)
    assert len([*limited, *limited]) == 26 and samples_taken(client) <= 8 + 26


def test_a_new_iterator_follows_new_priorities():
    _, client = served(table(sampler=selectors.Prioritized(1)))
    write(client, [0])
    items = interleaved(client, in_flight=8)
    assert not any(items.take(300).as_numpy_iterator())
    client.mutate_priorities("t", {sample(client)[0].key: 0})
    write(client, [1])
    assert all(items.take(300).as_numpy_iterator())


def test_a_queue_s_fetched_items_go_to_the_next_reader_of_any_kind():
    _, client = served(Table.queue("t", 99))
    write(client, range(60))
    got, fetched = [], []
    for _ in range(3):
        got += [int(item.data["t"][0]) for item in dataset(client, 1, 8).take(10)]
        fetched.append(60 - len(got) - size(client))
        with pytest.raises(tf.errors.InvalidArgumentError, match="spec of the dataset"):
            next(iter(dataset(client, 2, 8)))
        got += sample(client)[1]
    assert got == [*range(33)] and max(fetched) > 1


def test_fetched_items_do_not_outlast_a_restore_or_their_own_process_s_reset():
    server, client = served(Table.queue("t", 99))
    write(client, range(20)).flush()
    saved = snapshot_of(server)
    items = dataset(client, 1, 8).map(lambda item: item.data["t"][0])
    assert list(items.take(10).as_numpy_iterator()) == [*range(10)]
    restore(server, saved)
    iterator = items.as_numpy_iterator()
    assert [next(iterator) for _ in range(10)] == [*range(10)]
    client.reset("t")
    write(client, [50]).flush()
    assert next(iterator) == 50
