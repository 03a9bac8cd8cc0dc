"""Tests loading datasets that Minari wrote."""

import dataclasses
import io
import json
import os
import shutil

import h5py
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from PIL import Image

from replay_tf import (
    GymnasiumWriter,
    Mixture,
    NStep,
    ReplayBuffer,
    export_dataset,
    gymnasium_spec,
    load_dataset,
)
from replay_tf.formats import hdf5, minari, reader
from tests.formats.parts import (
    cut_short,
    exported_files,
    picture,
    refusal,
    text,
    trajectories,
    warnings_in,
)
from tests.formats.rlds_files import image_file
from tests.helpers import assert_same, blank_like, everything, mapped

FORMATS = ["hdf5", "arrow", "parquet"]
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
    monkeypatch.setattr(hdf5, "_EPISODES_PER_OPENING", 2)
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
    monkeypatch.setattr(minari, "read_images", None)
    got = everything(load_dataset(dataset[0], fields=["observation/parts/1"]))
    assert_same(got.observation, {"parts": ((), dataset[1].observation["parts"][1])})
    assert got.action == got.policy_info == ()


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({"split": "train[1:3]"}, slice(4, 8)),
        ({"split": "train[80%:]"}, slice(11, 14)),
        ({"where": lambda episode: episode.observation["parts"][0][0] == 30}, slice(8, 11)),
        ({"split": "train[1:]", "where": lambda episode: len(episode.reward) > 2}, slice(8, 14)),
    ],
)
def test_only_the_images_of_the_chosen_episodes_are_read(dataset, monkeypatch, arguments, kept):
    def count_images(values, spec):
        counts.append(len(values) * (spec.shape == OBSERVED["camera"].shape))
        return decode(values, spec)

    counts, decode = [], minari._decode
    monkeypatch.setattr(minari, "_decode", count_images)
    got = everything(load_dataset(dataset[0], **arguments))
    assert_same(got, mapped(lambda leaf: leaf[kept], dataset[1]))
    assert sum(counts) == len(got.reward)


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("shape", [(32, 40, 3), (32, 40)])
def test_jpegs_keep_their_bytes_and_have_minari_s_pixels(tmp_path, data_format, shape):
    episode = dataclasses.replace(counting({}), observations=[picture(n, shape) for n in range(3)])
    camera = spaces.Box(0, 255, shape, np.uint8)
    storage = write(tmp_path / "set", data_format, [episode], camera, spaces.Discrete(9))
    (read,) = storage.get_episodes([0])
    export_dataset(load_dataset(tmp_path / "set"), tmp_path / "out")
    files = [image_file(number, shape) for number in range(3)]
    assert exported_files(tmp_path / "out", "steps/observation") == files
    for name, images in [("set", "encoded"), ("set", "decoded"), ("out", "encoded")]:
        got = everything(load_dataset(tmp_path / name, images=images))
        assert_same(got.observation, read["observations"])


def test_vectors_and_actions_that_became_jpegs_are_decoded(tmp_path):
    def decoded(number, shape):
        return np.asarray(Image.open(io.BytesIO(image_file(number, shape)))).reshape(shape)

    drawings = [picture(number) for number in range(2)]
    episode = dataclasses.replace(counting({}), actions=drawings)
    write(tmp_path, "hdf5", [episode], spaces.Box(0, 255, (128,), np.uint8), OBSERVED["camera"])
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:  # As only Minari 0.5.3 does.
        del file["episode_0/observations"]
        vectors = file.create_dataset("episode_0/observations", (3,), h5py.vlen_dtype(np.uint8))
        for number in range(3):
            vectors[number] = np.frombuffer(image_file(number, (128,)), np.uint8)
    got = everything(load_dataset(tmp_path))
    assert_same(got.observation, np.stack([decoded(number, (128,)) for number in range(3)]))
    actions = [decoded(number, (32, 32, 3)) for number in range(2)]
    assert_same(got.action, np.stack([*actions, blank_like(actions[0])]))


@pytest.mark.parametrize("data_format", FORMATS)
def test_a_jpeg_of_another_size_is_refused(tmp_path, data_format):
    episodes = [
        dataclasses.replace(counting({}), observations=[picture(0, shape)] * 3)
        for shape in [(32, 32, 3), (16, 64, 3)]
    ]
    write(tmp_path, data_format, episodes, OBSERVED["camera"], spaces.Discrete(9))
    line = refusal(tmp_path, images="decoded")
    assert "at 'observation', in episode 1" in line and "claims 16 by 64 pixels" in line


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


@pytest.mark.parametrize("data_format", FORMATS)
@pytest.mark.parametrize("streams", [1, 2])
def test_an_episode_without_its_final_observation_ends_with_a_cut(tmp_path, data_format, streams):
    whole = counting({"cost": [7, 8, 9]})
    terminated = dataclasses.replace(whole, observations=[1, 2], infos={"cost": [7, 8]})
    truncated = dataclasses.replace(terminated, terminations=[False] * 2, truncations=[False, True])
    episodes = [terminated, truncated, whole]
    write(tmp_path, data_format, episodes, spaces.Discrete(9), spaces.Discrete(9))
    buffer = load_dataset(tmp_path, num_streams=streams)
    order = [0, 1, 2, 3, 4, 5, 6] if streams == 1 else [0, 1, 5, 6, 2, 3, 4]
    got = mapped(lambda leaf: leaf[order].tolist(), everything(buffer))
    assert got.step_type == [0, 1, 0, 1, 0, 1, 2]
    assert got.observation == [1, 2, 1, 2, 1, 2, 3]
    assert got.action == [4, 5, 4, 5, 4, 5, 0]
    assert got.policy_info["cost"] == [7, 8, 7, 8, 7, 8, 9]
    assert got.reward == [1, 2, 1, 2, 1, 2, 0]
    assert got.discount == [1, 0, 1, 1, 1, 0, 1]
    transitions = everything(buffer, NStep(1, 1.0))
    goes_on = transitions.next_time_step.discount != 0
    assert transitions.next_time_step.observation[goes_on].tolist() == [2, 2, 2]


def test_one_part_of_the_final_observation_is_not_enough(tmp_path):
    episode = recorded(0, 3, False, True)
    episode.observations["camera"].pop()
    write(tmp_path, "hdf5", [episode])
    for fields in (None, ["observation/mission"]):
        got = everything(load_dataset(tmp_path, fields=fields))
        assert got.observation["mission"].tolist() == [b"go0", b"go1", b"go2"]
        assert got.step_type.tolist() == [0, 1, 1]


def test_the_infos_that_minari_wrote_before_0_5_2_load(tmp_path, monkeypatch):
    def field_with_a_byte_for_each_axis(name, kind, metadata=None):
        if metadata:
            metadata = {"shape": bytes(int(size) for size in metadata["shape"].split(",") if size)}
        return field(name, kind, metadata=metadata)

    field = pa.field
    monkeypatch.setattr(pa, "field", field_with_a_byte_for_each_axis)
    shapes = [(), (1,), (2, 3), (49,), (50, 44), (255,)]  # The bytes 44, 49 and 50 read as ",12".
    infos = {str(shape): picture(0, (3, *shape)) / 7 for shape in shapes}
    write_counting(tmp_path, "arrow", infos)
    assert_same(everything(load_dataset(tmp_path)).policy_info, infos)


@pytest.mark.parametrize("data_format", ["arrow", "parquet"])
def test_infos_that_were_lists_are_arrays_or_are_skipped_for_a_true_reason(
    tmp_path, caplog, data_format
):
    lists = {"pair": [[1, 2], [3, 4], [5, 6.5]], "grid": [[[1], [2]]] * 3, "words": [[*"ab"]] * 3}
    others = {"ragged": [[1], [1, 2], [3]], "gap": [[1], None, [3]], "records": [[{"a": 1}]] * 3}
    write_counting(tmp_path, data_format, lists | others)
    got = everything(load_dataset(tmp_path)).policy_info
    expected = {name: np.array(values) for name, values in lists.items()}
    assert_same(got, expected | {"words": text([[b"a", b"b"]] * 3)})
    (warning,) = warnings_in(caplog)
    assert "'policy_info/ragged' (not every step has it in one shape)" in warning
    assert "'policy_info/gap' (not every step has it in one shape)" in warning
    assert "'policy_info/records' (it is neither numbers nor text)" in warning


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
        ("arrow", "1/part-0.arrow", cut_short, "damaged, in episode 1"),
        ("parquet", "1/part-0.parquet", cut_short, "damaged, in episode 1"),
        ("arrow", "1/metadata.json", lambda file: file.write_text("[]"), "in episode 1"),
        ("arrow", "1/part-0.arrow", lambda file: shutil.rmtree(file.parent), "missing, in episode"),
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


@pytest.mark.parametrize(
    ("name", "length", "cause"),
    [
        ("episode_1/observations", 4, "more steps of observation than of rewards"),
        ("episode_1/observations", 1, "fewer steps of observation than of rewards"),
        ("episode_1/actions", 1, "fewer steps of action than of rewards"),
        ("episode_1/terminations", None, "terminations"),
        ("episode_1", None, "episode_1"),
    ],
)
def test_an_error_names_the_episode_and_spares_the_others(tmp_path, name, length, cause):
    write_counting(tmp_path, "hdf5", {}, {})
    with h5py.File(tmp_path / "data/main_data.hdf5", "a") as file:
        if length is None:
            del file[name]
        else:
            file[name].resize(length, axis=0)
    line = refusal(tmp_path)
    assert line.startswith(f"{tmp_path}/data/main_data.hdf5: ")
    assert "in episode 1" in line and cause in line
    assert len(load_dataset(tmp_path, split="train[:1]")) == 3


@pytest.mark.parametrize("way", ["episode", "array", "soft link", "storage"])
def test_hdf5_may_not_lead_to_another_file(tmp_path, way):
    write_counting(tmp_path / "set", "hdf5", {})
    other = str(shutil.copy(tmp_path / "set/data/main_data.hdf5", tmp_path / "other"))
    name = "episode_0" if way == "episode" else "episode_0/actions"
    with h5py.File(tmp_path / "set/data/main_data.hdf5", "a") as file:
        del file[name]
        if way == "storage":
            file.create_dataset(name, (2,), np.int64, external=other)
        elif way == "soft link":
            file["elsewhere"] = h5py.ExternalLink(other, name)
            file[name] = h5py.SoftLink("/elsewhere")
        else:
            file[name] = h5py.ExternalLink(other, name)
    assert "another file" in refusal(tmp_path / "set")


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
