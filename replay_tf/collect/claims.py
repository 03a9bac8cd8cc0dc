"""Keeps two writers from mixing their episodes in one stream."""

import weakref
from collections.abc import Iterable

from replay_tf.core.errors import InvalidStepError
from replay_tf.core.interfaces import StepSink

_owners: "weakref.WeakKeyDictionary[StepSink, dict[int, Claim]]" = weakref.WeakKeyDictionary()


class Claim:
    """One writer's hold on streams. A stream belongs to whoever last reset an episode there."""

    def __init__(self, sink: StepSink) -> None:
        self._owners = _owners.setdefault(sink, {})

    def take(self, streams: Iterable[int]) -> None:
        self._owners.update(dict.fromkeys(streams, self))

    def holds(self, stream: int) -> bool:
        return self._owners.get(stream) is self

    def check(self, streams: Iterable[int]) -> None:
        for stream in streams:
            if self._owners.get(stream) is not self:
                raise InvalidStepError(
                    f"another writer has started an episode in stream {stream}, and their steps "
                    "would mix. Give each environment its own stream=, or use one VectorWriter "
                    "for a vector environment"
                )
