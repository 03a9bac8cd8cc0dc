"""Turns the keys of a shard's own `Buffer` into those that users see, and back.

A shard that returns from a snapshot fills the positions of its lost steps again. So each run of a
shard has a number, and that times `_POSITIONS_A_RUN` is added to the positions that it has filled.
No key is then given out twice, and the steps of the snapshot keep theirs.
"""

import numpy as np

from replay_tf.core import limits
from replay_tf.core.snapshots.saving import Manifest
from replay_tf.core.steps.keys import key_of, stream_and_position

_POSITIONS_A_RUN = 1 << 36
_MOST_RUNS = 1 << 26
_MANIFEST_KEY = "runs"


def shard_of(keys: np.ndarray, num_streams: int, num_shards: int) -> np.ndarray:
    """Returns the number of the shard that each of a user's keys belongs to."""
    streams, _ = stream_and_position(keys, num_streams)
    return streams % num_shards


class ShardKeys:
    """The keys of one shard, whose stream n is stream `n * num_shards + number` of the buffer."""

    def __init__(self, number: int, num_shards: int, num_streams: int) -> None:
        self.num_streams = num_streams
        self._num_shards = num_shards
        self._streams = np.arange(number, num_streams, num_shards)
        # Each run's number, with the first position that it filled in each stream.
        self._runs = {0: np.zeros(len(self._streams), np.int64)}

    @property
    def run(self) -> int:
        """The number of the latest run."""
        return max(self._runs)

    def begin_run(self, least_number: int, next_positions: np.ndarray) -> None:
        """Gives the steps from these positions on keys that no earlier run has used."""
        self._runs[max(least_number, self.run + 1)] = next_positions.copy()

    def public(self, own_keys: np.ndarray) -> np.ndarray:
        """Returns the keys by which users know these steps."""
        streams, positions = stream_and_position(own_keys, len(self._streams))
        public_positions = self._run_at(streams, positions) * _POSITIONS_A_RUN + positions
        return key_of(self._streams[streams], public_positions, self.num_streams)

    def own(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Undoes `public`, and tells which steps are lost. Those get keys that no step has."""
        public_streams, public_positions = stream_and_position(keys, self.num_streams)
        streams = public_streams // self._num_shards
        runs, positions = np.divmod(public_positions, _POSITIONS_A_RUN)
        is_lost = runs != self._run_at(streams, positions)
        positions[is_lost] = _POSITIONS_A_RUN
        return key_of(streams, positions, len(self._streams)), is_lost

    def to_dict(self) -> Manifest:
        """Returns what a shard's snapshot keeps of them."""
        return {_MANIFEST_KEY: [[run, firsts.tolist()] for run, firsts in self._runs.items()]}

    def restored(self, manifest: Manifest) -> "ShardKeys":
        """Returns the keys as they were in a snapshot. One of format 2 has had a single run."""
        keys = ShardKeys(int(self._streams[0]), self._num_shards, self.num_streams)
        for run, firsts in manifest.get(_MANIFEST_KEY, []):
            number = limits.whole_number("a shard's run", run, keys.run, _MOST_RUNS)
            keys._runs[number] = np.array(firsts, np.int64).reshape(self._streams.shape)
        return keys

    def _run_at(self, streams: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Returns the number of the run that filled each position last."""
        runs = np.zeros(len(positions), np.int64)
        for run, firsts in self._runs.items():
            runs[positions >= firsts[streams]] = run
        return runs
