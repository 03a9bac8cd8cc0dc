"""What threads, forks and Ctrl-C can do to each other."""

import concurrent.futures
import os
import threading
import time
import zlib

import pytest

from replay_tf import ClosedError, Episode, RateLimiter, ReplayBuffer
from tests.helpers import (
    STACK,
    assert_same,
    filled,
    run_python,
    sliding,
    stacked,
    step,
    trajectory_spec,
)
from tests.threads import repeating


def test_a_restore_into_a_small_buffer_under_a_writer_does_not_crash():
    code = """
        import itertools
        import numpy as np
        from replay_tf import ArraySpec
        from tests.threads import repeating
        from replay_tf.core.buffer import Buffer
        from tests.invariants import check_invariants
        from replay_tf.core.options import Options
        from replay_tf.core.selecting import list_starts
        from replay_tf.core.snapshots.stream import Snapshot, loaded

        spec, random = ArraySpec((64, 64, 3), np.uint8), np.random.default_rng(0)
        images = np.tile(random.integers(0, 8, spec.shape, np.uint8), (3000, 1, 1, 1))
        images[:, :8] = random.integers(0, 8, images[:, :8].shape)
        large, small = Buffer(Options(spec, 3000)), Buffer(Options(spec, 20, codec="zstd"))
        for image in images:
            large.add([image])
        data, fresh = b"".join(Snapshot(*large.get_state())), itertools.cycle(images)
        with repeating(lambda: small.add([next(fresh)])):
            for _ in range(10):  # Each encodes the few steps that it keeps anew.
                loaded(small.read_state, data)()
        check_invariants(small)
        known = {image.tobytes() for image in images}
        plan = small.plan(None)
        kept, *_ = small.get(plan, small.with_state(list_starts, plan))
        print(sum(image.tobytes() in known for image in kept))
    """
    assert run_python(code) == "20\n"


def test_a_codec_of_the_users_serves_one_thread_at_a_time_even_in_two_buffers():
    class Stateful:
        def compress(self, data):
            return self._through_a_field(zlib.compress(data))

        def decompress(self, data):
            return self._through_a_field(zlib.decompress(data))

        def _through_a_field(self, result):
            self.result = result
            time.sleep(1e-4)
            return self.result

    codec = Stateful()
    one, other = (filled(ReplayBuffer(STACK, 99, codec=codec), [sliding(0)]) for _ in range(2))

    def read(buffer):
        items, info = buffer.sample(2)
        assert_same(items, stacked([sliding(key) for key in info.keys]))

    with repeating(lambda: read(one), lambda: read(other)):
        filled(one, map(sliding, range(1, 60)))


def test_ctrl_c_anywhere_in_a_large_sample_leaves_the_next_one_working():
    code = """
        import faulthandler, threading
        import numpy as np
        from replay_tf import ArraySpec
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.options import Options
        from tests.helpers import signalled_everywhere

        buffer = Buffer(Options(ArraySpec((256, 256), np.uint8), 9))
        buffer.add([np.full((256, 256), 7, np.uint8)])
        sample = lambda: buffer.sample(buffer.plan(None), 64)[0]
        sample()
        for place, raised in signalled_everywhere(sample):
            faulthandler.dump_traceback_later(30, exit=True)
            results = []
            other = threading.Thread(target=lambda: results.append(sample()))
            other.start()
            other.join()
            assert type(raised) is KeyboardInterrupt, (place, raised)
            assert (results[0] == 7).all() and (sample() == 7).all()
            print(place)
    """
    assert "_run_build" in run_python(code).split()


def test_a_starved_sampler_and_one_that_the_ratio_blocks_both_sleep(monkeypatch):
    limiter = RateLimiter(samples_per_insert=1, tolerance=2)
    buffer = filled(ReplayBuffer(trajectory_spec(), 99, rate_limiter=limiter), [step(0)])
    buffer.sample(2)
    core, looks = buffer._core, []
    assert not buffer.get([], Episode(3))[1].keys.size  # Its kernels load before the wait.
    size = core.size
    monkeypatch.setattr(core, "size", lambda: looks.append(None) or size())
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        started = time.monotonic()
        waits = [pool.submit(buffer.sample, 2, view) for view in (Episode(3), None)]
        time.sleep(0.3)
        buffer.close()
        assert all(isinstance(wait.exception(), ClosedError) for wait in waits)
    assert len(looks) <= 6 + 2 * (time.monotonic() - started) / 0.25  # One look after each nap.


def test_stats_waits_for_no_writer_so_that_a_signal_handler_can_ask_for_them():
    class Slow:
        decompress = staticmethod(zlib.decompress)

        def compress(self, data):
            is_encoding.set()
            assert may_go_on.wait(30)
            return zlib.compress(data)

    is_encoding, may_go_on = threading.Event(), threading.Event()
    buffer = ReplayBuffer(STACK, 9, codec=Slow(), max_bytes=10**6)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        add = pool.submit(buffer.add_batch, sliding(0))
        assert is_encoding.wait(60) and buffer.stats().steps == 0
        may_go_on.set()
    assert add.result() == 0


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_another_threads_prefill_ends_in_a_forked_child():
    code = """
        import os, threading
        from replay_tf import ArraySpec, RateLimiter, ReplayTimeoutError
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.options import Options

        limiter = RateLimiter(samples_per_insert=1, tolerance=1, timeout=0)
        buffer = Buffer(Options(ArraySpec((), "int32"), 99, rate_limiter=limiter))
        other = threading.Thread(target=(prefill := buffer.limiter.prefill()).__enter__)
        other.start()
        other.join()
        if child := os.fork():
            os.waitpid(child, 0)
        try:
            for t in range(9):
                buffer.add([t])
        except ReplayTimeoutError:
            pass
        print(buffer.size(), flush=True)
        os._exit(0)
    """
    assert run_python(code).split() == ["2", "9"]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_child_forked_while_threads_work_can_add_and_sample():
    code = """
        import faulthandler, itertools, os, zlib
        from replay_tf import Prioritized, RateLimiter
        from tests.threads import repeating
        from replay_tf.core.buffer import Buffer
        from replay_tf.core.options import Options
        from tests.invariants import check_invariants
        from replay_tf.core.frames.handle_store import HandleStore
        from tests.helpers import INT, STACK, sliding

        for codec in ("auto", zlib):
            options = {"codec": codec, "sampler": Prioritized(), "rate_limiter": RateLimiter()}
            buffer, times = Buffer(Options((INT, STACK), 50, **options)), itertools.count()
            source, store = buffer.batch_sampler(buffer.plan(None), 2000), HandleStore(codec)

            def add():
                buffer.add([t := next(times), sliding(t)])
                store.release(store.add([sliding(t)]))

            def sample():
                numbers, images, *_ = source(buffer)
                assert all((images[at] == sliding(numbers[at])).all() for at in (0, -1))

            add(), sample(), check_invariants(buffer)
            with repeating(add, sample):
                for _ in range(15):
                    if not (child := os.fork()):
                        faulthandler.dump_traceback_later(60, exit=True)
                        add(), sample(), check_invariants(buffer)
                        os._exit(0)
                    assert os.waitpid(child, 0)[1] == 0
                    print("ok")
    """
    assert run_python(code).split() == ["ok"] * 30
