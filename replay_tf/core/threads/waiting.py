"""Waiting for another thread's change, in a way that a Ctrl-C cannot break."""

import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

_LONGEST_SLEEP_SECONDS = 0.25  # Windows delivers Ctrl-C only between waits.


class Waiters:
    """The threads that wait for a change which is made under `lock`.

    It takes the place of a `Condition`, in whose Python code a Ctrl-C can leave the lock held.
    """

    def __init__(self, lock: AbstractContextManager) -> None:
        self._lock = lock
        self._alarms: dict[int, threading.Lock] = {}  # By waiting thread. Releasing one wakes it.

    def retry(
        self,
        attempt: Callable[[], str | None],
        timeout: float,
        on_wait: Callable[[float], None] | None = None,
        sleep: Callable[[float], None] | None = None,
    ) -> str | None:
        """Calls `attempt` under the lock, after each change, until it gives no reason to wait.

        Args:
            attempt: Does the work and returns None, or returns why it cannot be done yet.
            timeout: The most seconds to wait.
            on_wait: Is told how long each wait took, under the lock.
            sleep: Waits for up to so many seconds, in place of waiting for `wake_all`.

        Returns:
            None, or the last reason if the time ran out.
        """
        while True:
            with self._lock:
                reason = attempt()
                if reason is None or timeout <= 0:
                    return reason
                wait = sleep or self._set_alarm()
            started = time.monotonic()
            wait(min(timeout, _LONGEST_SLEEP_SECONDS))
            waited = seconds_waited_since(started)
            timeout -= waited
            if on_wait:
                with self._lock:
                    on_wait(waited)

    def wake_all(self) -> None:
        """Has every waiting thread try again. The caller holds the lock."""
        alarms, self._alarms = self._alarms, {}
        for alarm in alarms.values():
            alarm.release()

    def _set_alarm(self) -> Callable[[float], object]:
        """Returns a function that sleeps for so many seconds, or until `wake_all` is called."""
        alarm = threading.Lock()
        alarm.acquire()
        self._alarms[threading.get_ident()] = alarm
        return lambda seconds: alarm.acquire(timeout=seconds)


def seconds_waited_since(started: float) -> float:
    """Returns how long a short wait took, but for time when the process was stopped, as by Ctrl-Z.

    The other side could not work then either, so that time must not run out a timeout.
    """
    return min(time.monotonic() - started, 2 * _LONGEST_SLEEP_SECONDS)
