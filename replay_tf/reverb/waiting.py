"""Waits, in slices between which a dataset can be deleted or interrupted."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from replay_tf.core import limits
from replay_tf.core.errors import ReplayError, ReplayTimeoutError, logger
from replay_tf.core.threads.waiting import seconds_waited_since
from replay_tf.reverb.errors import DeadlineExceededError
from replay_tf.tf.interrupts import Lookout

# Reverb waits for ever. A dataset that reads ahead may rightly wait through a long evaluation.
LONGEST_SECONDS, SECONDS_BEFORE_WARNING = 24 * 3600.0, 60.0
_SLICE_SECONDS = 0.1
_Result = TypeVar("_Result")
_warned_of: set[str] = set()


def checked_timeout(name: str, milliseconds: Any) -> float | None:
    """In seconds."""
    if milliseconds is None or milliseconds == -1:
        return None
    return limits.real_number(name, milliseconds, 0) / 1000


def new_lookout() -> Lookout:
    """A program's own handler, as for preemption, may expect the wait to go on, as in Reverb."""
    return Lookout(lets_one_pass=True)


class SignalError(ReplayError):
    pass


class Wait:
    """Inside an op it needs a `lookout`, since the main thread cannot handle a signal there."""

    def __init__(self, purpose: str, timeout: float | None, lookout: Lookout | None = None) -> None:
        self._purpose, self._timeout, self._lookout = purpose, timeout, lookout
        self._waited = self._slice = 0.0  # The first try mostly succeeds, and then costs no more.

    def once(self, call: Callable[[float], _Result]) -> _Result | None:
        """The result of `call(seconds)`, or None if that timed out but there is time left."""
        limit = LONGEST_SECONDS if self._timeout is None else self._timeout
        started, left = time.monotonic(), limit - self._waited
        try:
            return call(min(left, self._slice))
        except ReplayTimeoutError as error:
            obstacle = str(error)
        if left <= self._slice:
            raise DeadlineExceededError(f"could not {self._purpose} within {limit:g} s: {obstacle}")
        if self._lookout and not self._slice:
            self._lookout.forget_signals()
        elif self._lookout and self._lookout.is_signal_held_up():
            raise SignalError(f"a signal ended the wait to {self._purpose}")
        self._waited, self._slice = self._waited + seconds_waited_since(started), _SLICE_SECONDS
        is_long = self._timeout is None and self._waited > SECONDS_BEFORE_WARNING
        if is_long and self._purpose not in _warned_of:
            _warned_of.add(self._purpose)
            logger.warning("Still waiting to %s: %s.", self._purpose, obstacle)
        return None

    def until_done(self, call: Callable[[float], _Result]) -> _Result:
        while (result := self.once(call)) is None:
            pass
        return result
