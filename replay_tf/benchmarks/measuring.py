"""Clocks and scales."""

import contextlib
import gc
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from replay_tf.core.nests import Nest
from replay_tf.core.specs import ArraySpec

_SETTLE_SECONDS = 0.01
_WARM_CALLS = 8  # More than any prefetch queue holds.


def resident_bytes() -> int:
    import psutil

    gc.collect()
    return psutil.Process().memory_info().rss


@contextlib.contextmanager
def peak_growth() -> Iterator[Callable[[], int]]:
    """Yields a function that says how far resident memory rose in the block. Linux only."""
    before = resident_bytes()
    Path("/proc/self/clear_refs").write_text("5")

    def growth() -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(1024 * int(line.split()[1]) for line in lines if "VmHWM" in line) - before

    yield growth


def seconds(call: Callable[[], Any]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def interleaved(
    calls: Mapping[str, Callable[[], Any]], repeats: int, budget: float = 0.06
) -> dict[str, list[float]]:
    """Each call's microseconds in every repeat. They take turns of `budget` seconds or more."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            for _ in range(_WARM_CALLS):
                call()
            count, started = 0, time.perf_counter()
            while (elapsed := time.perf_counter() - started) < budget or count < 4:
                call()
                count += 1
            times[name].append(elapsed / count * 1e6)
            time.sleep(max(_SETTLE_SECONDS, 4 * elapsed / count))  # Lets read-ahead finish.
    return times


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
