"""Waiting for a rate limiter or a server, in slices between which a wait can be interrupted."""

import functools
import threading
import time
from collections.abc import Callable
from typing import Protocol

from replay_tf.core import limits
from replay_tf.core.errors import ReplayError, logger
from replay_tf.core.tables.store import SampledItems
from replay_tf.core.threads.waiting import seconds_waited_since
from replay_tf.reverb._checks import Demand
from replay_tf.reverb.errors import DeadlineExceededError
from replay_tf.tf.interrupts import SignalMonitor

# Reverb waits for ever. A dataset that reads ahead may rightly wait through a long evaluation.
LONGEST_SECONDS = 24 * 3600.0
SECONDS_BEFORE_WARNING = 60.0
SLICE_SECONDS = 0.1
_warned_of: set[str] = set()
# A program's own handler, as for preemption, may expect the wait to go on, as it does in Reverb.
watch_signals = functools.partial(SignalMonitor, needs_second_signal=True)
# It waits for up to so many seconds, and returns None if the wait is over, or else why it is not.
WaitFor = Callable[[float], str | None]


class SignalError(ReplayError):
    """A signal ended a wait that kept the main thread from handling it."""


class ItemSource(Protocol):
    """Gives the items of some tables."""

    def sample(self, table: str, max_items: int, demand: Demand) -> SampledItems | None:
        """Samples from one to `max_items` items, or returns None if the rate limiter allows none.

        If the first item does not meet the demand, it raises, and nothing is sampled.
        """

    def wait_to_sample(self, table: str, seconds: float) -> str | None:
        """Waits until a table's rate limiter allows a sample, or returns why it does not."""


class Wait:
    """One wait, which counts its slices against a timeout.

    Inside an op it needs `signals`, since the main thread cannot handle a signal there. It holds no
    server, because TensorFlow keeps an op's callback for good.
    """

    def __init__(self, purpose: str, timeout: float | None, signals: SignalMonitor | None) -> None:
        self._purpose = purpose
        self._timeout = timeout
        self.signals = signals
        self._waited = 0.0

    def pause(self, wait_for: WaitFor) -> bool:
        """Waits for one slice at most, and tells whether the wait is over."""
        if self.signals and not self._waited:
            self.signals.forget_signals()
        limit = LONGEST_SECONDS if self._timeout is None else self._timeout
        started = time.monotonic()
        reason = wait_for(min(max(limit - self._waited, 0), SLICE_SECONDS))
        self._waited += seconds_waited_since(started)
        if reason is None:
            return True
        if self._waited >= limit:
            raise DeadlineExceededError(f"could not {self._purpose} within {limit:g} s: {reason}")
        if self.signals and self.signals.is_signal_held_up():
            raise SignalError(f"a signal ended the wait to {self._purpose}")
        is_long = self._timeout is None and self._waited > SECONDS_BEFORE_WARNING
        if is_long and self._purpose not in _warned_of:
            _warned_of.add(self._purpose)
            logger.warning("Still waiting to %s: %s.", self._purpose, reason)
        return False

    def finish(self, wait_for: WaitFor) -> None:
        """Waits slice by slice, until the wait is over."""
        while not self.pause(wait_for):
            pass

    def try_to_sample(
        self, source: ItemSource, table: str, max_items: int, demand: Demand
    ) -> SampledItems | None:
        """Returns some items, or None if one slice of waiting brings none."""
        items = source.sample(table, max_items, demand)
        if items is None and self.pause(functools.partial(source.wait_to_sample, table)):
            return source.sample(table, max_items, demand)
        return items


def sample_one(
    source: ItemSource, table: str, demand: Demand, signals: SignalMonitor | None = None
) -> SampledItems:
    """Returns one item, as soon as the rate limiter allows it."""
    wait = Wait(f"sample from {table!r}", None, signals)
    while True:
        if item := wait.try_to_sample(source, table, 1, demand):
            return item


def wait_for_server(purpose: str, timeout: float | None, wait_for: WaitFor) -> None:
    """Waits for what a server mostly does at once. Only a longer wait pays for watching signals."""
    wait = Wait(purpose, timeout, None)
    if not wait.pause(wait_for):
        if threading.current_thread() is not threading.main_thread():  # It may be inside an op.
            wait.signals = watch_signals()
        wait.finish(wait_for)


def timeout_seconds(name: str, milliseconds: float | None) -> float | None:
    """Checks a timeout and returns it in seconds, or None for Reverb's two ways to give none."""
    if milliseconds is None or milliseconds == -1:
        return None
    return limits.real_number(name, milliseconds, 0) / 1000
