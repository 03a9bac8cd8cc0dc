import signal
import socket
import subprocess
import sys
import time

import pytest

from replay_tf import Prioritized, RateLimiter, ReplayBuffer
from replay_tf.tf import interrupts
from tests.helpers import STACK, python, run_python, signalled_everywhere, sliding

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
    "options", [{}, {"sampler": Prioritized()}, {"rate_limiter": RateLimiter(min_size=1)}]
)
def test_ctrl_c_arrives_as_itself_wherever_in_a_batch_it_lands(options):
    buffer = ReplayBuffer(STACK, 9, **options)
    buffer.add_batch(sliding(0))
    iterator = iter(buffer.as_dataset(2))
    next(iterator)
    outcomes = list(signalled_everywhere(iterator.__next__))
    assert "callback" in dict(outcomes)
    assert [one for one in outcomes if type(one[1]) is not KeyboardInterrupt] == []
    assert (next(iterator)[0].numpy() == sliding(0)).all()
    buffer._core.check_invariants()


def test_a_program_keeps_its_own_wakeup_socket():
    with socket.socket() as own:
        own.setblocking(False)
        usual = signal.set_wakeup_fd(own.fileno())
        try:
            interrupts._Watch().start()
        finally:
            assert signal.set_wakeup_fd(usual) == own.fileno()


def test_a_handler_s_exit_status_is_kept_unless_tensorflow_discards_it():
    buffer = ReplayBuffer(STACK, 9)
    buffer.add_batch(sliding(0))
    iterator = iter(buffer.as_dataset(2))
    next(iterator)
    usual = signal.signal(signal.SIGINT, lambda *_: sys.exit(7))
    try:
        outcomes = list(signalled_everywhere(iterator.__next__))
    finally:
        signal.signal(signal.SIGINT, usual)
    assert repr(dict(outcomes)["callback"]) == "SystemExit(7)"
    assert {repr(raised) for _, raised in outcomes} <= {"SystemExit(7)", "KeyboardInterrupt()"}
