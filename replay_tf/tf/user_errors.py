"""Raises what a user's code raised inside an op, where TensorFlow passes on only its text.

That code is a function that sampling calls, such as a schedule for beta, or a signal handler.
"""

import _signal  # What `signal` wraps. Its conversions to enums would cost each batch 7 µs more.
import threading
from collections.abc import Callable
from types import FrameType
from typing import TypeVar

from replay_tf.core.errors import ReplayError
from replay_tf.tf.interrupts import STOP_SIGNALS

_Result = TypeVar("_Result")


class _Caller(threading.local):
    errors: list[BaseException] | None = None  # A list while this thread is in `run_op`.


_caller = _Caller()


def run_op(op: Callable[[], _Result]) -> _Result:
    """Runs an eager op. If a user's code on this thread makes it fail, raises that code's error."""
    errors: list[BaseException] = []
    outer_errors = _caller.errors
    wrappers = _handler_wrappers()
    try:
        _caller.errors = errors
        for wrapper in wrappers:
            wrapper.install()
        return op()
    except Exception:
        if not errors:
            raise
    finally:
        _caller.errors = outer_errors
        for wrapper in wrappers:
            wrapper.remove()
    raise errors.pop()  # Outside the `except`, so that it keeps its own cause and context.


def keep(error: BaseException) -> None:
    """Keeps an error for `run_op`, if this thread is in it.

    Our own errors are documented to arrive as `OpError`, and a `StopIteration` would be taken for
    the end of the dataset. So those two are left to TensorFlow.
    """
    if _caller.errors is not None and not isinstance(error, ReplayError | StopIteration):
        _caller.errors.append(error)


class _HandlerWrapper:
    """Keeps what a signal handler raises, since it may run in TensorFlow's part of a callback."""

    def __init__(self, number: int, handler: Callable[[int, FrameType | None], object]) -> None:
        self._number = number
        self._handler = handler

    def install(self) -> None:
        _signal.signal(self._number, self)

    def remove(self) -> None:
        if _signal.getsignal(self._number) is self:  # The handler may have installed another.
            _signal.signal(self._number, self._handler)

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self.remove()  # Here too, as the handler's error may interrupt `run_op` while it cleans up.
        try:
            self._handler(number, frame)
        except BaseException as error:
            keep(error)
            raise


def _handler_wrappers() -> list[_HandlerWrapper]:
    """Returns a wrapper for each stop signal's handler that could run on this thread."""
    if threading.current_thread() is not threading.main_thread():
        return []
    return [
        _HandlerWrapper(number, handler)
        for number in STOP_SIGNALS
        if callable(handler := _signal.getsignal(number))
    ]
