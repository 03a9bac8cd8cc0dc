import json

import numpy as np
import pytest

from replay_tf.actors.ray.keys import ShardKeys, shard_of


@pytest.mark.parametrize("seed", range(8))
def test_a_key_stands_for_one_step_through_any_deaths_and_snapshots(seed):
    random = np.random.default_rng(seed)
    keys = ShardKeys(1, 3, 8)  # It has the streams 1, 4 and 7.
    stored = [[], [], []]  # The key that each step was given.
    snapshot = {}, [[], [], []]
    given = []
    for _ in range(60):
        choice, stream = random.random(), int(random.integers(3))
        if choice < 0.15:
            snapshot = json.loads(json.dumps([keys.to_dict(), stored]))
        elif choice < 0.3:
            next_run = keys.run + 1
            keys, stored = keys.restored(snapshot[0]), [list(own) for own in snapshot[1]]
            keys.begin_run(next_run, np.array([len(own) for own in stored]))
        else:
            [key] = keys.public(np.array([3 * len(stored[stream]) + stream])).tolist()
            assert key not in given and key % 8 == 3 * stream + 1
            given.append(key)
            stored[stream].append(key)
        own_keys, is_lost = keys.own(np.array(given, np.int64))
        for key, own_key, lost in zip(given, own_keys, is_lost):
            position, stream = divmod(own_key, 3)
            assert lost == (key not in stored[key % 8 // 3]) == (position >= len(stored[stream]))
            assert lost or stored[stream][position] == key
    assert set(shard_of(np.array(given), 8, 3)) == {1}
