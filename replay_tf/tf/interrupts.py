"""Lets Ctrl-C reach a main thread that is inside TensorFlow, getting a batch."""

import contextlib
import re
import signal
import socket
import sys
import threading

_RAISED_BY_A_SIGNAL = re.compile(
    r"(?<!failed:) (KeyboardInterrupt|SystemExit): (?:<EMPTY MESSAGE>)?(.*)"
)
# TensorFlow reads a Python property before each callback, and puts this in place of what it raises.
_DISCARDED = "PyCapsule_GetPointer called with invalid PyCapsule object"
_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


def raise_signal_in(error: Exception) -> None:
    """Raises what a signal handler raised during an op, if TensorFlow has made it this error."""
    found = _RAISED_BY_A_SIGNAL.search(str(error))
    if _DISCARDED in str(error) or (found and found[1] == "KeyboardInterrupt"):
        raise KeyboardInterrupt from None
    if found:
        raise SystemExit(int(found[2]) if found[2].isdigit() else found[2] or None) from None


class _Watch:
    """Counts stop signals, for callbacks that wait on other threads.

    Python runs a signal's handler only once the main thread is back in Python. It does at once
    write the signal's number to a "wakeup" socket, where a callback can see it.
    """

    def __init__(self) -> None:
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._count = 0

    def start(self) -> None:
        """Does nothing off the main thread, or if the program has its own wakeup socket."""
        if self._sockets or threading.current_thread() is not threading.main_thread():
            return
        if (theirs := signal.set_wakeup_fd(-1)) != -1:
            signal.set_wakeup_fd(theirs)
            return
        sockets = socket.socketpair()
        for end in sockets:
            end.setblocking(False)
        signal.set_wakeup_fd(sockets[1].fileno(), warn_on_full_buffer=False)
        self._sockets = sockets

    def count(self) -> int:
        """A Ctrl-C that will raise `KeyboardInterrupt` counts twice."""
        with contextlib.suppress(BlockingIOError):
            for number in self._sockets[0].recv(4096) if self._sockets else b"":
                if number in _STOP_SIGNALS:
                    self._count += 1 + (signal.getsignal(number) is signal.default_int_handler)
        return self._count


_watch = _Watch()


class Lookout:
    """For the waits of one dataset. Every lookout sees each signal, since any may hold it up."""

    def __init__(self, lets_one_pass: bool = False) -> None:
        """With `lets_one_pass`, a signal that the program handles itself must come twice."""
        self._needed = 1 + lets_one_pass
        _watch.start()
        self.forget_signals()

    def forget_signals(self) -> None:
        self._seen = _watch.count()
        self._main_position: tuple[int, int] | None = None

    def is_signal_held_up(self) -> bool:
        """Whether the main thread has stood still in TensorFlow since a signal. Poll it."""
        before, self._main_position = self._main_position, None
        if (count := _watch.count()) - self._seen >= self._needed:
            self._seen = count
        elif before is None:
            return False
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        if frame is None or not frame.f_globals.get("__name__", "").startswith("tensorflow."):
            return False
        if before is None:
            self._main_position = (id(frame), frame.f_lasti)
        return before == (id(frame), frame.f_lasti)
