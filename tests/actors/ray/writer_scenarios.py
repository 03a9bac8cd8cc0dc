"""What test_cluster.py runs for writers, in the same cluster as scenarios.py."""

import concurrent.futures
import contextlib
import functools
import logging.handlers
import time
from unittest import mock

import numpy as np
import pytest

import replay_tf
from replay_tf import ClosedError, NStep, ReplayTimeoutError, StreamRestarted, Writer
from replay_tf.actors.ray.intake import Intake
from replay_tf.core.buffer import Buffer
from replay_tf.core.options import Options
from tests.actors.ray.scenarios import SPEC, until, warnings_logged
from tests.helpers import FIRST, INT, filled, sliding, step


@contextlib.contextmanager
def only_full_chunks_and_no_errors_from_ray():
    handler, logger = logging.handlers.BufferingHandler(1000), logging.getLogger("ray")
    logger.addHandler(handler)
    try:
        with (
            mock.patch("replay_tf.actors.writers._LONGEST_HOLD_SECONDS", 1000),
            mock.patch("replay_tf.actors.ray.links._TRUSTED_SECONDS", 0),
        ):
            yield
    finally:
        logger.removeHandler(handler)
    assert not [record for record in handler.buffer if record.levelno >= logging.ERROR]


@only_full_chunks_and_no_errors_from_ray()
def a_writer_from_before_a_death_reconnects_with_a_cut_and_loses_nothing(cluster):
    import ray

    played = [step(sliding(0), FIRST), *(step(sliding(t)) for t in range(1, 70))]
    with replay_tf.RayReplayBuffer(SPEC, 9999, num_shards=1, num_streams=4) as sharded:
        writer, unclosed, replaced, early = (sharded.writer(n).__enter__() for n in range(4))
        filled(writer, played[:10]).flush()
        sharded.snapshot_shards()
        with warnings_logged() as logged, concurrent.futures.ThreadPoolExecutor() as pool:
            ray.kill(sharded._core.shards[0].handle, no_restart=False)
            until(lambda: "is down" in logged())
            while_away = pool.submit(filled(early, played[:1]).close)
            until(lambda: "is back" in logged())
            while_away.result()
            filled(writer, played[10:]).close()
            assert len(sharded) == 1 + 70
            filled(unclosed, played[:1])
            del unclosed
            assert len(sharded) == 1 + 70 + 1
            with sharded.writer(2), pytest.raises(ClosedError, match="taken over"):
                filled(replaced, played * 10)
        assert "lost" not in logged()
        transitions, _ = sharded.sample(2000, NStep(1, 1))
        starts = {one.tobytes() for one in transitions.time_step.observation}
        assert starts == {sliding(t).tobytes() for t in range(69) if t != 9}


def what_is_published_outlasts_a_shard_and_ends_with_it(cluster):
    import ray

    def publish(number):
        sharded.publish({"weights": [np.full(200_000, number, np.float32)], "update": number})

    def holds(number, nest):
        return nest is not None and nest["update"] == number and set(nest["weights"][0]) == {number}

    with replay_tf.RayReplayBuffer(INT, 9, num_shards=1) as sharded:
        (shard,), writer = sharded._core.shards, sharded.writer()
        assert writer.latest() is None
        owner = filled(sharded.writer(), [1])
        publish(1)
        publish(2)
        assert holds(2, ray.get(ray.remote(num_cpus=0)(lambda one: one.latest()).remote(writer)))
        assert writer.latest()["weights"][0] is writer.latest()["weights"][0]
        owner.close()  # It still has the stream.

        shard.stop_watching()  # So that it stays away until it is watched again.
        ray.kill(shard.handle, no_restart=False)
        until(lambda: holds(2, writer.latest()) and len(sharded) == 0)
        publish(3)
        assert holds(2, writer.latest()) and sharded.writer().latest() is None
        shard.start_watching()
        until(lambda: holds(3, writer.latest()))

        ray.kill(shard.handle)
        with pytest.raises(ClosedError, match="gone for good"):
            until(lambda: not writer.latest())


class HoldingShard(Intake):
    """A shard that has only its writers' side, so that a test decides when steps are admitted."""

    def __init__(self):
        super().__init__(Buffer(Options(INT, 9999)), holds_steps=True)

    def go_back(self):
        HoldingShard.__init__(self)

    def stored_steps(self):
        return self._buffer.get(self._buffer.plan(None), range(self._buffer.size()))[0].tolist()


@only_full_chunks_and_no_errors_from_ray()
def a_shard_that_holds_steps_holds_back_its_writers(cluster):
    import ray

    from replay_tf.actors.ray.links import ShardLink, ShardSubscription

    shard = ray.remote(num_cpus=0)(HoldingShard).remote()

    def ask(method, *arguments):
        return ray.get(getattr(shard, method).remote(*arguments))

    def new_writer(limiter_timeout):
        open_link = functools.partial(ShardLink, shard, 0, 120, limiter_timeout)
        subscribe = functools.partial(ShardSubscription, shard, 120)
        return Writer(Options(INT, 9999), open_link, 0, subscribe)

    with pytest.raises(ReplayTimeoutError, match="4 chunk.*rate limiter"):
        filled(new_writer(0.05), range(9999))
    assert ask("progress")[1:] == (4 * 128, 0)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        flushed = pool.submit(filled(new_writer(0.3), [512]).close)
        until(lambda: ask("progress").arrived == 513)
        for _ in range(16):  # This takes longer than its timeout, which other steps keep renewing.
            ask("admit", 32)
            time.sleep(0.03)
        assert not flushed.done()
        ask("admit", 1)
        flushed.result()
    assert ask("stored_steps") == list(range(513))

    writer = filled(new_writer(120), range(128))
    ask("go_back")
    ask("stop_holding")
    with pytest.raises(StreamRestarted):
        filled(writer, range(128, 999)).flush()
    writer.flush()
    assert ask("stored_steps") == list(range(128, 999))

    ray.kill(shard)
    with pytest.raises(ray.exceptions.RayActorError):
        until(lambda: not ask("progress"))
    with pytest.raises(ClosedError, match="gone for good"):
        filled(writer, [0]).flush()


SCENARIOS = [
    a_writer_from_before_a_death_reconnects_with_a_cut_and_loses_nothing,
    what_is_published_outlasts_a_shard_and_ends_with_it,
    a_shard_that_holds_steps_holds_back_its_writers,
]
