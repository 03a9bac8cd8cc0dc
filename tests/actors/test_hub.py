import contextlib
import multiprocessing
import os
import pickle
import socket
import stat
import sys
import threading
import zlib

import numpy as np
import pytest
from xxhash import xxh3_64_intdigest

import replay_tf
from replay_tf import (
    ActorHub,
    ClosedError,
    InvalidStepError,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayTimeoutError,
)
from replay_tf.actors import writers
from replay_tf.actors.hub_link import HubAddress, HubLink
from replay_tf.benchmarks.workloads import Workload
from tests.helpers import (
    FIRST,
    INT,
    STACK,
    assert_same,
    check,
    episode,
    everything,
    filled,
    frame,
    run_python,
    sliding,
    spec_like,
    step,
    trajectory_spec,
)

GAMES = ("pong", "breakout", "seaquest", "qbert")


def act(writer, game, folder, steps, progress=None):
    with writer:
        for number, one in enumerate(Workload(game, folder).steps(steps), 1):
            writer.add_batch(one)
            if progress is not None and number % 1000 == 0:
                writer.flush()
                progress.value = number
    assert "tensorflow" not in sys.modules
    assert writer.bytes_sent < 1000 * steps


def stored_hashes(buffer, stream):
    keys = buffer.starts()
    parts = np.array_split(keys[keys % buffer.num_streams == stream], 40)
    return [xxh3_64_intdigest(one) for part in parts for one in buffer.get(part)[0].observation]


def hashes(game, folder, steps):
    return [xxh3_64_intdigest(one.observation) for one in Workload(game, folder).steps(steps)]


@pytest.mark.long
def test_four_actors_store_real_steps_exactly_while_a_fifth_is_killed(recordings, seaquest):
    spawn = multiprocessing.get_context("spawn")
    buffer = replay_tf.ReplayBuffer(spec_like(seaquest[0]), 10**6, num_streams=5)
    progress = spawn.RawValue("q")
    with ActorHub(buffer) as hub:
        jobs = [(hub.writer(n), game, recordings, 10_000) for n, game in enumerate(GAMES)]
        jobs.append((hub.writer(4), "seaquest", recordings, 10**6, progress))
        *actors, victim = processes = [
            spawn.Process(target=act, args=job, daemon=True) for job in jobs
        ]
        for process in processes:
            process.start()
        while progress.value < 2000 and victim.is_alive():
            victim.join(0.05)
        victim.kill()
        victim.join()
        for actor in actors:
            buffer.sample(32, NStep(3, 0.99))
            actor.join(250)
    assert [actor.exitcode for actor in actors] == [0] * 4
    for stream, game in enumerate(GAMES):
        assert stored_hashes(buffer, stream) == hashes(game, recordings, 10_000)
    kept = stored_hashes(buffer, 4)
    assert len(kept) >= progress.value >= 2000 and kept == hashes("seaquest", recordings, len(kept))
    check(buffer)


def act_under_forkserver(*arguments):
    actor = multiprocessing.get_context("forkserver").Process(target=act, args=arguments)
    actor.start()
    actor.join(120)
    assert actor.exitcode == 0


def test_a_writer_works_under_forkserver(recordings, seaquest):
    buffer = replay_tf.ReplayBuffer(spec_like(seaquest[0]), 999)
    with ActorHub(buffer) as hub:
        job = (hub.writer(), "seaquest", recordings, 500)
        # A process has one fork server, and this one's may have preloaded TensorFlow.
        parent = multiprocessing.get_context("spawn").Process(target=act_under_forkserver, args=job)
        parent.start()
        parent.join(180)
    assert parent.exitcode == 0 and stored_hashes(buffer, 0) == hashes(*job[1:])


@pytest.mark.parametrize("codec", ["auto", "none", "zstd", zlib])
def test_a_frame_crosses_once_even_if_the_buffer_has_dropped_it(codec):
    buffer = replay_tf.ReplayBuffer(STACK, 2, codec=codec)
    with ActorHub(buffer) as hub, pickle.loads(pickle.dumps(hub.writer())) as writer:
        costs = []
        for t in (0, 1, 2, 50, 60, 0):
            before = writer.bytes_sent
            writer.add_batch(sliding(t)[None])
            writer.flush()
            costs.append(writer.bytes_sent - before)
            assert_same(everything(buffer)[-1], sliding(t))
    assert costs[-1] < min(costs[:-1]) and costs[-1] < 160
    check(buffer)


class NamedByAddress:
    compress, decompress = staticmethod(zlib.compress), staticmethod(zlib.decompress)

    def name(self):
        """A method, so that its text is not the same in a copy."""


def test_an_actors_copy_of_a_codec_may_have_another_name():
    buffer = replay_tf.ReplayBuffer(STACK, 2, codec=NamedByAddress())
    with ActorHub(buffer) as hub, pickle.loads(pickle.dumps(hub.writer())) as writer:
        writer.add_batch(sliding(0))
    assert_same(everything(buffer)[0], sliding(0))


@pytest.mark.parametrize("seed", range(4))
def test_steps_through_a_writer_equal_steps_added_directly(seed):
    random, spec = (
        np.random.default_rng(seed),
        trajectory_spec(replay_tf.ArraySpec((48, 48), "uint8")),
    )
    options = {"sampler": Prioritized(), "history": (None, 3)[seed % 2], "seed": 0}
    remote, direct = (replay_tf.ReplayBuffer(spec, 300, **options) for _ in range(2))
    with ActorHub(remote) as hub, hub.writer() as writer:
        for t, one in enumerate(episode([1] * 9) * 250):
            screen = np.random.default_rng(t // 700).integers(0, 256, (48, 48), np.uint8)
            screen[: (1, 1, 48)[t // 100 % 3]] = frame(random.integers(1500), (48, 48))[t % 48]
            priority = random.random() if t % 2 else None
            for target in (writer, direct):
                target.add_batch(one._replace(observation=screen), priorities=priority)
            if random.random() < 0.02:
                writer.flush()
    assert_same(remote.sample(200, NStep(2, 0.5)), direct.sample(200, NStep(2, 0.5)))
    check(remote)


def test_a_replacement_takes_over_with_a_cut():
    buffer = replay_tf.ReplayBuffer(trajectory_spec(), 99)
    with ActorHub(buffer) as hub:
        old = filled(hub.writer(), [step(0, FIRST), step(1)])
        old.flush()
        with pytest.raises(InvalidStepError, match="'observation'"):
            old.add_batch(step([1, 2]))
        with hub.writer() as new:
            filled(new, [step(10), step(11)])
        with pytest.raises(ClosedError, match="taken over"):
            filled(old, [step(2)]).flush()
    assert everything(buffer, NStep(1, 1)).next_time_step.observation.tolist() == [1, 11]


def test_the_limiter_holds_back_a_writer_and_a_shut_one_times_it_out():
    limiter = RateLimiter(1, samples_per_insert=1, tolerance=4)
    buffer = replay_tf.ReplayBuffer(INT, 10**4, rate_limiter=limiter)
    with ActorHub(buffer, timeout=2) as hub:
        actor = threading.Thread(target=lambda: filled(hub.writer(), range(200)).close())
        actor.start()
        for sampled in range(0, 200, 4):
            assert len(buffer) <= 1 + sampled + 4
            buffer.sample(4)
        actor.join()
        with pytest.raises(ReplayTimeoutError, match="4 chunk"):
            filled(hub.writer(), range(10**4))
    assert 200 < len(buffer) < 1000  # Closing stored what had arrived, which is bounded.


def test_closing_stores_what_has_arrived_where_a_shutdown_drops_it(monkeypatch):
    def shutdown_as_on_bsd(connection, how, shutdown=socket.socket.shutdown):
        shutdown(connection, how)
        with contextlib.suppress(OSError):
            while connection.recv(1 << 16, socket.MSG_DONTWAIT):
                pass

    monkeypatch.setattr(socket.socket, "shutdown", shutdown_as_on_bsd)
    monkeypatch.setattr(writers, "_LONGEST_HOLD_SECONDS", 1000)
    limiter = RateLimiter(1, samples_per_insert=1, tolerance=4)
    buffer = replay_tf.ReplayBuffer(INT, 999, num_streams=2, rate_limiter=limiter)
    with ActorHub(buffer) as hub:
        idle = hub.writer(1).__enter__()  # Its thread has to be woken.
        writer = filled(hub.writer(0), range(3 * 128))  # The limiter holds up the first chunk.
    assert everything(buffer).tolist() == list(range(3 * 128))
    writer.close()  # Every chunk was confirmed.
    idle.close()


def test_only_the_holder_of_a_writer_can_connect():
    with ActorHub(replay_tf.ReplayBuffer(INT, 9)) as hub:
        location = hub._address.location
        assert stat.S_IMODE(os.stat(os.path.dirname(location)).st_mode) == 0o700
        with pytest.raises(ClosedError):
            HubLink(HubAddress(location, bytes(32)), 0, 5)
        late = hub.writer()
    assert not os.path.exists(location)
    with pytest.raises(ClosedError, match="closed"):
        late.add_batch(1)


def host(connection):
    from replay_tf.core.buffer import Buffer
    from replay_tf.core.options import Options

    connection.send(ActorHub(Buffer(Options(INT, 9))).writer())
    connection.recv()


def test_an_actor_whose_learner_died_gets_an_error():
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    learner = spawn.Process(target=host, args=(theirs,), daemon=True)
    learner.start()
    writer = ours.recv()
    filled(writer, [1]).flush()
    assert writer.latest() is None
    learner.kill()
    learner.join()
    with pytest.raises(ClosedError, match="learner has died"):
        filled(writer, [2]).flush()
    with pytest.raises(ClosedError, match="learner has died"):
        writer.latest()


def test_a_writer_for_a_spec_of_tensors_unpickles_without_tensorflow():
    import tensorflow as tf

    buffer = replay_tf.ReplayBuffer({"x": tf.TensorSpec([2], tf.float32)}, 9)
    code = """
        import pickle, sys
        with pickle.loads(bytes.fromhex(sys.argv[1])) as writer:
            writer.add_batch({"x": [1, 2]})
        print("tensorflow" in sys.modules)
    """
    with ActorHub(buffer) as hub:
        assert run_python(code, pickle.dumps(hub.writer()).hex()) == "False\n"
    assert everything(buffer)["x"].tolist() == [[1, 2]]


def act_without_closing(writer):
    for number in range(5):
        writer.add_batch(number)


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_an_actor_that_ends_without_closing_its_writer_loses_no_steps(method):
    buffer = replay_tf.ReplayBuffer(INT, 9)
    with ActorHub(buffer) as hub:
        context = multiprocessing.get_context(method)
        actor = context.Process(target=act_without_closing, args=(hub.writer(),))
        actor.start()
        actor.join()
    assert actor.exitcode == 0
    assert everything(buffer).tolist() == [0, 1, 2, 3, 4]


def test_a_writer_that_is_deleted_loses_no_steps():
    buffer = replay_tf.ReplayBuffer(INT, 9)
    with ActorHub(buffer) as hub:
        act_without_closing(hub.writer())
    assert everything(buffer).tolist() == [0, 1, 2, 3, 4]


def test_a_writer_that_outlives_its_hub_says_what_it_lost(caplog, monkeypatch):
    monkeypatch.setattr(writers, "_LONGEST_HOLD_SECONDS", 1000)
    with ActorHub(replay_tf.ReplayBuffer(INT, 9)) as hub:
        writer = hub.writer()
        act_without_closing(writer)
    del writer
    assert "lost its last 5 steps" in caplog.text
