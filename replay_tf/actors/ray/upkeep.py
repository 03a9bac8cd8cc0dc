"""The thread that sends new priorities and drops old samples, also while nothing is sampled."""

import contextlib
import threading

from replay_tf.actors.ray.prefetching import QueueGate
from replay_tf.actors.ray.shard_group import ShardGroup
from replay_tf.core.errors import ClosedError

_PAUSE_SECONDS = 0.25


class Upkeep:
    """That thread. It waits for no shard, so samples expire on time even while one hangs."""

    def __init__(self, group: ShardGroup, gate: QueueGate) -> None:
        self._stop = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=(group, gate), name="replay_tf-upkeep", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        """Has the thread end soon. A finalizer may call it, so it does not wait."""
        self._stop.set()

    def join(self) -> None:
        self._thread.join()

    def _run(self, group: ShardGroup, gate: QueueGate) -> None:
        with contextlib.suppress(ClosedError):  # Ray has been shut down.
            while not self._stop.wait(_PAUSE_SECONDS):
                gate.exclusively(gate.drop_expired)
                group.send_priorities_if_idle()
