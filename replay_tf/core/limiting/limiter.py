"""A buffer's rate limiter at work: it counts inserts and samples, and makes threads wait."""

import bisect
import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from replay_tf.core import limits
from replay_tf.core.errors import ClosedError, InvalidArgumentError, ReplayTimeoutError
from replay_tf.core.jit.structs import new_record
from replay_tf.core.jit.system import await_change
from replay_tf.core.limiting import arithmetic
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.snapshots.saving import Manifest, count_in
from replay_tf.core.threads.locks import new_lock, tell_of_forks
from replay_tf.core.threads.waiting import Waiters

_LONGEST_WATCH_SECONDS = 0.01  # While an add watches the count of samples, nothing else wakes it.
_Result = TypeVar("_Result")


class LimiterCounters(NamedTuple):
    """What a limiter has counted, as snapshots and `Stats` have it."""

    inserts: int = 0  # From min_size on, and not while prefilling.
    samples: int = 0
    add_wait_seconds: float = 0.0
    sample_wait_seconds: float = 0.0

    @classmethod
    def from_dict(cls, saved: Manifest) -> "LimiterCounters":
        waits = [limits.real_number(name, saved[name], 0) for name in saved if "wait" in name]
        return cls(count_in(saved, "inserts"), count_in(saved, "samples"), *waits)


class _Admission(NamedTuple):
    """The steps that a thread has been admitted to add, and has not stored yet."""

    uncounted: int  # These come first. They are below min_size, or part of a prefill.
    counted: int


class Limiter:
    """Holds one buffer's adds and samples to a `RateLimiter`. It is thread-safe.

    Every buffer has one. Without a `RateLimiter` it is not active, and lets everything through.
    The draw kernel checks and counts its own samples, in the record at `address`, so sampling
    comes here only when it has to wait. Both counts change only under the buffer's gate, together
    with its steps, so a snapshot has the counts of exactly the steps that it holds.
    """

    def __init__(self, settings: RateLimiter | None, capacity: int, num_streams: int) -> None:
        if not isinstance(settings, RateLimiter | None):
            raise InvalidArgumentError(f"rate_limiter must be a RateLimiter; got {settings!r}")
        self.is_active = settings is not None
        self.settings = settings = settings or RateLimiter()
        if settings.min_size > capacity:
            raise InvalidArgumentError(
                f"min_size is {settings.min_size:,}, which a capacity of {capacity:,} never reaches"
            )
        self._num_streams = num_streams
        self._record = record = new_record(arithmetic.BUFFER_LIMITER)
        self.address = ctypes.addressof(record) if self.is_active else 0
        record.min_size = settings.min_size
        record.samples_per_insert = settings.samples_per_insert or 0
        record.earned_by_add = num_streams * record.samples_per_insert
        record.is_widening = settings.tolerance is None
        arithmetic.set_tolerance(
            record, (settings.tolerance or 0) if settings.samples_per_insert else math.inf
        )
        arithmetic.make_room_for_batch(record, 1)
        self._check_batch_size(1)

        self._wait_seconds = {"add": 0.0, "sample": 0.0}
        self._lock = new_lock()
        self._waiters = Waiters(self._lock)
        self._admissions: dict[int, _Admission] = {}  # By thread.
        self._prefilling_threads: list[int] = []
        self._background_threads: dict[int, Callable[[], bool]] = {}  # With their `is_stopping`.
        self._starved_threads: set[int] = set()  # They have nothing to draw, so adds must go on.
        self._waiting_samplers: set[int] = set()  # The threads that are in `await_samples`.
        self._is_closed = False
        tell_of_forks(self)

    @property
    def counters(self) -> LimiterCounters:
        """A copy of what it has counted. To set it, hold the buffer's gate."""
        waits = self._wait_seconds
        record = self._record
        return LimiterCounters(record.inserts, record.samples, waits["add"], waits["sample"])

    @counters.setter
    def counters(self, counters: LimiterCounters) -> None:
        if self.is_active:
            self._record.inserts, self._record.samples = counters.inserts, counters.samples
            self._wait_seconds = {
                "add": counters.add_wait_seconds,
                "sample": counters.sample_wait_seconds,
            }

    def admit_inserts(
        self,
        store: Callable[[int], _Result],
        least: int,
        most: int,
        size: Callable[[], int],
        may_wait: bool,
    ) -> _Result:
        """Waits until steps may be added, and holds their place in the balance while they are.

        Args:
            store: Stores up to so many steps, and calls `count_inserts`.
            least: The fewest steps that are worth storing.
            most: The most steps that the caller has.
            size: Returns how many steps the buffer holds.
            may_wait: If False, the steps are admitted at once, though they still count.

        Returns:
            What `store` returned.

        Raises:
            ReplayTimeoutError: Sampling did not catch up in time.
        """
        if not self.is_active:
            return store(most)
        try:
            return store(self._await_inserts(least, most, size, may_wait))
        finally:
            self._admissions.pop(threading.get_ident(), None)
            self.wake()

    def count_inserts(self, stored: int) -> None:
        """Counts the steps that this thread has just stored. The caller still holds the gate."""
        thread = threading.get_ident()
        if admission := self._admissions.get(thread):
            self._record.inserts += max(stored - admission.uncounted, 0)
            del self._admissions[thread]

    def await_samples(
        self,
        count: int,
        size: Callable[[], int],
        shortage: Callable[[], str | None],
        timeout: float,
    ) -> float:
        """Waits until `count` items may be sampled, and returns how long that took.

        `size` returns how many steps the buffer holds, and `shortage` why none is a start, if so.
        The draw that failed before this has already widened a default tolerance for such a batch.
        """
        self._check_batch_size(count)
        record = self._record
        thread = threading.get_ident()

        def reason_to_wait() -> str | None:
            steps = size()
            if steps < record.min_size:
                return f"have {steps:,} steps, need min_size={record.min_size:,}"
            if reason := shortage():
                self._starved_threads.add(thread)
                return reason
            self._starved_threads.discard(thread)
            if arithmetic.may_sample(record, steps, count):
                return None
            needed = (record.samples + count + record.min_diff) / record.samples_per_insert
            return f"have {record.inserts:,} steps added past min_size, need {math.ceil(needed):,}"

        try:
            self._waiting_samplers.add(thread)
            self.wake()
            return self._wait("sample", reason_to_wait, timeout)
        finally:
            self._starved_threads.discard(thread)
            self._waiting_samplers.discard(thread)

    def sleep_until_needed(self, seconds: float) -> None:
        """Lets room for adds build up for so long, or until a sample has to wait for them."""
        self._waiters.retry(lambda: None if self._waiting_samplers else "no sample waits", seconds)

    def sample_timeout(self, batch_size: int) -> float | None:
        """Returns how long such a batch may wait, or None if batches never wait."""
        self._check_batch_size(batch_size)
        return self.settings.timeout if self.is_active else None

    def refund_samples(self, count: int) -> None:
        """Takes back the samples of a failed batch. Hold the buffer's gate, and then `wake`."""
        self._record.samples = max(self._record.samples - count, 0)

    def wake(self) -> None:
        """Has every waiting thread look again, after a change that may let it go on."""
        if self.is_active:
            with self._lock:
                self._waiters.wake_all()

    @contextlib.contextmanager
    def prefill(self) -> Iterator[None]:
        """Opens a context in which no thread's adds wait, or earn samples."""
        thread = threading.get_ident()
        with self._lock:
            self._prefilling_threads.append(thread)
        try:
            yield
        finally:
            with self._lock:
                self._prefilling_threads.remove(thread)

    @contextlib.contextmanager
    def in_background(self, is_stopping: Callable[[], bool]) -> Iterator[None]:
        """Opens a context in which this thread's adds wait without a timeout, until it is stopping.

        So a collector outlasts a pause of the learner, and can still finish its step on request.
        """
        self._background_threads[threading.get_ident()] = is_stopping
        try:
            yield
        finally:
            self._background_threads.pop(threading.get_ident(), None)

    def close(self) -> None:
        """Ends every wait, now and later, with a `ClosedError`."""
        self._is_closed = True
        self.wake()

    def forget_other_threads(self) -> None:
        """Drops what it knows of the threads that a forked child does not have."""
        own = threading.get_ident()
        self._prefilling_threads = [thread for thread in self._prefilling_threads if thread == own]
        self._admissions = {}
        self._starved_threads = set()
        self._waiting_samplers = set()
        self._background_threads = {}

    def _check_batch_size(self, batch_size: int) -> None:
        record = self._record
        if arithmetic.could_deadlock(record, batch_size):
            raise InvalidArgumentError(
                f"with a tolerance of {self.settings.tolerance:g} both sides could block: batches "
                f"of {batch_size} and adds of {self._num_streams} step(s) at "
                f"{record.samples_per_insert:g} samples each need a tolerance of at least "
                f"{(batch_size + record.earned_by_add) / 2:g}"
            )

    def _await_inserts(self, least: int, most: int, size: Callable[[], int], may_wait: bool) -> int:
        """Waits until `least` steps may be added, and returns how many this thread is admitted."""
        record = self._record
        thread = threading.get_ident()
        is_stopping = self._background_threads.get(thread)
        admitted = samples_seen = 0

        def try_to_admit() -> str | None:
            nonlocal admitted, samples_seen
            samples_seen = record.samples
            under_way = sum(other.counted for other in list(self._admissions.values()))
            # Steps below min_size earn no samples, and so need no room. During a prefill none does.
            is_counting = record.samples_per_insert and not self._prefilling_threads
            uncounted = min(max(record.min_size - size(), 0), most) if is_counting else most
            admitted = uncounted + self._room_for_inserts(most - uncounted, under_way)
            if not may_wait or (is_stopping and is_stopping()):
                admitted = most
            elif self._starved_threads:  # Sampling cannot catch up without more steps.
                admitted = max(admitted, least)
            if admitted < least:
                excess = arithmetic.balance(record, under_way + least - uncounted) - record.max_diff
                needed = samples_seen + math.ceil(excess)
                return f"have {samples_seen:,} items sampled, need {needed:,}"
            self._admissions[thread] = _Admission(uncounted, admitted - uncounted)
            return None

        def watch_samples(seconds: float) -> None:
            """Polls the count of samples, since an op has no GIL with which to wake a thread."""
            microseconds = int(min(seconds, _LONGEST_WATCH_SECONDS) * 1e6)
            await_change(self.address, samples_seen, microseconds)

        timeout = math.inf if is_stopping else self.settings.timeout
        self._wait("add", try_to_admit, timeout, watch_samples)
        return admitted

    def _room_for_inserts(self, most: int, under_way: int) -> int:
        """Returns how many inserts, up to `most`, the balance allows beside those under way."""

        def is_too_many(count: int) -> bool:
            return not arithmetic.may_insert(self._record, under_way + count)

        if not is_too_many(most):
            return most
        return bisect.bisect_left(range(1, most), True, key=is_too_many)

    def _wait(
        self,
        verb: str,
        attempt: Callable[[], str | None],
        timeout: float,
        sleep: Callable[[float], None] | None = None,
    ) -> float:
        """Retries an attempt to "add" or to "sample", and returns how long it waited."""
        total = 0.0

        def attempt_while_open() -> str | None:
            if self._is_closed:
                raise ClosedError("the buffer is closed")
            return attempt()

        def count_wait(seconds: float) -> None:
            nonlocal total
            total += seconds
            self._wait_seconds[verb] += seconds

        if reason := self._waiters.retry(attempt_while_open, timeout, count_wait, sleep):
            raise ReplayTimeoutError(
                f"could not {verb} within the rate limiter's timeout of "
                f"{self.settings.timeout:g} s: {reason}"
            )
        return total
