"""Keeps sampling and adding in step with each other."""

import contextlib
import dataclasses
import math
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from replay_tf.core.errors import ClosedError, InvalidArgumentError, ReplayTimeoutError
from replay_tf.core.support import limits
from replay_tf.core.support.locks import new_lock, tell_of_forks
from replay_tf.core.support.saving import Manifest, count_in

_LONGEST_NAP = 0.25  # Windows delivers Ctrl-C only between waits.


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
    def described(cls, counts: Manifest) -> "Pace":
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
    ) -> str | None:
        """Calls `attempt` under the lock, after each change, until it gives no reason to wait.

        Returns the last reason if the time runs out. `count` is told of each nap, under the lock.
        """
        while True:
            with self._lock:
                if (reason := attempt()) is None or timeout <= 0:
                    return reason
                alarm = threading.Lock()
                alarm.acquire()
                self._alarms[threading.get_ident()] = alarm
            started = time.monotonic()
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
    """A `RateLimiter` at work. It knows only counts. Thread-safe."""

    def __init__(self, limiter: RateLimiter, capacity: int, insert_batch: int) -> None:
        if not isinstance(limiter, RateLimiter):
            raise InvalidArgumentError(f"rate_limiter must be a RateLimiter; got {limiter!r}")
        if limiter.min_size > capacity:
            raise InvalidArgumentError(
                f"min_size is {limiter.min_size:,}, which a capacity of {capacity:,} never reaches"
            )
        self.limiter = limiter
        self.pace = Pace()
        self._insert_batch, self._sample_batch = insert_batch, 1
        self._lock = new_lock()
        self._waiters = Waiters(self._lock)
        self._prefills: list[int] = []  # The thread of each.
        self._patient_threads: dict[int, Callable[[], bool]] = {}
        self._starved: set[int] = set()  # Threads with nothing to draw, which adds must not await.
        self._is_closed = False
        self.check_batch(1)
        tell_of_forks(self)

    def forget_other_threads(self) -> None:
        self._prefills = [thread for thread in self._prefills if thread == threading.get_ident()]
        self._starved, self._patient_threads = set(), {}

    def check_batch(self, sample_batch: int) -> None:
        """Refuses a batch size with which both sides could end up waiting."""
        ratio, tolerance = self.limiter.samples_per_insert, self.limiter.tolerance
        if ratio and tolerance is not None:
            needed = (sample_batch + self._insert_batch * ratio) / 2
            if tolerance < needed:
                raise InvalidArgumentError(
                    f"with a tolerance of {tolerance:g} both sides could block: batches of "
                    f"{sample_batch} and adds of {self._insert_batch} step(s) at {ratio:g} "
                    f"samples each need a tolerance of at least {needed:g}"
                )

    def admit_inserts(
        self, least: int, most: int, size: Callable[[], int], waits: bool = True
    ) -> tuple[int, int]:
        """Waits until `least` steps may be added. Returns how many may, and how many count."""
        ratio = self.limiter.samples_per_insert
        is_in_a_hurry = self._patient_threads.get(threading.get_ident())
        admitted = counted = 0

        def attempt() -> str | None:
            nonlocal admitted, counted
            free = most if self._prefills or not ratio else max(self.limiter.min_size - size(), 0)
            earned = (self._tolerance() - self._balance()) / ratio if ratio else 0
            needed_anyway = least if self._starved else 0
            admitted = min(most, max(free + max(int(earned + 1e-9), 0), needed_anyway))
            if not waits or is_in_a_hurry and is_in_a_hurry():
                admitted = most
            counted = max(admitted - free, 0)
            if admitted >= least:
                self.pace.inserts += counted
                return None
            needed = self.pace.samples + (least - free - earned) * (ratio or 0)
            return f"have {self.pace.samples:,} items sampled, need {needed:,.0f}"

        self._retry("add", attempt, None if is_in_a_hurry is None else math.inf)
        return admitted, counted

    def admit_samples(
        self,
        count: int,
        size: Callable[[], int],
        shortage: Callable[[], str | None],
        timeout: float | None = None,
    ) -> None:
        """Waits until `count` items may be sampled, and counts them."""
        self.check_batch(count)
        ratio, thread = self.limiter.samples_per_insert, threading.get_ident()

        def obstacle() -> str | None:
            if (have := size()) < self.limiter.min_size:
                return f"have {have:,} steps, need min_size={self.limiter.min_size:,}"
            lack = shortage()
            if not lack:
                self._starved.discard(thread)
            elif thread not in self._starved:
                self._starved.add(thread)
                self._waiters.wake_all()
            if lack or not ratio or self._balance() - count >= -self._tolerance() - 1e-9:
                return lack
            needed = (self.pace.samples + count - self._tolerance()) / ratio
            return f"have {self.pace.inserts:,} steps added past min_size, need {needed:,.0f}"

        def attempt() -> str | None:
            if count > self._sample_batch:
                self._sample_batch = count
                self._waiters.wake_all()
            reason = obstacle()
            if reason is None:
                self.pace.samples += count
                self._waiters.wake_all()
            return reason

        try:
            self._retry("sample", attempt, timeout)
        finally:
            self._starved.discard(thread)

    def settle(self, *, unused_inserts: int = 0, unused_samples: int = 0) -> None:
        """Takes back what was admitted but failed, and has every waiter look again."""
        with self._lock:
            self.pace.inserts = max(self.pace.inserts - unused_inserts, 0)
            self.pace.samples = max(self.pace.samples - unused_samples, 0)
            self._waiters.wake_all()

    @contextlib.contextmanager
    def prefill(self) -> Iterator[None]:
        with self._lock:
            self._prefills.append(thread := threading.get_ident())
            self._waiters.wake_all()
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

    def _balance(self) -> float:
        return self.pace.inserts * (self.limiter.samples_per_insert or 0) - self.pace.samples

    def _tolerance(self) -> float:
        if self.limiter.tolerance is not None:
            return self.limiter.tolerance
        return self._sample_batch + self._insert_batch * (self.limiter.samples_per_insert or 0)

    def _retry(self, verb: str, attempt: Callable[[], str | None], timeout: float | None) -> None:
        def while_open() -> str | None:
            if self._is_closed:
                raise ClosedError("the buffer is closed")
            return attempt()

        def count(waited: float) -> None:
            field = f"{verb}_wait_seconds"
            setattr(self.pace, field, getattr(self.pace, field) + waited)

        left = self.limiter.timeout if timeout is None else timeout
        if reason := self._waiters.retry(while_open, left, count):
            raise ReplayTimeoutError(
                f"could not {verb} within the rate limiter's timeout of "
                f"{self.limiter.timeout:g} s: {reason}"
            )


def nap_since(started: float) -> float:
    """How long a short wait took, but for time when the whole process was stopped, as by Ctrl-Z.

    The other side could not work then either, so that time must not run out a timeout.
    """
    return min(time.monotonic() - started, 2 * _LONGEST_NAP)
