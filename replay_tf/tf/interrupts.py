"""Lets Ctrl-C reach a main thread that is inside TensorFlow, getting a batch."""

import contextlib
import math
import os
import signal
import socket
import threading
import time
from types import FrameType

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ANSWER_SECONDS = 0.09  # Just under the time from one poll to the next.


class _Probe:
    """Finds out whether the main thread can run a signal's handler, by sending it SIGURG.

    The signal interrupts a sleep or a wait of Python's, which goes on once the handler has run.
    In C code such as a TensorFlow op, the handler has to wait. By default SIGURG is ignored.
    """

    def __init__(self) -> None:
        self.answered_at = -math.inf

    def install(self) -> None:
        """Installs the handler, except on Windows or if the program has its own use for SIGURG."""
        if hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) is signal.SIG_DFL:
            signal.signal(signal.SIGURG, self._answer)

    def send(self) -> float:
        """Sends the signal, and returns the time. Without the handler it sends nothing."""
        sent_at = time.monotonic()
        if hasattr(signal, "SIGURG") and signal.getsignal(signal.SIGURG) == self._answer:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGURG)
        return sent_at

    def _answer(self, number: int, frame: FrameType | None) -> None:
        self.answered_at = time.monotonic()


_probe = _Probe()


class _SignalCounter:
    """Counts stop signals, for callbacks that wait on other threads.

    Python runs a signal's handler only once the main thread is back in Python. It does at once
    write the signal's number to a "wakeup" socket, where a callback can see it.
    """

    def __init__(self) -> None:
        self._sockets: tuple[socket.socket, socket.socket] | None = None
        self._count = 0
        self._forking = threading.local()  # It has a thread's signal mask from before its fork.

    def start(self) -> None:
        """Starts to count, unless this is not the main thread or the program has such a socket."""
        if self._sockets or threading.current_thread() is not threading.main_thread():
            return
        theirs = signal.set_wakeup_fd(-1)
        if theirs != -1:
            signal.set_wakeup_fd(theirs)
            return
        sockets = socket.socketpair()
        for end in sockets:
            end.setblocking(False)
        signal.set_wakeup_fd(sockets[1].fileno(), warn_on_full_buffer=False)
        self._sockets = sockets
        _probe.install()

    def count(self) -> int:
        """Returns the count so far. A Ctrl-C that will raise `KeyboardInterrupt` counts twice."""
        with contextlib.suppress(BlockingIOError):
            for number in self._sockets[0].recv(4096) if self._sockets else b"":
                if number in STOP_SIGNALS:
                    will_raise = signal.getsignal(number) is signal.default_int_handler
                    self._count += 2 if will_raise else 1
        return self._count

    def before_fork(self) -> None:
        """Holds stop signals back, since a child may get one before it has left the socket."""
        self._forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def after_fork(self) -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, self._forking.mask)

    def after_fork_in_child(self) -> None:
        """Leaves the parent's socket, so that neither process sees the other's signals."""
        sockets = self._sockets
        self._sockets = None
        if sockets:
            current = signal.set_wakeup_fd(-1)
            if current != sockets[1].fileno():  # The program has since set its own.
                signal.set_wakeup_fd(current)
            for end in sockets:
                end.close()
        self.after_fork()


stop_signals = _SignalCounter()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=stop_signals.before_fork,
        after_in_parent=stop_signals.after_fork,
        after_in_child=stop_signals.after_fork_in_child,
    )


class SignalMonitor:
    """Tells a wait inside an op whether it keeps the main thread from handling a stop signal.

    Every instance sees each signal, since any of the waits may be the one that holds it up.
    """

    def __init__(self, needs_second_signal: bool = False) -> None:
        """With `needs_second_signal`, a signal that the program handles itself must come twice."""
        self._needed = 2 if needs_second_signal else 1
        stop_signals.start()
        self.forget_signals()

    def forget_signals(self) -> None:
        self._seen = stop_signals.count()
        self._probed_at: float | None = None

    def is_signal_held_up(self) -> bool:
        """Tells whether the main thread has been unable to run a handler since a signal came.

        A wait polls this. After a signal, one call sends a probe, and a later one sees whether
        that was answered.
        """
        probed_at = self._probed_at
        if probed_at is not None and _probe.answered_at < probed_at:
            if time.monotonic() - probed_at < _ANSWER_SECONDS:
                return False
            self.forget_signals()
            return True
        count = stop_signals.count()
        if count - self._seen >= self._needed:
            self._seen = count
            self._probed_at = _probe.send()
        return False
