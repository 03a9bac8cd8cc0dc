"""The stress suite's other processes: forks, exits with ops in flight, and their graphs."""

import contextlib
import faulthandler
import os
import signal
import threading
import traceback
from typing import NoReturn

import numpy as np
import tensorflow as tf

import replay_tf
from tests.endurance.measuring import isolated
from tests.endurance.stress.checker import Checker
from tests.endurance.stress.lifetimes import filled_buffer
from tests.endurance.stress.readers import Request
from tests.endurance.stress.steps import Steps

_HANG_SECONDS = 100
_BATCH_SIZE = 64
_EXACT, _FAILED, _WRONG, _REFUSED = range(4)  # A forked child exits with one of these.
_OUTPUT = "done"


def fork_and_sample(checker: Checker, request: Request) -> None:
    """Forks a child that samples through NumPy, checks its batch and exits."""
    child = os.fork()
    if child == 0:
        _sample_and_exit(checker.steps, request)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status not in (_EXACT, _REFUSED):
        raise replay_tf.ReplayError(f"a forked child ended with status {status}, on {request.view}")
    checker.count("forks with an exact batch" if status == _EXACT else "forks with no batch")


def _sample_and_exit(steps: Steps, request: Request) -> NoReturn:
    status = _FAILED
    try:
        _die_if_hung()
        items, _ = request.source.sample(request.batch_size, request.view)
        status = _WRONG if steps.check(items).wrong else _EXACT
    except (replay_tf.NotEnoughDataError, replay_tf.ReplayTimeoutError):
        status = _REFUSED
    except Exception:
        os.write(2, traceback.format_exc().encode())  # Another thread may have held sys.stderr.
    finally:
        os._exit(status)


def _die_if_hung() -> None:
    """Has the system end this child in time, with a traceback, so that no hung one is left."""
    if hasattr(signal, "alarm"):
        faulthandler.register(signal.SIGALRM, 2, chain=True)
        signal.alarm(_HANG_SECONDS)


class ForeignGraphs:
    """Runs graphs that a child process has serialised before it exited with ops in flight.

    Make it before any buffer. Both processes then trace the same functions on their first buffer,
    so that whatever a graph knows its buffer by is most likely to exist here too.
    """

    def __init__(self, checker: Checker) -> None:
        self._checker = checker
        self._buffer = filled_buffer(checker.steps)
        self._own_functions = _functions(self._buffer)

    def run(self) -> None:
        image_shape = self._checker.steps.spec.observation["image"].shape
        graphs = isolated(_exit_with_ops_in_flight, image_shape)
        self._checker.count("exits with ops in flight")
        for graph in graphs:
            self._checker.count("foreign graphs tried")
            self._checker.count("foreign graphs that ran", _runs(bytes.fromhex(graph)))


def _runs(serialised: bytes) -> bool:
    definition = tf.compat.v1.GraphDef.FromString(serialised)

    def imported() -> list[tf.Tensor]:
        return tf.graph_util.import_graph_def(definition, return_elements=[f"{_OUTPUT}:0"])

    try:
        tf.compat.v1.wrap_function(imported, [])()
    except tf.errors.OpError:
        return False
    return True


def _functions(buffer: replay_tf.ReplayBuffer) -> list[tf.types.experimental.ConcreteFunction]:
    """Returns a traced `sample` and a traced `update_priorities`, each with one output."""

    def sample() -> tf.Tensor:
        items, _ = buffer.sample(_BATCH_SIZE)
        return tf.identity(items.observation["image"], _OUTPUT)

    def update() -> tf.Tensor:
        with tf.control_dependencies([buffer.update_priorities(tf.range(4, dtype=tf.int64), 1.0)]):
            return tf.constant(True, name=_OUTPUT)

    return [tf.function(one, autograph=False).get_concrete_function() for one in (sample, update)]


def _exit_with_ops_in_flight(image_shape: list[int]) -> list[str]:
    """Returns serialised graphs, in hexadecimal, and leaves readers at work for the exit."""
    _die_if_hung()
    steps = Steps(np.random.default_rng(0).integers(4, size=(16, *image_shape), dtype=np.uint8))
    buffer = filled_buffer(steps)
    functions = _functions(buffer)
    for function in functions:
        function()  # A graph must fail elsewhere because it is foreign, and for no other reason.
    starved = filled_buffer(steps, limiter=replay_tf.RateLimiter(1, 1, _BATCH_SIZE, _HANG_SECONDS))
    datasets = [
        buffer.as_dataset(_BATCH_SIZE, num_parallel_calls=3).prefetch(100),
        starved.as_dataset(_BATCH_SIZE).prefetch(3),
    ]
    has_read = threading.Event()

    def read_one(count: tf.Tensor) -> list[tf.Tensor]:
        _, info = buffer.sample(_BATCH_SIZE)
        with tf.control_dependencies([buffer.update_priorities(info.keys, 1.0)]):
            return [count + 1]

    @tf.function(autograph=False)
    def read_many(most: tf.Tensor) -> list[tf.Tensor]:
        return tf.while_loop(lambda count: count < most, read_one, [0])

    def read_until_the_exit() -> None:
        read_many(tf.constant(1))
        iterators = [iter(dataset) for dataset in datasets]
        for iterator in iterators:
            next(iterator)
        endless = tf.constant(2**31 - 1)
        has_read.set()
        with contextlib.suppress(tf.errors.OpError):
            read_many(endless)
        threading.Event().wait()  # The iterators stay alive.

    threading.Thread(target=read_until_the_exit, daemon=True).start()
    has_read.wait()
    return [function.graph.as_graph_def().SerializeToString().hex() for function in functions]
