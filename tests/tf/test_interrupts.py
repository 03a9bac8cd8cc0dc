import signal
import socket
import subprocess
import sys
import time
import zlib

import pytest
import tensorflow as tf

from replay_tf import Prioritized, RateLimiter, ReplayBuffer
from replay_tf.tf import interrupts
from tests.helpers import STACK, python, run_python, signalled_everywhere, sliding
from tests.invariants import check_invariants

PREFETCHING = """
    import numpy as np, replay_tf, signal, sys
    spec = replay_tf.ArraySpec((84, 84, 4), "uint8")
    limiter = replay_tf.RateLimiter(1, 1, tolerance=256, timeout=1000)
    buffers = [replay_tf.ReplayBuffer(spec, 9, rate_limiter=one) for one in (None, limiter)]
    for buffer in buffers:
        buffer.add_batch(np.zeros(spec.shape, "uint8"))
    busy, blocked = (iter(buffer.as_dataset(256).prefetch(20)) for buffer in buffers)
    inline = iter(buffers[0].as_dataset(256))
    next(blocked), next(inline), next(busy)
"""


def batches(beta=0.4, limiter=None, prefetch=0):
    buffer = ReplayBuffer(STACK, 9, sampler=Prioritized(beta=beta), rate_limiter=limiter)
    buffer.add_batch(sliding(0))
    dataset = buffer.as_dataset(2)
    return iter(dataset.prefetch(prefetch) if prefetch else dataset)


def failing_once(error):
    errors = [error]

    def beta():
        if errors:
            raise errors.pop()
        return 0.5

    return beta


def test_exit_with_prefetching_iterators_alive():
    assert run_python(PREFETCHING + "    print('done')") == "done\n"


def test_ctrl_c_ends_a_wait_for_a_batch():
    code = """
    try:
        print("ready", flush=True)
        next(blocked)
    except KeyboardInterrupt:
        sys.exit(7)
    """
    command, options = python(PREFETCHING + code)
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as child:
        try:
            assert child.stdout.readline() == "ready\n"
            time.sleep(0.3)
            child.send_signal(signal.SIGINT)
            assert child.wait(120) == 7
        finally:
            child.kill()


@pytest.mark.parametrize(
    ("options", "calls_back"),
    [
        ({}, False),
        ({"sampler": Prioritized()}, False),
        ({"rate_limiter": RateLimiter(min_size=1)}, False),
        ({"sampler": Prioritized(beta=lambda: 0.5)}, True),
        ({"codec": zlib, "rate_limiter": RateLimiter(min_size=1)}, True),
    ],
)
def test_ctrl_c_arrives_as_itself_wherever_in_a_batch_it_lands(options, calls_back):
    buffer = ReplayBuffer(STACK, 9, **options)
    buffer.add_batch(sliding(0))
    iterator = iter(buffer.as_dataset(2))
    next(iterator)
    outcomes = list(signalled_everywhere(iterator.__next__))
    assert ("answer" in dict(outcomes)) == calls_back
    assert [one for one in outcomes if type(one[1]) is not KeyboardInterrupt] == []
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert (next(iterator)[0].numpy() == sliding(0)).all()
    check_invariants(buffer)


def test_a_program_keeps_its_own_wakeup_socket():
    with socket.socket() as own:
        own.setblocking(False)
        usual = signal.set_wakeup_fd(own.fileno())
        try:
            interrupts._SignalCounter().start()
        finally:
            assert signal.set_wakeup_fd(usual, warn_on_full_buffer=False) == own.fileno()


@pytest.mark.parametrize("status", [7, -1, "preempted"])
def test_a_handler_s_exit_status_is_kept_wherever_in_a_batch_it_lands(status):
    def handler(*_):
        sys.exit(status)

    iterator = batches(beta=lambda: 0.5)
    next(iterator)
    usual = signal.signal(signal.SIGINT, handler)
    try:
        outcomes = list(signalled_everywhere(iterator.__next__))
    finally:
        assert signal.signal(signal.SIGINT, usual) is handler
    assert "answer" in dict(outcomes)
    assert {repr(raised) for _, raised in outcomes} == {f"SystemExit({status!r})"}


def test_a_handler_that_a_handler_installs_during_a_batch_stays():
    def beta():
        signal.raise_signal(signal.SIGTERM)
        return 0.5

    iterator = batches(beta)
    usual = signal.signal(signal.SIGTERM, lambda number, _: signal.signal(number, signal.SIG_IGN))
    try:
        next(iterator)
    finally:
        assert signal.signal(signal.SIGTERM, usual) is signal.SIG_IGN


@pytest.mark.parametrize("limiter", [None, RateLimiter(min_size=1)])
@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("a worker ended with SystemExit: 0"),
        ValueError("it said KeyboardInterrupt: twice"),
        SystemExit(-1),
        KeyboardInterrupt(),
    ],
    ids=repr,
)
def test_what_a_user_s_function_raises_arrives_as_itself(error, limiter):
    iterator = batches(failing_once(error), limiter)
    with pytest.raises(type(error)) as raised:
        next(iterator)
    assert raised.value is error
    assert (next(iterator)[0].numpy() == sliding(0)).all()


def test_the_text_of_a_prefetched_error_is_not_acted_on():
    iterator = batches(failing_once(RuntimeError("ended with SystemExit: 0")), prefetch=2)
    with pytest.raises(tf.errors.OpError, match="RuntimeError: ended with SystemExit: 0"):
        next(iterator)


def test_a_schedule_that_runs_out_does_not_end_the_dataset_in_silence():
    with pytest.raises(tf.errors.OpError):
        next(batches(iter(()).__next__))


def test_only_a_main_thread_that_cannot_run_handlers_holds_a_signal_up():
    code = """
        import ctypes, signal, threading, time
        from replay_tf.tf.interrupts import SignalMonitor
        signal.signal(signal.SIGTERM, lambda *_: None)
        monitor = SignalMonitor()

        def is_held_up_in(wait):
            polls, done = [], threading.Event()

            def poll():
                time.sleep(0.1)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
                for _ in range(3):
                    time.sleep(0.1)
                    # Two iterators of a dataset may poll its monitor at the same moment.
                    polls.extend([monitor.is_signal_held_up(), monitor.is_signal_held_up()])
                libc.pthread_mutex_unlock(mutex)
                done.set()

            threading.Thread(target=poll).start()
            wait(done)
            done.wait()
            return any(polls)

        def sleep(done):
            time.sleep(0.6)

        def wait_in_c(done):
            libc.pthread_mutex_lock(mutex)

        libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
        for wait in (sleep, threading.Event.wait, wait_in_c):
            libc.pthread_mutex_init(mutex, None)
            libc.pthread_mutex_lock(mutex)
            print(is_held_up_in(wait))
    """
    assert run_python(code).split() == ["False", "False", "True"]


def test_a_program_keeps_its_own_handler_for_the_probe_s_signal_and_is_not_sent_it():
    received = []
    usual = signal.signal(signal.SIGURG, lambda number, _: received.append(number))
    try:
        probe = interrupts._Probe()
        probe.install()
        assert probe.send() > probe.answered_at and not received
        signal.raise_signal(signal.SIGURG)
        assert received == [signal.SIGURG]
    finally:
        signal.signal(signal.SIGURG, usual)


def test_a_signal_to_a_forked_child_does_not_end_the_parent_s_wait():
    code = """
        import os, signal, threading, time, replay_tf
        spec = replay_tf.ArraySpec((), "int32")
        buffer = replay_tf.ReplayBuffer(spec, 9, rate_limiter=replay_tf.RateLimiter(min_size=1))
        iterator = iter(buffer.as_dataset(1))
        signal.signal(signal.SIGTERM, lambda *_: os._exit(3))
        statuses = []

        def signal_children():
            for delay in (0.3, 0, 0, 0):  # A signal may come before the child has run any Python.
                time.sleep(0.2)
                if not (child := os.fork()):
                    time.sleep(20)
                    os._exit(0)
                time.sleep(delay)
                os.kill(child, signal.SIGTERM)
                statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
            time.sleep(0.5)
            buffer.add_batch(7)

        threading.Thread(target=signal_children).start()
        print(next(iterator)[0].numpy(), statuses)
    """
    assert run_python(code) == "[7] [3, 3, 3, 3]\n"
