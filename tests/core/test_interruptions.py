"""An exception at any line of an operation must leave a sound buffer."""

import contextlib
import gc
import itertools
import linecache
import sys
import threading
import zlib

import numpy as np
import pytest

from replay_tf import (
    ArraySpec,
    MonteCarlo,
    NStep,
    Prioritized,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
)
from replay_tf.core.buffer import Buffer
from replay_tf.core.options import Options
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.threads import waiting
from tests.helpers import (
    STACK,
    assert_same,
    check,
    episode,
    everything,
    filled,
    frame,
    restore,
    signalled_everywhere,
    sliding,
    snapshot_of,
    stacked,
    step,
    trajectory_spec,
)
from tests.invariants import check_invariants


@contextlib.contextmanager
def failing_at_line(count, error):
    """Raises `error` before the package's line number `count` runs. Yields whether it did."""
    lines, raised = itertools.count(), []

    def trace(frame, event, _):
        # Python itself does not protect the line that leaves a `with` block from a tracer.
        if event == "line" and next(lines) >= count and not is_with_line(frame):
            raised.append(True)
            raise error
        return trace if "replay_tf" in frame.f_globals.get("__name__", "") else None

    gc.disable()  # Python swallows an error in the finalizer of another test's garbage.
    sys.settrace(trace)
    try:
        with contextlib.suppress(error):
            yield raised
    finally:
        sys.settrace(None)
        gc.enable()


def is_with_line(frame):
    return linecache.getline(frame.f_code.co_filename, frame.f_lineno).lstrip().startswith("with ")


def numbered(t):
    image = sliding(t)
    if t % 3 == 0:  # Noise fills pages quickly.
        image = np.random.default_rng(t).integers(0, 256, STACK.shape, np.uint8)
    return step(image, action=t)


def assert_sound(buffer):
    check(buffer)
    stored = everything(buffer)
    assert_same(stored.observation, np.stack([numbered(t).observation for t in stored.action]))


def new_buffer(steps=70, **options):
    buffer = ReplayBuffer(trajectory_spec(STACK), 64, sampler=Prioritized(), **options)
    return filled(buffer, map(numbered, range(steps)))


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_an_interrupted_add_stores_all_of_the_step_or_none(error):
    buffer, random, interrupted = new_buffer(max_bytes=90_000), np.random.default_rng(0), 0
    for t in range(70, 1600):
        with failing_at_line(random.integers(800), error) as raised:
            buffer.add_batch(numbered(t))
        if raised:
            interrupted += 1
            assert_sound(buffer)
    assert 200 < interrupted < 1400


def test_an_interrupted_update_writes_all_of_its_steps_or_none():
    buffer = new_buffer()
    buffer.cut()
    keys = buffer.starts()[-5:]
    for count in itertools.count(0, 3):
        buffer.sample(3, MonteCarlo(1))
        before, saving = everything(buffer), Snapshot(*buffer._core.get_state())
        steps = stacked([numbered(100 + 5 * count + at) for at in range(5)])
        values = {"observation": steps.observation, "action": steps.action}
        values |= {"reward": steps.action, "discount": [count % 2] * 5}
        with failing_at_line(count, KeyboardInterrupt) as raised:
            buffer.update(keys, values)
        assert_sound(buffer)
        stored = everything(buffer)
        assert stored.action[-5:].tolist() in (before.action[-5:].tolist(), steps.action.tolist())
        copy = restore(new_buffer(steps=0), snapshot_of(buffer))
        assert_same(*(everything(one, MonteCarlo(1)) for one in (buffer, copy)))
        assert_same(everything(restore(copy, b"".join(saving))), before)
        if not raised:
            break
    assert count > 100


def test_making_room_for_tables_can_be_interrupted_anywhere():
    """It evicts, moves rows and frames, renumbers the frames and shrinks the tables."""
    spec, gammas = trajectory_spec(ArraySpec((16, 32), np.uint8)), np.linspace(0, 1, 8)
    images = np.stack([frame(t, (16, 32)) for t in range(1200)])
    steps = [
        one._replace(observation=images[t], action=t)
        for t, one in enumerate(episode([1] * 3) * 300)
    ]
    data = snapshot_of(filled(ReplayBuffer(spec, 9999, max_bytes=120_000), steps))
    for count in itertools.count(0, 9):
        buffer = restore(ReplayBuffer(spec, 9999, max_bytes=120_000), data)
        for gamma in gammas:
            buffer.get(buffer.starts(MonteCarlo(gamma))[-1:], MonteCarlo(gamma))
        ids = buffer._core.gate.state.store.frames.identities.size
        with failing_at_line(count, KeyboardInterrupt) as raised:
            buffer.sample(2, MonteCarlo(1))
        check(buffer)
        stored = everything(buffer)
        assert_same(stored.observation, images[stored.action])
        if not raised:
            break
    assert buffer._core.gate.state.store.frames.identities.size < 0.8 * ids


def test_an_add_that_outgrows_two_hash_tables_at_once_can_be_interrupted_anywhere(monkeypatch):
    monkeypatch.setattr("replay_tf.core.frames.frame_index._MOST_REBUILT", 50)
    spec, wide = ArraySpec((), np.int64), np.arange(80) + 1000
    for count in itertools.count(0, 5):
        buffer = Buffer(Options(spec, 80 * 200, num_streams=80, frames={"": "whole"}))
        for t in itertools.count():
            index = buffer.gate.state.store.frames.index
            if len(index.next_table) and index.totals["rehashed"] == t:
                break
            buffer.add([t], 0)
        with failing_at_line(count, KeyboardInterrupt) as raised:
            buffer.add([wide])
        check_invariants(buffer)
        if not raised:
            break
    assert len(buffer.gate.state.store.frames.index.table) > len(index.next_table)


@pytest.mark.parametrize("operation", ["sample", "update", "save", "restore"])
def test_other_operations_can_be_interrupted_anywhere(operation, tmp_path):
    buffer = new_buffer()
    buffer.save(tmp_path / "file")
    data = (tmp_path / "file").read_bytes()
    call = {
        "sample": lambda: buffer.sample(3, NStep(2, 0.5)),
        "update": lambda: buffer.update_priorities(buffer.starts()[-4:], count + 1),
        "save": lambda: buffer.save(tmp_path / "file"),
        "restore": lambda: restore(buffer, data),
    }[operation]
    # These compile their kernels, which would never finish if every attempt were interrupted.
    buffer.sample(3, NStep(2, 0.5))
    buffer.update_priorities(buffer.starts()[-4:], 1)
    for count in itertools.count(0, 1 if operation in ("sample", "update") else 7):
        buffer.add_batch(numbered(count + 70))
        with failing_at_line(count, KeyboardInterrupt) as raised:
            call()
        assert_sound(buffer)
        if not raised:
            break
        if operation == "save":
            assert_sound(ReplayBuffer.load(tmp_path / "file"))
    assert count > 10


@pytest.mark.parametrize("operation", ["add", "sample", "get", "update", "cut", "stats"])
def test_ctrl_c_arrives_as_itself_and_leaves_no_lock_held(operation):
    buffer, times = new_buffer(rate_limiter=RateLimiter()), itertools.count(70)
    calls = {
        "add": lambda: buffer.add_batch(numbered(next(times) % 6)),
        "sample": lambda: buffer.sample(3, NStep(2, 0.5)),
        "get": lambda: buffer.get(buffer.starts()[-2:]),
        "update": lambda: buffer.update_priorities([60, 61], 2.0),
        "cut": buffer.cut,
        "stats": buffer.stats,
    }
    calls[operation]()
    outcomes = []
    for outcome in signalled_everywhere(calls[operation]):
        other = threading.Thread(target=calls["add"], daemon=True)
        other.start()
        other.join(30)
        assert not other.is_alive(), outcome
        outcomes.append(outcome)
    assert len(outcomes) > 10
    assert [one for one in outcomes if type(one[1]) is not KeyboardInterrupt] == []
    assert_sound(buffer)


def test_ctrl_c_arrives_as_itself_anywhere_in_a_wait(monkeypatch):
    monkeypatch.setattr(
        waiting, "seconds_waited_since", lambda _: 0.001
    )  # The same three naps every time.
    buffer = ReplayBuffer(STACK, 9, rate_limiter=RateLimiter(timeout=0.0025))

    def wait():
        try:
            buffer.sample(1)
        except ReplayTimeoutError:
            pass

    wait()
    outcomes = list(signalled_everywhere(wait))
    assert len(outcomes) > 30
    assert [one for one in outcomes if type(one[1]) is not KeyboardInterrupt] == []


def test_a_codec_that_fails_changes_nothing():
    class Flaky:
        is_broken = False

        def compress(self, data):
            return zlib.compress(data)

        def decompress(self, data):
            if self.is_broken:
                raise RuntimeError("broken codec")
            return zlib.decompress(data)

    codec = Flaky()
    buffer = new_buffer(codec=codec)
    codec.is_broken = True
    for call in (lambda: buffer.add_batch(numbered(500)), lambda: buffer.sample(64)):
        with pytest.raises(RuntimeError, match="broken codec"):
            call()
    codec.is_broken = False
    assert buffer.stats().steps_added == 70
    assert_sound(buffer)
