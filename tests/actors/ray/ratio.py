"""Four actors on two shards under a rate limiter, while one shard is killed and returns.

The inserts are counted by the shards, and the samples here, so neither count is the limiter's own.
"""

import itertools
import time

import replay_tf
from tests.helpers import INT

MIN_SIZE, SAMPLES_PER_INSERT, TOLERANCE, BATCH = 100, 4, 200, 32
PHASES = "before the kill", "while the shard is away", "after its return"


class _Actor:
    def act(self, writer):
        for number in itertools.count():
            writer.add_batch(number)


def drifts_by_phase(batches):
    """Returns, by phase, how far the samples were from what the inserts had earned, and those.

    It looks after every tenth of so many batches in each phase.
    """
    import ray

    limiter = replay_tf.RateLimiter(MIN_SIZE, SAMPLES_PER_INSERT, TOLERANCE, timeout=120)
    buffer = replay_tf.RayReplayBuffer(
        INT, 40_000, num_shards=2, num_streams=4, rate_limiter=limiter
    )
    actors = [ray.remote(num_cpus=0)(_Actor).remote() for _ in range(4)]
    for stream, actor in enumerate(actors):
        actor.act.remote(buffer.writer(stream))
    dataset = iter(buffer.as_dataset(BATCH))
    victim = buffer._core.shards[1]
    added = [0, 0]  # By shard, as each last said.
    lost = samples = 0

    def inserts():
        for shard in buffer._core.shards:
            if stats := shard.answer(shard.call_if_up("stats")):
                added[shard.number] = stats.steps_added
        return sum(added) + lost

    def sample_for_a_phase():
        nonlocal samples
        before, drifts = added.copy(), []
        for _ in range(batches // 10):
            samples += sum(len(next(dataset)[0]) for _ in range(10))
            drifts.append((inserts() - MIN_SIZE) * SAMPLES_PER_INSERT - samples)
        by_shard = {f"inserts into shard {n}": added[n] - before[n] for n in range(2)}
        return {"least": min(drifts), "most": max(drifts), **by_shard}

    def until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    def limiter_is_full():  # No step is then stored until the next batch, so the counts are final.
        return (inserts() + 1 - MIN_SIZE) * SAMPLES_PER_INSERT - samples > TOLERANCE

    try:
        until(lambda: limiter_is_full() and all(buffer._core._admission.poll()))
        buffer.snapshot_shards()
        in_snapshot = added[1]
        results = [sample_for_a_phase()]
        until(limiter_is_full)
        victim.stop_watching()  # So that it stays away for a whole phase.
        ray.kill(victim.handle, no_restart=False)
        lost, added[1] = added[1] - in_snapshot, in_snapshot
        until(lambda: len(buffer) >= 0 and not victim.is_up)
        results.append(sample_for_a_phase())
        victim.start_watching()
        until(lambda: victim.is_up and all(buffer._core._admission.poll()))
        results.append(sample_for_a_phase())
    finally:
        for actor in actors:
            ray.kill(actor)
        buffer.close()
    return dict(zip(PHASES, results))
