"""Tests loading datasets that Minari wrote."""

import dataclasses
import json
import os
import shutil

import h5py
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage

from replay_tf import GymnasiumWriter, Mixture, ReplayBuffer, gymnasium_spec, load_dataset
from replay_tf.formats import minari, minari_hdf5, reader
from tests.formats.parts import cut_short, picture, refusal, text, trajectories, warnings_in
from tests.helpers import assert_same, blank_like, everything, mapped

FORMATS = ["hdf5", "arrow"]
OBSERVED = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    parts=spaces.Tuple([spaces.Discrete(99), spaces.Box(-1, 1, (2, 3), np.float64)]),
    switches=spaces.MultiBinary(3),
    mission=spaces.Text(20),
)
ACTED = spaces.Dict(move=spaces.MultiDiscrete([99, 99]), say=spaces.Text(9))
# Each episode's actions, and whether it terminated and was truncated.
ENDS = [(3, True, False), (1, False, True), (1, True, False), (2, True, True), (2, False, False)]


def write(folder, data_format, episodes, observed=OBSERVED, acted=ACTED):
    folder.mkdir(parents=True, exist_ok=True)
    storage = MinariStorage.new(folder / "data", observed, acted, data_format=data_format)
    storage.update_episodes(episodes)
    return storage


def recorded(first, actions, terminated, truncated):
    times = np.arange(first, first + actions + 1)
    return EpisodeBuffer(
        observations={
            "camera": [picture(time) for time in times],
            "parts": (times, np.stack([picture(time, (2, 3)) / 256 for time in times])),
            "switches": np.stack([picture(time, 3) % 2 for time in times]).astype(np.int8),
            "mission": [f"go{time}" for time in times],
        },
        actions={"move": np.stack([times[1:]] * 2, 1), "say": ["hi"] * actions},
        rewards=list(times[1:] / 2),
        terminations=[False] * (actions - 1) + [terminated],
        truncations=[False] * (actions - 1) + [truncated],
        infos={"won": list(times % 2 == 0), "arm": {"pose": np.ones((len(times), 2, 2)) * first}},
    )


def counting(infos):
    """Returns an episode of two actions, in Discrete spaces."""
    flags = {"terminations": [False, True], "truncations": [False, False]}
    return EpisodeBuffer(
        observations=[1, 2, 3], actions=[4, 5], rewards=[1, 2], infos=infos, **flags
    )


def write_counting(folder, data_format, *infos):
    return write(folder, data_format, map(counting, infos), spaces.Discrete(9), spaces.Discrete(9))


@pytest.fixture(scope="module", params=FORMATS)
def dataset(request, tmp_path_factory):
    """Returns a dataset's folder, and the steps that it should load as."""
    folder = tmp_path_factory.mktemp("minari") / "robots" / "lift-v0"
    episodes = [recorded(10 * number, *end) for number, end in enumerate(ENDS)]
    storage = write(folder, request.param, episodes)

    def steps(episode, read):
        seen = {**episode.observations, "camera": read["observations"]["camera"]}
        seen["mission"] = text([one.encode() for one in seen["mission"]])
        acted = {**episode.actions, "say": text([b"hi"] * len(episode))}
        infos = {**episode.infos, "won": np.array(episode.infos["won"])}
        for time in range(len(episode) + 1):
            now, info = (mapped(lambda leaf, t=time: leaf[t, ...], x) for x in (seen, infos))
            if time < len(episode):
                action = mapped(lambda leaf, t=time: leaf[t, ...], acted)
                yield now, action, info, episode.rewards[time], not episode.terminations[time]
            else:
                yield now, mapped(blank_like, action), info, 0, 1

    read = storage.get_episodes(range(len(ENDS)))
    return folder, trajectories([list(steps(*pair)) for pair in zip(episodes, read)])


@pytest.mark.parametrize("block_bytes", [reader.BLOCK_BYTES, 1])
def test_it_loads_every_kind_of_space(dataset, monkeypatch, caplog, block_bytes):
    monkeypatch.setattr(reader, "BLOCK_BYTES", block_bytes)
    monkeypatch.setattr(minari_hdf5, "_EPISODES_PER_OPENING", 2)
    buffer = load_dataset(dataset[0])
    assert_same(everything(buffer), dataset[1])
    assert buffer.capacity == 14 and not warnings_in(caplog)


@pytest.mark.parametrize("level", ["../..", "data", "data/metadata.json"])
def test_any_level_of_the_folder_will_do(dataset, level):
    assert len(load_dataset(dataset[0] / level)) == 14


def test_it_loads_under_a_scheme(dataset):
    for file in dataset[0].rglob("*.*"):
        tf.io.gfile.makedirs(f"ram:/{file.parent}")
        tf.io.gfile.copy(str(file), f"ram:/{file}")
    assert_same(everything(load_dataset(f"ram:/{dataset[0]}")), dataset[1])


def test_fields_keep_their_paths_and_the_others_are_not_decoded(dataset, monkeypatch):
    monkeypatch.setattr(minari, "decode_images", None)
    got = everything(load_dataset(dataset[0], fields=["observation/parts/1"]))
    assert_same(got.observation, {"parts": ((), dataset[1].observation["parts"][1])})
    assert got.action == got.policy_info == ()


def test_it_mixes_with_what_a_gymnasium_writer_adds(dataset):
    online = ReplayBuffer(gymnasium_spec(OBSERVED, ACTED), 9)
    GymnasiumWriter(online).reset(OBSERVED.sample())
    offline = load_dataset(dataset[0], fields=["observation", "action"])
    assert tuple(offline.data_spec) == tuple(online.data_spec)
    assert len(Mixture([offline, online], [1, 0]).sample(3)[1].keys) == 3


@pytest.mark.parametrize("data_format", FORMATS)
def test_infos_that_differ_between_episodes_are_widened_or_skipped(tmp_path, caplog, data_format):
    first = {"cost": [0, 0, 0], "gone": [1, 2, 3], "grows": np.ones((3, 1)), "say": [*"abc"]}
    second = {"cost": [0, 0.5, 1], "late": [1, 2, 3], "grows": np.ones((3, 2)), "say": [*"def"]}
    write_counting(tmp_path, data_format, first, second)
    infos = everything(load_dataset(tmp_path)).policy_info
    said = text([letter.encode() for letter in "abcdef"])
    assert_same(infos, {"cost": np.array([0, 0, 0, 0, 0.5, 1]), "say": said})
    (warning,) = warnings_in(caplog)
    assert all(f"'policy_info/{name}'" in warning for name in ("gone", "grows", "late"))


def test_hdf5_may_lack_the_final_info_or_every_action(tmp_path):
    write_counting(tmp_path, "hdf5", {"cost": [7, 8]}, {"cost": [9, 9]})
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        for name in "observations actions rewards terminations truncations infos/cost".split():
            file["episode_1"][name].resize(name == "observations", axis=0)
    got = everything(load_dataset(tmp_path))
    assert got.policy_info["cost"].tolist() == [7, 8, 0, 0]
    assert (got.step_type.tolist(), got.discount.tolist()) == ([0, 1, 2, 2], [1, 0, 1, 1])


@pytest.mark.parametrize(
    ("data_format", "name", "damage", "cause"),
    [
        ("hdf5", "main_data.hdf5", cut_short, "damaged"),
        ("hdf5", "main_data.hdf5", os.remove, "missing"),
        ("hdf5", "metadata.json", os.remove, "missing"),
        ("arrow", "metadata.json", cut_short, "not valid JSON"),
        ("arrow", "1/part-0.arrow", cut_short, "damaged"),
        ("arrow", "1/part-0.arrow", lambda file: shutil.rmtree(file.parent), "missing"),
        ("arrow", "0/part-0.arrow", lambda file: shutil.rmtree(file.parent), "missing"),
    ],
)
def test_damage_gets_one_line_with_the_file_and_the_cause(
    tmp_path, data_format, name, damage, cause
):
    write_counting(tmp_path, data_format, {}, {})
    damage(tmp_path / "data" / name)
    line = refusal(tmp_path)
    assert line.startswith(f"{tmp_path / 'data' / name}: ") and cause in line


def test_an_episode_with_too_many_observations_is_not_cut_short(tmp_path):
    write_counting(tmp_path, "hdf5", {})
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        file["episode_0/observations"].resize(4, axis=0)
    assert "more steps of observation than of rewards" in refusal(tmp_path)


def test_rewards_may_be_vectors(tmp_path):
    episode = dataclasses.replace(counting({}), rewards=[np.array([1, 2]), np.array([3, 4])])
    write(tmp_path, "hdf5", [episode], spaces.Discrete(9), spaces.Discrete(9))
    assert_same(everything(load_dataset(tmp_path)).reward, np.float32([[1, 2], [3, 4], [0, 0]]))


@pytest.mark.parametrize("streams", [1, 2])
@pytest.mark.parametrize("total", [-5, 1, 10**13])
def test_a_wrong_total_loses_no_step(tmp_path, total, streams):
    write_counting(tmp_path, "hdf5", {}, {})
    file = tmp_path / "data/metadata.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"total_steps": total}))
    assert len(load_dataset(tmp_path, num_streams=streams)) == 6


def test_the_environment_is_never_made(tmp_path, marker):
    write_counting(tmp_path / "set", "hdf5", {})
    file = tmp_path / "set/data/metadata.json"
    metadata = json.loads(file.read_text())
    metadata["env_spec"] = json.dumps({"id": "Marker-v0", "entry_point": f"{marker}:Marker"})
    file.write_text(json.dumps(metadata))
    assert len(load_dataset(file)) == 3
    del metadata["action_space"]
    file.write_text(json.dumps(metadata))
    assert "lacks the observation_space or the action_space" in refusal(file)
