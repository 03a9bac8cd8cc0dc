"""Holds the writers of all shards to the learner's one rate limiter.

With a ratio of samples to inserts, steps that arrive at a shard wait there. A thread of the learner
adds them as a collector would: it asks the `Limiter`, and has the shard store as many as that
admits. So the counts are the learner's own, and no death of a shard or a writer can upset them.
"""

import contextlib
import dataclasses
import functools
import threading
import time

from replay_tf.actors.ray.calls import NotStarted, ray, result_of
from replay_tf.actors.ray.prefetching import QueueGate
from replay_tf.actors.ray.remotes import RemoteShard
from replay_tf.actors.ray.shards import Admitted
from replay_tf.core.errors import ClosedError, ReplayTimeoutError, logger
from replay_tf.core.limiting.limiter import Limiter
from replay_tf.core.threads.locks import new_lock

_POLL_SECONDS = 0.05
_STEPS_A_TURN = 128  # Once a shard has stored so many, the next one gets its turn.
_PATIENCE_SECONDS = 1.0  # A shard that takes longer is passed over until it has answered.


@dataclasses.dataclass
class _Backlog:
    """The steps that wait at one shard, as it last reported them."""

    shard: RemoteShard
    waiting: int = 0
    size: int = 0  # It is kept while the shard is down, since below `min_size` no ratio holds.
    unanswered: "ray.ObjectRef | None" = None
    patience_ends_at: float = 0.0  # Until then that call is waited for.
    is_failing: bool = False  # It could not store its steps, and that has been logged.

    def admit(self, count: int) -> None:
        """Begins the call that stores up to so many steps, unless the shard is down."""
        self.unanswered = self.shard.call_if_up("admit", count)
        self.patience_ends_at = time.monotonic() + _PATIENCE_SECONDS


class Admission:
    """The thread that admits steps, and tells the rate limiter how many the shards hold."""

    def __init__(self, shards: list[RemoteShard], limiter: Limiter, gate: QueueGate) -> None:
        self.lock = new_lock()  # Under it, the limiter has counted all that the shards have stored.
        self._backlogs = [_Backlog(shard) for shard in shards]
        self._limiter = limiter
        self._gate = gate
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="replay_tf-admission", daemon=True)
        if limiter.is_active:
            self._thread.start()

    def size(self) -> int:
        """Returns how many steps the shards held when they last said."""
        return self._gate.remote.size

    def poll(self) -> list[int]:
        """Asks the shards for their sizes, and returns how many steps wait at each."""
        with self.lock:
            for backlog in self._backlogs:
                if backlog.unanswered is None:
                    backlog.admit(0)
            for backlog in self._backlogs:
                self._receive(backlog)
            return [backlog.waiting for backlog in self._backlogs]

    def ask_for_sizes_anew(self) -> None:
        """Forgets what the shards have said, after a clear or a restore. Hold the lock."""
        if self._limiter.is_active:
            self._backlogs = [_Backlog(backlog.shard) for backlog in self._backlogs]
            self._gate.remote.size = 0
            self.poll()

    def stop(self) -> None:
        """Has the thread end soon. A finalizer may call it, so it does not wait."""
        self._stop.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        # A `ClosedError` says that the buffer has been closed, or Ray shut down.
        with contextlib.suppress(ClosedError), self._limiter.in_background(self._stop.is_set):
            while not self._stop.is_set():
                stored = [self._take_turn(*turn) for turn in enumerate(self.poll())]
                if not any(stored):
                    self._stop.wait(_POLL_SECONDS)

    def _take_turn(self, number: int, waiting: int) -> int:
        """Has a shard store some of its waiting steps, as the limiter lets it. Returns how many."""
        store = functools.partial(self._store, number)
        stored = 0
        while stored < min(waiting, _STEPS_A_TURN) and not self._stop.is_set():
            count = self._limiter.admit_inserts(store, 1, waiting - stored, self.size, True)
            if not count:
                break
            stored += count
            if stored < waiting:  # A call for each step that is earned would cost too much.
                self._limiter.sleep_until_needed(_POLL_SECONDS)
        return stored

    def _store(self, number: int, count: int) -> int:
        """Has a shard store up to so many steps, counts them, and returns how many it did."""
        with self.lock:
            backlog = self._backlogs[number]
            if backlog.unanswered is not None:
                return 0
            backlog.admit(count)
            stored = self._receive(backlog)
            if backlog.unanswered is not None:  # It will store them before it takes any later call.
                stored = count
            self._gate.exclusively(self._limiter.count_inserts, stored)
        return stored

    def _receive(self, backlog: _Backlog) -> int:
        """Takes a shard's answer if it comes in time, and returns how many steps it has stored."""
        backlog.waiting = 0
        if backlog.unanswered is None:
            return 0
        try:
            seconds_left = backlog.patience_ends_at - time.monotonic()
            admitted: Admitted = result_of(backlog.unanswered, seconds_left)
        except ReplayTimeoutError:
            return 0
        except NotStarted as error:
            backlog.unanswered = None
            backlog.shard.mark_down(error)
            return 0
        backlog.unanswered = None
        backlog.waiting = admitted.waiting
        if admitted.error and not backlog.is_failing:
            logger.warning("Steps wait at shard %d: %s", backlog.shard.number, admitted.error)
        if admitted.error or admitted.stored:
            backlog.is_failing = bool(admitted.error)
        if admitted.size != backlog.size:
            backlog.size = admitted.size
            self._gate.remote.size = sum(other.size for other in self._backlogs)
            self._limiter.wake()
        return admitted.stored
