"""Holds the writers of all shards to the learner's one rate limiter.

With a ratio of samples to inserts, steps that arrive at a shard wait there. A thread of the learner
adds them as a collector would: it asks the `Limiter`, and has the shard store as many as that
admits. So the counts are the learner's own, and no death of a shard or a writer can upset them.
"""

import functools
import threading

from replay_tf.actors.ray.calls import NotStarted, ray, result_of
from replay_tf.actors.ray.prefetching import QueueGate
from replay_tf.actors.ray.remotes import RemoteShard
from replay_tf.core.errors import ClosedError, ReplayTimeoutError, logger
from replay_tf.core.limiting.limiter import Limiter
from replay_tf.core.threads.locks import new_lock

_POLL_SECONDS = 0.05
_STEPS_A_TURN = 128  # Once a shard has stored so many, the next one gets its turn.


class Admission:
    """The thread that admits steps, and tells the rate limiter how many the shards hold."""

    def __init__(self, shards: list[RemoteShard], limiter: Limiter, gate: QueueGate) -> None:
        self.lock = new_lock()  # Under it, the limiter has counted all that the shards have stored.
        self._shards = shards
        self._limiter = limiter
        self._gate = gate
        self._sizes = [0] * len(shards)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="replay_tf-admission", daemon=True)
        if limiter.is_active:
            self._thread.start()

    def size(self) -> int:
        """Returns how many steps the shards held when they last said."""
        return sum(self._sizes)

    def poll(self) -> list[int]:
        """Asks the shards for their sizes, and returns how many steps wait at each."""
        with self.lock:
            calls = [shard.call_if_up("steps_stored_and_waiting") for shard in self._shards]
            answers = [shard.answer(call, (0, 0)) for shard, call in zip(self._shards, calls)]
            self._set_sizes([size for size, _ in answers])
        return [waiting for _, waiting in answers]

    def stop(self) -> None:
        """Has the thread end soon. A finalizer may call it, so it does not wait."""
        self._stop.set()

    def join(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        with self._limiter.in_background(self._stop.is_set):
            while not self._stop.is_set() and ray.is_initialized():
                try:
                    waiting = self.poll()
                    for shard, count in zip(self._shards, waiting):
                        self._take_turn(shard, count)
                except ClosedError:  # The buffer has been closed, or Ray shut down.
                    return
                except Exception as error:  # A shard's disk may be full. Its steps go on waiting.
                    logger.warning("Steps that wait at a shard cannot be stored: %s", error)
                    self._stop.wait(1)
                    continue
                if not any(waiting):
                    self._stop.wait(_POLL_SECONDS)

    def _take_turn(self, shard: RemoteShard, waiting: int) -> None:
        """Has a shard store some of the steps that wait there, as the limiter lets it."""
        store = functools.partial(self._store, shard)
        stored = 0
        while stored < min(waiting, _STEPS_A_TURN) and not self._stop.is_set():
            count = self._limiter.admit_inserts(store, 1, waiting - stored, self.size, True)
            if not count:
                return
            stored += count
            if stored < waiting:  # A call for each step that is earned would cost too much.
                self._limiter.sleep_until_needed(_POLL_SECONDS)

    def _store(self, shard: RemoteShard, count: int) -> int:
        """Has a shard store up to so many steps, counts them, and returns how many it did."""
        with self.lock:
            if not shard.is_up:
                return 0
            sizes = self._sizes.copy()
            try:
                count, sizes[shard.number] = result_of(shard.call("admit", count), shard.timeout)
            except NotStarted as error:
                shard.mark_down(error)
                return 0
            except ReplayTimeoutError as error:  # They count, since it will store them if it lives.
                shard.mark_down(error)
            self._gate.exclusively(self._limiter.count_inserts, count)
            self._set_sizes(sizes)
        return count

    def _set_sizes(self, sizes: list[int]) -> None:
        has_changed = sizes != self._sizes
        self._sizes = sizes
        self._gate.remote.size = sum(sizes)
        if has_changed:
            self._limiter.wake()
