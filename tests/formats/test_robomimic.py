import h5py
import numpy as np
import pytest

from replay_tf import InvalidArgumentError, load_dataset
from replay_tf.formats import hdf5
from tests.formats.parts import picture, refusal, warnings_in
from tests.formats.rows import assert_loads_as, loaded_episodes, steps_of

NUMBERS = 0, 1, 2, 10, 11


def write(file, has_next=True):
    """Writes demonstrations with a camera, and returns the episodes that they are."""
    episodes = []
    with h5py.File(file, "w") as root:
        for number in NUMBERS:
            count = 3 + number % 4
            seen = {
                "object": np.random.randn(count + 1, 4),
                "agentview_image": picture(number, (count + 1, 32, 32, 3)),
            }
            dones = np.int64(np.arange(count) >= count - 2)  # They do not end a demonstration.
            infos = {"dones": dones, "states": np.random.randn(count, 5)}
            actions, rewards = np.random.randn(count, 7), dones * 0.5
            demo = root.create_group(f"data/demo_{number}")
            demo.attrs["num_samples"] = count
            demo.update({"actions": actions, "rewards": rewards, **infos})
            for name, array in seen.items():
                demo.create_dataset(f"obs/{name}", data=array[:-1], compression="gzip")
                if has_next:
                    demo[f"next_obs/{name}"] = array[1:]
            rows = {f"observation/{name}": array[:-1] for name, array in seen.items()}
            rows |= {f"policy_info/{name}": array for name, array in infos.items()}
            final = {f"observation/{name}": array[-1] for name, array in seen.items()}
            rows["action"] = actions
            episodes.append(steps_of(rows, rewards, dones, final if has_next else None))
        root["mask/train"] = np.array(["demo_10", "demo_2", "demo_77"], "S")
        root["mask/valid"] = np.array(["demo_11"], h5py.string_dtype())
        root["mask/none"] = []
    return episodes


def change(file, arrays):
    """Replaces arrays below `data`, or removes those that are None."""
    with h5py.File(file, "a") as root:
        for name, array in arrays.items():
            root["data"].pop(name, None)
            if array is not None:
                root["data"][name] = array


@pytest.fixture
def file(tmp_path):
    return tmp_path / "lift.hdf5"


@pytest.mark.parametrize("has_next", [True, False])
def test_demonstrations_load_whole_and_in_numeric_order(file, monkeypatch, caplog, has_next):
    monkeypatch.setattr(hdf5, "_EPISODES_PER_OPENING", 2)
    episodes = write(file, has_next)
    assert_loads_as(file, episodes)
    assert_loads_as(file.parent, episodes[3:], split="train[60%:]")
    assert not warnings_in(caplog)


def test_masks_are_splits_that_skip_what_the_file_lacks(file):
    episodes = write(file)
    assert_loads_as(file, episodes[2:4], split="mask/train")
    assert_loads_as(file, episodes[3:], split="mask/train[1:]+mask/valid")
    assert_loads_as(file, episodes, split="all")
    with pytest.raises(InvalidArgumentError, match="mask/valid"):
        load_dataset(file, split="valid")


def test_what_differs_between_demonstrations_is_skipped_or_widened(file, caplog):
    write(file)
    changes = {"demo_2/states": np.ones((5, 9)), "demo_1/extra": np.ones(4)}
    change(
        file, {**changes, "demo_0/actions": np.ones((3, 7), np.float32), "demo_1/next_obs": None}
    )
    episodes = loaded_episodes(file)
    assert [len(episode["action"]) for episode in episodes] == [4, 4, 6, 6, 7]
    assert episodes[0]["action"].dtype == np.float64
    (warning,) = warnings_in(caplog)
    assert "'policy_info/states'" in warning and "'policy_info/extra'" in warning


def test_a_raw_recording_has_only_states_and_actions(file):
    with h5py.File(file, "w") as root:
        root.update({"data/demo_1/states": np.ones((2, 3)), "data/demo_1/actions": np.ones((2, 1))})
        root.update({"data/demo_2/states": [], "data/demo_2/actions": []})
    rows = {"action": np.ones((2, 1)), "policy_info/states": np.ones((2, 3))}
    assert_loads_as(file, [steps_of(rows)])


@pytest.mark.parametrize(
    ("name", "array", "cause"),
    [
        ("actions", None, "no actions"),
        ("rewards", np.ones(4), "rewards should have 5 rows"),
        ("obs/object", np.ones((4, 4)), "obs/object should have 5 rows"),
        ("next_obs/object", np.ones((6, 4)), "next_obs/object should have 5 rows"),
    ],
)
def test_an_inconsistent_demonstration_is_named(file, name, array, cause):
    write(file)
    change(file, {f"demo_10/{name}": array})
    message = refusal(file)
    assert "lift.hdf5" in message and cause in message and "episode demo_10" in message


def test_damaged_images_are_met_only_if_they_are_wanted(file):
    episodes = write(file)
    with h5py.File(file, "a") as root:
        root["data/demo_1/obs/agentview_image"].id.write_direct_chunk((0, 0, 0, 0), b"no gzip")
    assert "'observation/agentview_image', in episode demo_1 " in refusal(file)
    kept = episodes[:1] + episodes[2:]
    assert_loads_as(file, kept, where=lambda episode: len(episode.action) != 5)
    assert len(loaded_episodes(file, fields=["observation/object"])) == 5


def test_a_demonstration_may_not_lie_in_another_file(file, tmp_path):
    write(file)
    write(tmp_path / "other.hdf5")
    change(file, {"demo_1": h5py.ExternalLink("other.hdf5", "data/demo_1")})
    assert "data/demo_1 refers to another file" in refusal(file)
