import concurrent.futures
import signal
import subprocess
import threading
import time
import zlib

import numpy as np
import pytest

from replay_tf import (
    ArraySpec,
    ClosedError,
    InvalidArgumentError,
    InvalidStepError,
    MonteCarlo,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
)
from replay_tf.core.buffer import Buffer
from replay_tf.core.options import Options
from tests.helpers import INT, episode, filled, python, trajectory_spec


def limited(spec=INT, **options):
    return ReplayBuffer(spec, 100, rate_limiter=RateLimiter(**options))


def in_background(function, *arguments):
    return concurrent.futures.ThreadPoolExecutor(1).submit(function, *arguments)


def test_sampling_waits_for_the_minimum_size():
    buffer = filled(limited(min_size=3, timeout=0.05), range(2))
    with pytest.raises(ReplayTimeoutError, match="have 2 steps, need min_size=3"):
        buffer.sample(1)
    assert buffer.stats().sample_wait_seconds > 0
    buffer = limited(min_size=3)
    batch = in_background(buffer.sample, 1)
    filled(buffer, [5] * 3)
    assert batch.result()[0].tolist() == [5]


def test_whichever_side_is_ahead_times_out_with_have_and_need():
    buffer = filled(limited(min_size=2, samples_per_insert=2, tolerance=4, timeout=0.01), range(4))
    with pytest.raises(ReplayTimeoutError, match="could not add.*have 0 items sampled, need 2"):
        buffer.add_batch(4)
    buffer.sample(4), buffer.sample(4)
    with pytest.raises(ReplayTimeoutError, match="could not sample.*have 2 steps.*need 4"):
        buffer.sample(4)
    assert len(buffer) == 4


def test_settings_under_which_both_sides_could_block_are_refused():
    with pytest.raises(InvalidArgumentError, match="both sides could block"):
        limited(samples_per_insert=8, tolerance=4)
    with pytest.raises(InvalidArgumentError, match="tolerance of at least 20"):
        limited(samples_per_insert=8, tolerance=19).as_dataset(32)
    with pytest.raises(InvalidArgumentError, match="never reaches"):
        limited(min_size=101)


def test_close_wakes_both_sides():
    empty, full = limited(min_size=5), filled(limited(samples_per_insert=1, tolerance=1), [0, 1])
    waits = [in_background(empty.sample, 1), in_background(full.add_batch, 2)]
    time.sleep(0.05)
    empty.close(), full.close()
    assert all(isinstance(wait.exception(10), ClosedError) for wait in waits)


def test_a_suspension_does_not_run_out_the_timeout():
    command, options = python("""
        import os, signal, threading, time
        import numpy as np
        from replay_tf import ArraySpec, RateLimiter
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.options import Options

        buffer = Buffer(Options(ArraySpec((), np.int32), 9, rate_limiter=RateLimiter(2, timeout=2)))
        buffer.add([[7]])

        def suspend_then_add():
            time.sleep(0.1)
            print(flush=True)
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.2)
            buffer.add([[7]])

        threading.Thread(target=suspend_then_add).start()
        buffer.sample(buffer.plan(None), 1)
    """)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as child:
        child.stdout.readline()
        time.sleep(2.5)
        child.send_signal(signal.SIGCONT)
        assert child.wait(60) == 0


def test_prefill_and_refused_steps_do_not_count():
    buffer = limited(samples_per_insert=1, tolerance=1, timeout=0)
    with buffer.prefill():
        filled(buffer, range(50))
    with pytest.raises(InvalidStepError):
        buffer.add_batch("text")
    buffer.add_batch(50)
    with pytest.raises(ReplayTimeoutError):
        buffer.add_batch(51)


def test_adds_go_on_while_a_sampler_lacks_a_finished_episode():
    buffer = limited(trajectory_spec(), samples_per_insert=1, tolerance=2, timeout=20)
    batch = in_background(buffer.sample, 1, MonteCarlo(1))
    filled(buffer, episode([1] * 30))
    assert batch.result()[0].returns[0] > 0


def test_the_counters_are_saved(tmp_path):
    filled(limited(samples_per_insert=1, tolerance=2, timeout=0), range(3)).save(tmp_path / "file")
    with pytest.raises(ReplayTimeoutError):
        ReplayBuffer.load(tmp_path / "file").add_batch(3)


def run_schedule(seed):
    """Two writers and two readers with random pauses, and exactly enough work to finish."""
    random = np.random.default_rng(seed)
    ratio, batch = random.choice([0.5, 1, 4]), int(random.choice([1, 2, 8]))
    tolerance = (batch + 2 * ratio) / 2 + random.choice([0, 0, 3])
    buffer = Buffer(Options(INT, 99, num_streams=2, rate_limiter=RateLimiter(2, ratio, tolerance)))
    recipe, balances = buffer.plan(None), []
    buffer.add([[0, 0]])

    def work(call, pauses):
        for pause in pauses:
            if pause:
                time.sleep(pause)
            call()
            with buffer.limiter._lock, buffer.gate.lock:
                counters = buffer.limiter.counters
            balances.append(counters.inserts * ratio - counters.samples)

    jobs = [
        (lambda: buffer.add([[1, 1]]), 8),
        (lambda: buffer.sample(recipe, batch), int(16 * ratio) // batch),
    ]
    threads = [
        threading.Thread(target=work, args=(call, (random.random(count) < slowness) * 2e-4))
        for (call, count), slowness in zip(jobs * 2, random.choice([0, 0.1, 0.9], 4))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(balances) == 2 * sum(count for _, count in jobs), f"schedule {seed} deadlocked"
    assert max(map(abs, balances)) <= tolerance


@pytest.mark.long
def test_a_thousand_schedules_hold_the_ratio_without_deadlock():
    for seed in range(1000):
        run_schedule(seed)


def test_a_save_during_an_add_counts_only_the_steps_that_it_holds(tmp_path):
    class SavingCodec:
        """Saves the buffer while a frame is being compressed."""

        decompress = staticmethod(zlib.decompress)
        is_saving = False

        def compress(self, data):
            if self.is_saving:
                self.is_saving = False
                in_background(buffer.save, tmp_path / "file").result()
            return zlib.compress(data)

    codec = SavingCodec()
    limiter = RateLimiter(samples_per_insert=1, tolerance=50, timeout=0)
    buffer = ReplayBuffer(ArraySpec((32, 32), np.uint8), 99, codec=codec, rate_limiter=limiter)
    images = np.arange(35, dtype=np.uint8)[:, None, None].repeat(32, 1).repeat(32, 2)
    filled(buffer, images[:3])
    codec.is_saving = True
    buffer.extend(images[3:])
    loaded = ReplayBuffer.load(tmp_path / "file", codec=codec)
    assert len(loaded) == 3
    loaded.sample(50 + 2)  # The tolerance, and what the steps from min_size on have earned.
    with pytest.raises(ReplayTimeoutError):
        loaded.sample(1)
