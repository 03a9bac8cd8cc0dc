"""Clocks and scales."""

import contextlib
import ctypes
import functools
import gc
import math
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest

_SETTLE_SECONDS, _MOST_SETTLES = 0.01, 100
_WARM_CALLS, _MOST_GROWTH = 5, 16


def resident_bytes() -> int:
    import psutil

    gc.collect()
    return psutil.Process().memory_info().rss


def trimmed_resident_bytes() -> int:
    """Without the free memory that malloc keeps, which moves by some MB from run to run."""
    resident_bytes()  # Its garbage, and that of its import, must be free before the trim.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes()


@contextlib.contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Yields a function that says how far resident memory rose in the block. Linux only."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")

    def growth() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if "VmHWM" in line) - before

    yield growth


def freeze_heap() -> None:
    """Call before timing: a full collection, with TensorFlow loaded, takes some 200 ms."""
    gc.collect()
    gc.freeze()


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


@runtime_checkable
class SelfTimed(Protocol):
    """Work that keeps its own time."""

    def turn(self, budget: float) -> float:
        """Works for `budget` seconds or more, and returns the microseconds that a unit took."""


class Traced:
    """A dataset that is read in a loop inside `tf.function`, as TF-Agents' `Learner` does."""

    def __init__(self, dataset: Any) -> None:
        import tensorflow as tf

        def read(iterator: Any, count: tf.Tensor) -> tf.Tensor:
            def read_one(done: tf.Tensor) -> list[tf.Tensor]:
                # The result depends on every element, so no optimizer can leave one out.
                with tf.control_dependencies(tf.nest.flatten(next(iterator))):
                    return [done + 1]

            return tf.while_loop(lambda done: done < count, read_one, [0])[0]

        self.dataset = dataset
        signature = [tf.data.IteratorSpec(dataset.element_spec), tf.TensorSpec((), tf.int32)]
        self.read = tf.function(read, signature, autograph=False).get_concrete_function()

    def turn(self, budget: float) -> float:
        """Microseconds an element, in one call that is long enough to hide the call's own cost."""
        import tensorflow as tf

        iterator, count = iter(self.dataset), _WARM_CALLS
        self.read(iterator, tf.constant(count))
        while (
            taken := seconds(functools.partial(self.read, iterator, tf.constant(count)))
        ) < budget:
            count = math.ceil(count * min(1.3 * budget / taken, _MOST_GROWTH))
        return taken / count * 1e6


def interleaved(
    sources: Mapping[Any, Any], repeats: int, budget: float = 0.1
) -> dict[Any, list[float]]:
    """Microseconds for each call, element of a dataset or unit of a `SelfTimed`, in every repeat.

    They take turns of `budget` seconds or more. A dataset gets a new iterator each turn: one that
    lived on would read ahead in the others' turns, slowing them, and then live off its queue.
    """
    times: dict[Any, list[float]] = {name: [] for name in sources}
    for _ in range(repeats):
        for name, source in sources.items():
            freeze_heap()
            if isinstance(source, SelfTimed):
                each = source.turn(budget)
            else:
                each = call_repeatedly(
                    source if callable(source) else iter(source).__next__, budget
                )
            times[name].append(each)
            _await_quiet()
    return times


def call_repeatedly(call: Callable[[], Any], budget: float) -> float:
    """Microseconds a call, over `budget` seconds or more, after a few calls to warm up."""
    for _ in range(_WARM_CALLS):
        call()
    count, started = 0, time.perf_counter()
    while (elapsed := time.perf_counter() - started) < budget or count < _WARM_CALLS:
        call()
        count += 1
    return elapsed / count * 1e6


def _await_quiet() -> None:
    """Lets a buffer's threads wind down, which would otherwise run in the next one's turn."""
    for _ in range(_MOST_SETTLES):
        before = time.process_time()
        time.sleep(_SETTLE_SECONDS)
        if time.process_time() - before < 0.1 * _SETTLE_SECONDS:
            return


def ratio(times: list[float], others: list[float]) -> float:
    """The median over repeats of `times` over `others`."""
    return statistics.median(one / other for one, other in zip(times, others))


def spec_like(example: Any) -> Any:
    leaves: list = []
    return Nest.of(example, leaves).pack(ArraySpec(leaf.shape, leaf.dtype) for leaf in leaves)


@contextlib.contextmanager
def repeating(*calls: Callable[[], Any]) -> Iterator[None]:
    """Runs each call over and over on a thread of its own. A call's exception ends the block."""
    stop, errors = threading.Event(), []

    def repeat(call: Callable[[], Any]) -> None:
        try:
            while not stop.is_set():
                call()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=repeat, args=(call,), daemon=True) for call in calls]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    if errors:
        raise errors[0]
