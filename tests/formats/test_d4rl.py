import h5py
import numpy as np
import pytest
import tensorflow as tf

from replay_tf import MonteCarlo, load_dataset
from replay_tf.formats import d4rl, reader
from tests.formats.parts import cut_short, refusal, warnings_in
from tests.formats.rows import assert_loads_as, loaded_episodes, steps_of, write_lfs_pointer
from tests.helpers import everything


def write(file, arrays):
    file.parent.mkdir(exist_ok=True)
    with h5py.File(file, "w") as root:
        for name, array in arrays.items():
            root[name] = array
    return file


def recording(terminals, timeouts, has_next=True):
    """Returns a file's arrays, and the episodes that going through them row by row gives."""
    count = len(terminals)
    observations, finals = np.random.randn(2, count, 3).astype(np.float32)
    arrays = {
        "observations": observations,
        "actions": np.random.randn(count, 2),
        "rewards": np.random.randn(count).astype(np.float32),
        "terminals": np.array(terminals, bool),
        "timeouts": np.array(timeouts, bool),
        "infos/qpos": np.random.randn(count, 4),
        "metadata/policy/weight": np.ones((count, 5)),
        "metadata/algorithm": np.bytes_("SAC"),
    }
    names = {"observation": "observations", "action": "actions", "policy_info/qpos": "infos/qpos"}
    next_observations = np.roll(observations, -1, 0)
    episodes, start = [], 0
    for row in range(count):
        if terminals[row] or timeouts[row] or row == count - 1:
            next_observations[row] = finals[row]
            span = slice(start, row + 1)
            rows = {path: arrays[name][span] for path, name in names.items()}
            final = {"observation": finals[row]} if has_next else None
            episodes.append(steps_of(rows, arrays["rewards"][span], terminals[span], final))
            start = row + 1
    if has_next:
        arrays["next_observations"] = next_observations
    return arrays, episodes


def small(**changes):
    arrays, _ = recording([0, 1, 0, 0], [0, 0, 0, 1])
    return {name: array for name, array in (arrays | changes).items() if array is not None}


@pytest.mark.parametrize("has_next", [True, False])
@pytest.mark.parametrize("share_of_terminals", [0, 0.1, 0.7])  # AntMaze has runs of them.
def test_episodes_end_at_terminals_and_timeouts(
    tmp_path, monkeypatch, caplog, has_next, share_of_terminals
):
    monkeypatch.setattr(reader, "BLOCK_BYTES", 200)  # Two steps.
    terminals, timeouts = np.random.rand(2, 60) < [[share_of_terminals], [0.1]]
    timeouts[[7, 20]] = True
    arrays, episodes = recording(terminals, timeouts, has_next)
    file = write(tmp_path / "hopper.hdf5", arrays)
    assert_loads_as(file, episodes)
    assert_loads_as(file, episodes[1:-1], split="train[1:-1]")
    long = [episode for episode in episodes if len(episode["action"]) > 2]
    assert_loads_as(file, long, where=lambda episode: len(episode.action) > 2)
    assert not warnings_in(caplog)


def test_rewards_and_flags_may_be_columns_of_floats(tmp_path):
    arrays, episodes = recording([0, 1, 0, 0, 0], [0, 0, 0, 1, 0])
    for name in ("rewards", "terminals", "timeouts"):
        arrays[name] = arrays[name].astype(np.float64)[:, None]
    assert_loads_as(write(tmp_path / "replay.hdf5", arrays), episodes)


def test_a_terminal_reward_counts_without_a_final_observation(tmp_path):
    arrays, _ = recording([0, 0, 1, 0, 1], [0] * 5, has_next=False)
    arrays["rewards"] = np.float32([1, 2, 4, 8, 16])
    buffer = load_dataset(write(tmp_path / "a.hdf5", arrays))
    assert everything(buffer, MonteCarlo(1.0)).returns.tolist() == [7, 6, 4, 24, 16]


def test_without_timeouts_the_next_observations_show_the_resets(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(d4rl, "BLOCK_BYTES", 30)
    arrays, episodes = recording([0, 1, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0, 0])
    del arrays["timeouts"]
    arrays["observations"][3, 0] = arrays["next_observations"][2, 0] = np.nan
    episodes[1]["observation"][1, 0] = np.nan
    assert_loads_as(write(tmp_path / "a.hdf5", arrays), episodes)
    assert not warnings_in(caplog)
    del arrays["next_observations"]
    loaded = loaded_episodes(write(tmp_path / "b.hdf5", arrays))
    assert [len(episode["action"]) for episode in loaded] == [2, 6]
    assert "neither timeouts nor next_observations" in warnings_in(caplog)[0]


def test_other_arrays_are_infos_if_they_have_the_rows(tmp_path, caplog):
    arrays = small(costs=np.arange(4, dtype=">i4"), notes=[b"a", b"b", b"c", b"d"], goal=[1, 2])
    first, _ = loaded_episodes(write(tmp_path / "a.hdf5", arrays))
    assert first["policy_info/costs"].tolist() == [0, 1, 0]
    assert first["policy_info/notes"].tolist() == [b"a", b"b", b""]
    assert "'policy_info/goal'" in warnings_in(caplog)[0]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"terminals": None}, "lacks 'terminals'"),
        ({"actions": np.ones((3, 2))}, "/actions should have 4 rows"),
        ({"next_observations": np.ones((4, 9))}, "'observation', in episode 0"),
        ({"observations": None}, "neither D4RL"),
        ({name: array[:0] for name, array in small().items() if array.ndim}, "no steps"),
    ],
)
def test_an_inconsistent_file_is_refused(tmp_path, changes, cause):
    message = refusal(write(tmp_path / "a.hdf5", small(**changes)))
    assert "a.hdf5" in message and cause in message


@pytest.mark.parametrize(("harm", "cause"), [(cut_short, "damaged"), (write_lfs_pointer, "LFS")])
def test_a_damaged_file_is_refused_also_through_its_folder(tmp_path, harm, cause):
    harm(write(tmp_path / "a.hdf5", small()))
    for path in (tmp_path, tmp_path / "a.hdf5"):
        assert "a.hdf5" in refusal(path) and cause in refusal(path)


def test_a_row_over_the_limit_is_refused(tmp_path):
    with h5py.File(write(tmp_path / "a.hdf5", small()), "a") as root:
        root.create_dataset("infos/camera", (4, 20_000, 20_000, 3), np.uint8, chunks=True)
    assert "the limit is" in refusal(tmp_path)


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_nothing_leads_to_another_file(tmp_path, way):
    other = str(write(tmp_path / "other" / "a.hdf5", small()))
    file = write(tmp_path / "own" / "a.hdf5", small(actions=None))
    with h5py.File(file, "a") as root:
        if way == "link":
            root["metadata/other"] = h5py.ExternalLink(other, "/")
            root["actions"] = h5py.SoftLink("/metadata/other/actions")
        elif way == "storage":
            root.create_dataset("actions", (4, 2), np.uint8, external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((4, 2), np.float64)
            layout[:] = h5py.VirtualSource(other, "actions", (4, 2))
            root.create_virtual_dataset("actions", layout)
    assert "refers to another file" in refusal(file)


def test_a_file_is_found_by_its_folder_its_content_or_a_url(tmp_path):
    arrays, episodes = recording([0, 1], [0, 0])
    file = write(tmp_path / "sets" / "a.hdf5", arrays)
    write(tmp_path / "model.h5", {"layers/kernel": np.ones(3), "data": np.ones(3)})
    url = f"ram://{tmp_path.name}/a.hdf5"
    tf.io.gfile.copy(str(file), url)
    for path in (tmp_path, write(tmp_path / "download", arrays), url):
        assert_loads_as(path, episodes)
    write(tmp_path / "sets" / "b.h5", arrays)
    message = refusal(tmp_path)
    assert "2 datasets" in message and "a.hdf5" in message and "b.h5" in message
