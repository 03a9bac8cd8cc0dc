"""Threads that join in a kernel's work, on the cores that the process may use."""

import _thread
import contextlib

import loky

from replay_tf.core.jit import system
from replay_tf.core.jit.decorators import compile_now
from replay_tf.core.threads.helper_kernels import MAILBOXES, MOST_HELPERS, USUAL_HELPERS, serve
from replay_tf.core.threads.locks import tell_of_forks

USUAL_CORES = USUAL_HELPERS + 1


class _Helpers:
    """The process's helper threads, which start as they are needed, and again after a fork."""

    def __init__(self) -> None:
        self.forget_other_threads()
        tell_of_forks(self)

    def forget_other_threads(self) -> None:
        cores = loky.cpu_count()  # It follows the process's affinity and a container's CPU quota.
        self.most = min(cores, USUAL_CORES) - 1
        self.most_on_all_cores = min(cores - 1, MOST_HELPERS)
        self._started = 0
        self._unstarted = dict.fromkeys(range(MOST_HELPERS), True)  # `pop` gives each out once.
        MAILBOXES.records.fill(0)

    def start(self, wanted: int, on_all_cores: bool = False) -> int:
        """Starts up to so many, unless they are running. Returns how many a task may ask for."""
        count = min(wanted, self.most_on_all_cores if on_all_cores else self.most)
        for number in range(self._started, count):
            compile_now(serve, "(int64, int64)")  # On this thread, an error has somewhere to go.
            if self._unstarted.pop(number, False):
                # `Thread.start` takes locks in Python code, where a Ctrl-C can leave one held.
                with contextlib.suppress(RuntimeError):  # The interpreter is shutting down.
                    _thread.start_new_thread(serve, (number, system.new_lock()))
            self._started = number + 1
        return count


helpers = _Helpers()
