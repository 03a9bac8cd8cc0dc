"""Checks the batches that the stress suite's threads read, and keeps its counts."""

import collections
import random
import threading
from collections.abc import Callable

import numpy as np
import tensorflow as tf
from xxhash import xxh3_64_intdigest

import replay_tf
from tests.endurance.stress.steps import Steps

Batch = tuple[tuple, replay_tf.SampleInfo]
Reader = Callable[[], list[Batch]]

# The errors that a sound buffer may give have these words.
NO_START, TIMED_OUT = "cannot sample", "the rate limiter's timeout"
CLOSED, DELETED = "the buffer is closed", "the buffer has been deleted"
_KEPT_BATCHES, _KEPT_SHARE = 16, 0.25


class Checker:
    """Checks batches from any thread, and keeps some to see that their memory is not reused."""

    def __init__(self, steps: Steps) -> None:
        self.steps = steps
        self.counts = collections.Counter({"wrong steps": 0, "kept batches that changed": 0})
        self._kept: dict[int, tuple[Batch, list[int]]] = {}
        self._lock = threading.Lock()

    def count(self, name: str, amount: int = 1) -> None:
        with self._lock:
            self.counts[name] += amount

    def read(self, reader: Reader, way: str, *refusals: str) -> bool:
        """Checks what the reader gives. Returns False if its error has one of the `refusals`."""
        try:
            batches = reader()
        except (replay_tf.ReplayError, tf.errors.OpError) as error:
            refusal = next((words for words in refusals if words in str(error)), None)
            if refusal is None:
                raise
            self.count(f"reads refused: {refusal}")
            return False
        for batch in batches:
            self.check(batch, way)
        return True

    def check(self, batch: Batch, way: str) -> None:
        digests = _digests(batch) if random.random() < _KEPT_SHARE else None
        verdict = self.steps.check(batch[0])
        self.count("wrong steps", verdict.wrong)
        self.count(f"steps checked: {way}", verdict.checked)
        if digests:
            self._keep(batch, digests)

    def check_kept_batches(self) -> None:
        """Checks the batches that are still kept, once the threads have ended."""
        for kept in self._kept.values():
            self._check_again(*kept)

    def _keep(self, batch: Batch, digests: list[int]) -> None:
        """Puts the batch in the place of a random one, which is checked again."""
        place = random.randrange(_KEPT_BATCHES)
        with self._lock:
            displaced = self._kept.get(place)
            self._kept[place] = batch, digests
        if displaced:
            self._check_again(*displaced)

    def _check_again(self, batch: Batch, digests: list[int]) -> None:
        self.count("kept batches checked again")
        self.count("kept batches that changed", _digests(batch) != digests)


def _digests(batch: Batch) -> list[int]:
    return [xxh3_64_intdigest(np.asarray(leaf).tobytes()) for leaf in tf.nest.flatten(batch)]
