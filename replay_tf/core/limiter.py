"""Keeps sampling and adding in step with each other."""

import contextlib
import ctypes
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from replay_tf.core import limiter_kernels as pacing
from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, InvalidArgumentError, ReplayTimeoutError
from replay_tf.core.jit.structs import new_record
from replay_tf.core.jit.system import await_change
from replay_tf.core.snapshots.saving import Manifest, count_in
from replay_tf.core.threads.locks import new_lock, tell_of_forks

_LONGEST_NAP = 0.25  # Windows delivers Ctrl-C only between waits.
_LONGEST_WATCH = 0.01  # While an add watches the count of samples, nothing else can wake it.


@dataclasses.dataclass(frozen=True)
class RateLimiter:
    """Makes sampling wait for `min_size` steps, and either side wait when it is ahead.

    From `min_size` on, every step added earns `samples_per_insert` sampled items, and the two
    counts may drift `tolerance` items apart either way. By default that is one sample batch plus
    what one add earns. A wait gives up after `timeout` seconds.
    """

    min_size: int = 1
    samples_per_insert: float | None = None
    tolerance: float | None = None
    timeout: float = 60.0

    def __post_init__(self) -> None:
        min_size = limits.whole_number("min_size", self.min_size, 1, limits.MAX_CAPACITY)
        object.__setattr__(self, "min_size", min_size)
        for name in ("samples_per_insert", "tolerance", "timeout"):
            if name == "timeout" or getattr(self, name) is not None:
                object.__setattr__(self, name, limits.real_number(name, getattr(self, name), 0))
        if self.samples_per_insert == 0:
            raise InvalidArgumentError("samples_per_insert must be above 0, or None for no ratio")
        if self.tolerance is not None and self.samples_per_insert is None:
            raise InvalidArgumentError("tolerance means nothing without samples_per_insert")


@dataclasses.dataclass
class Pace:
    """What a throttle has counted."""

    inserts: int = 0  # From min_size on, and not while prefilling.
    samples: int = 0
    add_wait_seconds: float = 0.0
    sample_wait_seconds: float = 0.0

    @classmethod
    def from_dict(cls, counts: Manifest) -> "Pace":
        waits = (limits.real_number(name, counts[name], 0) for name in counts if "wait" in name)
        return cls(count_in(counts, "inserts"), count_in(counts, "samples"), *waits)


class Waiters:
    """Threads that wait for a change that is made under `lock`.

    Not a Condition: a Ctrl-C in that one's Python code can leave its lock in the wrong state.
    """

    def __init__(self, lock: Any) -> None:
        self._lock = lock
        self._alarms: dict[int, threading.Lock] = {}  # By waiting thread. Releasing one wakes it.

    def retry(
        self,
        attempt: Callable[[], str | None],
        timeout: float,
        count: Callable[[float], None] | None = None,
        nap: Callable[[float], None] | None = None,
    ) -> str | None:
        """Calls `attempt` under the lock, after each change, until it gives no reason to wait.

        Returns the last reason if the time runs out. `count` is told of each nap, under the lock.
        With `nap`, it calls that in place of sleeping until it is woken.
        """
        while True:
            with self._lock:
                if (reason := attempt()) is None or timeout <= 0:
                    return reason
                alarm = threading.Lock()
                alarm.acquire()
                self._alarms[threading.get_ident()] = alarm
            started = time.monotonic()
            if nap:
                nap(timeout)
            else:
                alarm.acquire(timeout=min(timeout, _LONGEST_NAP))
            timeout -= (waited := nap_since(started))
            if count:
                with self._lock:
                    count(waited)

    def wake_all(self) -> None:
        """Call it under the lock."""
        alarms, self._alarms = self._alarms, {}
        for alarm in alarms.values():
            alarm.release()


class Throttle:
    """A `RateLimiter` at work. It knows only counts. Thread-safe.

    A draw counts its own samples, in the record at `address`, while it holds the buffer's gate.
    """

    def __init__(self, limiter: RateLimiter, capacity: int, insert_batch: int) -> None:
        if not isinstance(limiter, RateLimiter):
            raise InvalidArgumentError(f"rate_limiter must be a RateLimiter; got {limiter!r}")
        if limiter.min_size > capacity:
            raise InvalidArgumentError(
                f"min_size is {limiter.min_size:,}, which a capacity of {capacity:,} never reaches"
            )
        self.limiter = limiter
        self._counts = counts = new_record(pacing.PACE)
        self.address = ctypes.addressof(counts)
        counts.min_size, counts.ratio = limiter.min_size, limiter.samples_per_insert or 0
        counts.tolerance = -1 if limiter.tolerance is None else limiter.tolerance
        counts.insert_batch, counts.sample_batch = insert_batch, 1
        self._wait_seconds = {"add": 0.0, "sample": 0.0}
        self._lock = new_lock()
        self._waiters = Waiters(self._lock)
        self._prefills: list[int] = []  # The thread of each.
        self._patient_threads: dict[int, Callable[[], bool]] = {}
        self._starved: set[int] = set()  # Threads with nothing to draw, which adds must not await.
        self._is_closed = False
        self.check_batch(1)
        tell_of_forks(self)

    @property
    def pace(self) -> Pace:
        """A copy of what it has counted. To set it, hold the buffer's gate."""
        return Pace(self._counts.inserts, self._counts.samples, *self._wait_seconds.values())

    @pace.setter
    def pace(self, pace: Pace) -> None:
        self._counts.inserts, self._counts.samples = pace.inserts, pace.samples
        self._wait_seconds = {"add": pace.add_wait_seconds, "sample": pace.sample_wait_seconds}

    def forget_other_threads(self) -> None:
        self._prefills = [thread for thread in self._prefills if thread == threading.get_ident()]
        self._starved, self._patient_threads = set(), {}

    def check_batch(self, sample_batch: int) -> None:
        """Refuses a batch size with which both sides could end up waiting."""
        counts = self._counts
        if pacing.could_deadlock(counts, sample_batch):
            raise InvalidArgumentError(
                f"with a tolerance of {counts.tolerance:g} both sides could block: batches of "
                f"{sample_batch} and adds of {counts.insert_batch} step(s) at {counts.ratio:g} "
                "samples each need a tolerance of at least "
                f"{pacing.least_tolerance(counts, sample_batch):g}"
            )

    def admit_inserts(
        self, least: int, most: int, size: Callable[[], int], waits: bool = True
    ) -> tuple[int, int]:
        """Waits until `least` steps may be added. Returns how many may, and how many count."""
        ratio, counts = self.limiter.samples_per_insert, self._counts
        is_in_a_hurry = self._patient_threads.get(threading.get_ident())
        admitted = counted = sampled = 0

        def attempt() -> str | None:
            nonlocal admitted, counted, sampled
            sampled = counts.samples
            free = most if self._prefills or not ratio else max(self.limiter.min_size - size(), 0)
            earned = (pacing.tolerance(counts, 0) - pacing.balance(counts)) / ratio if ratio else 0
            needed_anyway = least if self._starved else 0
            admitted = min(most, max(free + max(int(earned + 1e-9), 0), needed_anyway))
            if not waits or is_in_a_hurry and is_in_a_hurry():
                admitted = most
            counted = max(admitted - free, 0)
            if admitted >= least:
                counts.inserts += counted
                return None
            needed = sampled + (least - free - earned) * (ratio or 0)
            return f"have {sampled:,} items sampled, need {needed:,.0f}"

        def watch_samples(seconds: float) -> None:
            """An op that samples has no GIL, and so cannot wake a thread."""
            await_change(self.address, sampled, int(min(seconds, _LONGEST_WATCH) * 1e6))

        timeout = self.limiter.timeout if is_in_a_hurry is None else math.inf
        self._retry("add", attempt, timeout, watch_samples)
        return admitted, counted

    def await_samples(
        self,
        count: int,
        size: Callable[[], int],
        shortage: Callable[[], str | None],
        timeout: float,
    ) -> float:
        """Waits until `count` items may be sampled. Returns how long that took."""
        self.check_batch(count)
        counts, thread = self._counts, threading.get_ident()

        def obstacle() -> str | None:
            if (have := size()) < self.limiter.min_size:
                return f"have {have:,} steps, need min_size={self.limiter.min_size:,}"
            lack = shortage()
            if not lack:
                self._starved.discard(thread)
            else:
                self._starved.add(thread)
            if lack or pacing.has_earned(counts, count):
                return lack
            needed = (counts.samples + count - pacing.tolerance(counts, count)) / counts.ratio
            return f"have {counts.inserts:,} steps added past min_size, need {needed:,.0f}"

        try:
            counts.sample_batch = max(counts.sample_batch, count)
            return self._retry("sample", obstacle, timeout)
        finally:
            self._starved.discard(thread)

    def refund_samples(self, count: int) -> None:
        """Takes back samples whose batch failed. Hold the buffer's gate, and then `settle`."""
        self._counts.samples = max(self._counts.samples - count, 0)

    def settle(self, *, unused_inserts: int = 0) -> None:
        """Takes back what was admitted but failed, and has every waiter look again."""
        with self._lock:
            self._counts.inserts = max(self._counts.inserts - unused_inserts, 0)
            self._waiters.wake_all()

    @contextlib.contextmanager
    def prefill(self) -> Iterator[None]:
        with self._lock:
            self._prefills.append(thread := threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._prefills.remove(thread)

    @contextlib.contextmanager
    def patient(self, is_in_a_hurry: Callable[[], bool]) -> Iterator[None]:
        """For a background thread, which should outlast a pause of the learner but stop on request.

        Its adds have no timeout, and stop waiting once it is in a hurry.
        """
        self._patient_threads[threading.get_ident()] = is_in_a_hurry
        try:
            yield
        finally:
            self._patient_threads.pop(threading.get_ident(), None)

    def close(self) -> None:
        self._is_closed = True
        self.settle()

    def _retry(
        self,
        verb: str,
        attempt: Callable[[], str | None],
        timeout: float,
        nap: Callable[[float], None] | None = None,
    ) -> float:
        """Returns how long it waited."""
        total = 0.0

        def while_open() -> str | None:
            if self._is_closed:
                raise ClosedError("the buffer is closed")
            return attempt()

        def count(waited: float) -> None:
            nonlocal total
            total += waited
            self._wait_seconds[verb] += waited

        if reason := self._waiters.retry(while_open, timeout, count, nap):
            raise ReplayTimeoutError(
                f"could not {verb} within the rate limiter's timeout of "
                f"{self.limiter.timeout:g} s: {reason}"
            )
        return total


def nap_since(started: float) -> float:
    """How long a short wait took, but for time when the whole process was stopped, as by Ctrl-Z.

    The other side could not work then either, so that time must not run out a timeout.
    """
    return min(time.monotonic() - started, 2 * _LONGEST_NAP)
