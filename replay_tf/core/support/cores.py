"""Threads that join in a caller's work, on the cores that the process may use.

Executors and `Thread.start` take locks in Python code, where a Ctrl-C can leave one held.
"""

import _thread
import os
import queue
import threading
from collections.abc import Callable

import loky

MOST_CORES = 8  # More would wait for memory, and a learner wants some too.


class Job:
    """Work that helpers join in, unless it is over by the time they are free."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work: Callable[[], object] | None = work
        self._under_way: list[threading.Lock] = []  # Each helper holds one while it works.
        self._error: Exception | None = None

    def run(self) -> None:
        with (lock := threading.Lock()):
            self._under_way.append(lock)
            try:
                if work := self._work:
                    work()
            except Exception as error:
                self._error = error

    def finish(self, *, wait: bool) -> None:
        self._work = None
        for lock in self._under_way if wait else ():
            with lock:
                if self._error:
                    raise self._error


class _Helpers:
    """For the whole process. They are started as they are needed, and again after a fork."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[Job] = queue.SimpleQueue()
        cores = loky.cpu_count()  # It follows the process's affinity and a container's CPU quota.
        self.most = min(cores, MOST_CORES) - 1
        self._started = 0

    def offer(self, work: Callable[[], object], count: int) -> Job:
        """Has up to `count` threads call `work`, as soon as they are free."""
        job = Job(work)
        for number in range(min(count, self.most)):
            if number >= self._started:
                try:
                    _thread.start_new_thread(self._serve, ())
                except RuntimeError:  # The interpreter is shutting down.
                    break
                self._started += 1
            self._jobs.put(job)
        return job

    def _serve(self) -> None:
        while True:
            self._jobs.get().run()


helpers = _Helpers()
