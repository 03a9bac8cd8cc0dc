"""A writer's connection to its shard."""

import contextlib
import time

from replay_tf.actors.ray.calls import NotStarted, ray, require_ray, result_of
from replay_tf.actors.writers import MAX_UNCONFIRMED_CHUNKS, StreamRestarted
from replay_tf.core.errors import ClosedError, logger


class ShardLink:
    """A writer's `Link` to a shard. Its stream is numbered within the shard."""

    def __init__(self, shard: "ray.actor.ActorHandle", stream: int, timeout: float) -> None:
        require_ray()
        self._shard = shard
        self._stream = stream
        self._timeout = timeout
        self._unconfirmed: list[ray.ObjectRef] = []
        deadline = time.monotonic() + timeout
        while True:
            with contextlib.suppress(NotStarted):
                self._token = result_of(shard.connect.remote(stream), timeout)
                return
            if time.monotonic() > deadline:
                raise ClosedError(
                    f"the shard has been away for {timeout:g} s; has its learner died?"
                )
            time.sleep(0.1)

    def send(self, chunk: bytes) -> None:
        self.wait(MAX_UNCONFIRMED_CHUNKS - 1)
        require_ray()
        self._unconfirmed.append(self._shard.write.remote(self._stream, self._token, chunk))

    def wait(self, max_unconfirmed: int = 0) -> None:
        if self._unconfirmed and not max_unconfirmed:  # They may have been stored, and then lost.
            require_ray()
            self._unconfirmed.append(self._shard.check_connected.remote(self._stream))
        try:
            while len(self._unconfirmed) > max_unconfirmed:
                result_of(self._unconfirmed.pop(0), self._timeout)
        except NotStarted:
            message = "the shard went back to a snapshot, and lost the steps written since"
            logger.warning("A writer reconnects: %s.", message)
            raise StreamRestarted(message) from None

    def close(self) -> None:
        self._unconfirmed.clear()
