"""Says naively what a format in which every row has an action should load as."""

import numpy as np

from replay_tf import load_dataset
from replay_tf.formats.reader import by_path
from tests.helpers import FIRST, LAST, MID, assert_same, blank_like


def steps_of(rows, rewards=0, terminals=False, final=None):
    """Returns an episode's leaves by path. `final` has its final observation, if there is one."""
    count = len(next(iter(rows.values())))
    leaves = {
        **rows,
        "step_type": np.int32([FIRST] + [MID] * (count - 1)),
        "next_step_type": np.int32([MID] * (count - 1) + [LAST]),
        "reward": np.full(count, rewards, np.float32),
        "discount": 1 - np.full(count, terminals, np.float32),
    }
    if final is None:
        return leaves
    boundary = {**final, "step_type": LAST, "next_step_type": FIRST, "discount": 1}
    return {
        path: np.append(array, np.array([boundary.get(path, blank_like(array[0]))], array.dtype), 0)
        for path, array in leaves.items()
    }


def loaded_episodes(path, **arguments):
    buffer = load_dataset(path, progress=False, **arguments)
    assert len(buffer) == buffer.capacity
    return [by_path(episode) for episode in buffer.episodes()]


def assert_loads_as(path, episodes, **arguments):
    assert_same(loaded_episodes(path, **arguments), episodes)


def write_lfs_pointer(file):
    file.write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n")
