"""Waiting for a rate limiter, in slices between which a dataset can be deleted or interrupted."""

import functools
import time
from collections.abc import Callable

from replay_tf.core import limits
from replay_tf.core.errors import ReplayError, logger
from replay_tf.core.tables.item_layouts import ItemCheck
from replay_tf.core.tables.store import ItemStore, SampledItems
from replay_tf.core.threads.waiting import seconds_waited_since
from replay_tf.reverb.errors import DeadlineExceededError
from replay_tf.tf.interrupts import SignalMonitor

# Reverb waits for ever. A dataset that reads ahead may rightly wait through a long evaluation.
LONGEST_SECONDS = 24 * 3600.0
SECONDS_BEFORE_WARNING = 60.0
_SLICE_SECONDS = 0.1
_warned_of: set[str] = set()
# A program's own handler, as for preemption, may expect the wait to go on, as it does in Reverb.
watch_signals = functools.partial(SignalMonitor, needs_second_signal=True)


class SignalError(ReplayError):
    """A signal ended a wait that kept the main thread from handling it."""


class Wait:
    """One wait for a rate limiter, which counts its slices against a timeout.

    Inside an op it needs `signals`, since the main thread cannot handle a signal there. It holds no
    store, because TensorFlow keeps an op's callback for good.
    """

    def __init__(self, purpose: str, timeout: float | None, signals: SignalMonitor | None) -> None:
        self._purpose = purpose
        self._timeout = timeout
        self._signals = signals
        self._waited = 0.0

    def pause(self, store: ItemStore, why_blocked: Callable[[], str | None]) -> bool:
        """Waits for one slice at most, and tells whether `why_blocked` has returned None."""
        if self._signals and not self._waited:
            self._signals.forget_signals()
        limit = LONGEST_SECONDS if self._timeout is None else self._timeout
        seconds_left = limit - self._waited
        started = time.monotonic()
        reason = store.wait(why_blocked, min(seconds_left, _SLICE_SECONDS))
        self._waited += seconds_waited_since(started)
        if reason is None:
            return True
        if seconds_left <= _SLICE_SECONDS:
            raise DeadlineExceededError(f"could not {self._purpose} within {limit:g} s: {reason}")
        if self._signals and self._signals.is_signal_held_up():
            raise SignalError(f"a signal ended the wait to {self._purpose}")
        is_long = self._timeout is None and self._waited > SECONDS_BEFORE_WARNING
        if is_long and self._purpose not in _warned_of:
            _warned_of.add(self._purpose)
            logger.warning("Still waiting to %s: %s.", self._purpose, reason)
        return False

    def try_to_sample(
        self, store: ItemStore, table: str, max_items: int, check: ItemCheck
    ) -> SampledItems | None:
        """Returns some items, or None if one slice of waiting brings none."""
        items = store.sample(table, max_items, check)
        if items is None and self.pause(store, functools.partial(store.why_no_sample, table)):
            return store.sample(table, max_items, check)
        return items


def sample_one(
    store: ItemStore, table: str, check: ItemCheck, signals: SignalMonitor | None = None
) -> SampledItems:
    """Returns one item, as soon as the rate limiter allows it."""
    wait = Wait(f"sample from {table!r}", None, signals)
    while True:
        if item := wait.try_to_sample(store, table, 1, check):
            return item


def timeout_seconds(name: str, milliseconds: float | None) -> float | None:
    """Checks a timeout and returns it in seconds, or None for Reverb's two ways to give none."""
    if milliseconds is None or milliseconds == -1:
        return None
    return limits.real_number(name, milliseconds, 0) / 1000
