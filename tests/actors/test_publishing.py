import collections
import concurrent.futures
import pickle

import numpy as np
import pytest

import replay_tf
from replay_tf import ActorHub, ClosedError, InvalidArgumentError, RateLimiter, ReplayTimeoutError
from replay_tf.actors import hub_link, writers
from tests.helpers import INT, assert_same, filled, run_python

Layer = collections.namedtuple("Layer", "kernel bias")


@pytest.fixture
def hub():
    with ActorHub(replay_tf.ReplayBuffer(INT, 9), timeout=30) as hub:
        yield hub


def test_latest_is_none_and_then_a_copy_of_the_newest_nest(hub):
    writer, kernel = hub.writer(), np.arange(6, dtype=np.float32).reshape(2, 3).T
    assert writer.latest() is None
    hub.publish([0])
    hub.publish({"z": [Layer(kernel, -0.0), ()], "a": {2: (True, 7), 1: b"x\0"}, "text": "é"})
    expected = kernel.copy()
    kernel[:] = 0
    got = writer.latest()
    assert list(got) == ["z", "a", "text"] and list(got["a"]) == [2, 1]
    (layer, empty), (flag, number) = got["z"], got["a"][2]
    assert [type(one) for one in (got["z"], got["a"][2], empty)] == [list, tuple, tuple]
    assert (type(layer).__name__, layer._fields) == ("Layer", Layer._fields)
    assert_same([layer.kernel, flag, number], [expected, np.array(True), np.array(7)])
    assert np.signbit(layer.bias) and layer.bias.dtype == np.float64
    assert (got["a"][1].item(), got["text"].item()) == (b"x\0", "é".encode())
    for nest in (np.ones(2), []):
        hub.publish(nest)
        assert_same(writer.latest(), nest)


def test_nothing_new_transfers_nothing_and_a_result_cannot_change_the_next(hub):
    hub.publish([np.ones(3), np.ones(1 << 20)])
    writer = hub.writer()
    first = writer.latest()
    with pytest.raises(ValueError, match="read-only"):
        first[0][0] = 5
    last = first.pop()
    writer.close()
    assert writer.latest()[1] is last and (last == 1).all()


def test_variables_and_tensors_reach_an_actor_without_tensorflow(hub):
    import tensorflow as tf

    module = tf.Module()
    module.parts = {"w": [tf.Variable([[1.5, 2]]), tf.constant([3], tf.int8)]}
    hub.publish((module.parts, tf.Variable(4, dtype=tf.int64), tf.Variable("name")))
    module.parts["w"][0].assign([[0, 0]])
    code = """
        import pickle, sys
        parts, step, name = pickle.loads(bytes.fromhex(sys.argv[1])).latest()
        print(*[(one.dtype.name, one.tolist()) for one in [*parts["w"], step, name]])
        assert "tensorflow" not in sys.modules
    """
    expected = "('float32', [[1.5, 2.0]]) ('int8', [3]) ('int64', 4) ('object', b'name')\n"
    assert run_python(code, pickle.dumps(hub.writer()).hex()) == expected

    hub.publish(tf.Variable(1.5, dtype=tf.bfloat16))
    assert_same(hub.writer().latest(), np.array(1.5, tf.bfloat16.as_numpy_dtype))
    with pytest.raises(InvalidArgumentError, match="eager tensor"):
        tf.function(lambda x: hub.publish(x), autograph=False)(tf.ones(2))


@pytest.mark.parametrize(
    "nest, cause",
    [
        (None, "the NoneType:"),
        ({"a": [1, object()]}, "the object at 'a/1'"),
        ([np.datetime64("2020")], "the datetime64 at '0'"),
        ({1: 0, "a": 0}, "all strings or all integers"),
        ([np.broadcast_to(0.0, (1 << 20, 1 << 20))], "8.8 TB; the limit is 2.0 GB"),
    ],
)
def test_what_cannot_be_published_changes_nothing(hub, nest, cause):
    hub.publish(1)
    with pytest.raises(InvalidArgumentError, match=cause):
        hub.publish(nest)
    assert hub.writer().latest() == 1


def test_latest_neither_takes_the_stream_nor_waits_for_the_limiter(monkeypatch):
    monkeypatch.setattr(writers, "_LONGEST_HOLD_SECONDS", 1000)
    limiter = RateLimiter(1, samples_per_insert=1, tolerance=4)
    buffer = replay_tf.ReplayBuffer(INT, 999, rate_limiter=limiter)
    with ActorHub(buffer, timeout=30) as hub:
        writer = filled(hub.writer(), range(128))
        hub.publish(5)
        assert writer.latest() == hub.writer().latest() == 5 and len(buffer) < 128
        filled(writer, range(128))
    assert len(buffer) == 256
    for call in (writer.latest, writer.latest, lambda: hub.publish(6)):
        with pytest.raises(ClosedError, match="the hub is closed"):
            call()


def test_every_nest_is_whole_while_newer_ones_are_published(hub):
    def follow(writer):
        newest = 0
        while newest < 50:
            (number,) = np.unique(writer.latest())
            assert number >= newest
            newest = number

    hub.publish(0)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        followers = [pool.submit(follow, hub.writer()) for _ in range(2)]
        for number in range(1, 51):
            hub.publish([np.full(100_000, number)] * 2)
    for follower in followers:
        follower.result()


def test_an_actor_that_stops_reading_holds_up_nobody(hub, monkeypatch):
    hub.publish(np.zeros(1 << 22, np.uint8))
    stalled = hub_link.HubSubscription(hub._address, 30)
    with monkeypatch.context() as patch:
        patch.setattr(hub_link, "receive_version", lambda channel: channel.receive() and 0)
        assert stalled.newer_than(0) is None  # It has read the version, and not the nest.
    hub.publish(1)
    assert hub.writer().latest() == 1
    hub.close()
    stalled.close()


def test_an_interrupted_call_does_not_spoil_the_next(hub, monkeypatch):
    hub.publish(np.arange(5))
    writer = hub.writer()
    for cause, raised in [(KeyboardInterrupt,) * 2, (TimeoutError, ReplayTimeoutError)]:

        def interrupt(channel, cause=cause):
            raise cause

        with monkeypatch.context() as patch, pytest.raises(raised):
            patch.setattr(hub_link, "receive_version", interrupt)
            writer.latest()
    assert_same(writer.latest(), np.arange(5))
