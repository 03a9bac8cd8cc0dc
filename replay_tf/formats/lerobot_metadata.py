"""Reads a LeRobot dataset's `meta` folder: its features, its tasks, and where each episode is."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Collection
from typing import NamedTuple

from replay_tf.core import paths
from replay_tf.formats.errors import dataset_error, parsing, read_json
from replay_tf.formats.git_lfs import require_downloaded
from replay_tf.formats.parquet import ParquetFile
from replay_tf.formats.reader import DEFAULT_SPLIT

PANDAS_INDEX = "__index_level_0__"
_VERSIONS = "v2.0", "v2.1", "v3.0"
_MAX_CHANNELS = 4
# Python's templates could also look up attributes, or pad a number to any width.
_TEMPLATE = re.compile(r"([^{}]|\{\w+(:0?\d{1,2}d)?\})*")


class Clip(NamedTuple):
    """The part of a video file that shows one episode, in seconds."""

    file: str
    start: float = -math.inf
    stop: float = math.inf


class EpisodeRecord(NamedTuple):
    number: int  # Its episode_index.
    length: int
    data_file: str
    clips: dict[str, Clip]  # By the name of the feature.


class Metadata:
    """What the dataset in a folder says of itself.

    Attributes:
        file: The path of info.json.
        shares_files: Whether a file holds many episodes, as it does from v3 on.
        features: Each feature's entry in info.json, by its name.
        video_shapes: The (height, width, 3) of each feature that is kept as video.
        tasks: The text of each task, by its index.
        episodes: All episodes, in the order of their indices.
        splits: The episodes of each split.
        total_episodes: The number that info.json gives, which may be out of date.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.file = paths.join(folder, "meta", "info.json")
        require_downloaded(self.file)
        with parsing(self.file, "it does not describe a LeRobot dataset"):
            self._info = read_json(self.file)
            version = self._info["codebase_version"]
            if version not in _VERSIONS:
                known = ", ".join(_VERSIONS)
                raise dataset_error(self.file, f"it is LeRobot {version}; only {known} can be read")
            self.shares_files = version == "v3.0"
            self.features: dict[str, dict] = self._info["features"]
            self.video_shapes = {
                name: _video_shape(feature)
                for name, feature in self.features.items()
                if feature["dtype"] == "video"
            }
            self.total_episodes = int(self._info.get("total_episodes", 0))
            self.tasks = self._read_tasks()
            self.episodes = sorted(self._read_episodes(), key=lambda episode: episode.number)
            self.splits = self._read_splits()

    @functools.cached_property
    def data_files(self) -> list[str]:
        """The data files that are there, whether or not an episode's record names them."""
        return _parquet_files(paths.join(self._folder, "data"))

    def _read_tasks(self) -> dict[int, bytes]:
        name = "tasks.parquet" if self.shares_files else "tasks.jsonl"
        file = paths.join(self._folder, "meta", name)
        with parsing(file):
            # The text is the index of a pandas table, which not every version has given a name.
            return {
                row["task_index"]: (row["task"] if "task" in row else row[PANDAS_INDEX]).encode()
                for row in _read_rows(file)
            }

    def _read_episodes(self) -> list[EpisodeRecord]:
        meta = paths.join(self._folder, "meta")
        if not self.shares_files:
            files = [paths.join(meta, "episodes.jsonl")]
        elif not (files := _parquet_files(paths.join(meta, "episodes"))):
            raise dataset_error(paths.join(meta, "episodes"), "its files are missing")
        parse = self._parse_v3 if self.shares_files else self._parse_v2
        episodes: list[EpisodeRecord] = []
        for file in files:
            with parsing(file, "it does not fit info.json"):
                episodes += map(parse, _read_rows(file))
        return episodes

    def _parse_v2(self, row: dict) -> EpisodeRecord:
        index = row["episode_index"]
        place = {"episode_index": index, "episode_chunk": index // self._info["chunks_size"]}

        def locate(key: str, **values: str) -> str:
            template = self._info[key]
            file = self._path(template, **place, **values)
            # Some of GR00T's templates name a chunk by the episode, though its folder is as usual.
            usual = template.replace("chunk-{episode_index", "chunk-{episode_chunk")
            if usual == template or paths.is_file(file):
                return file
            return self._path(usual, **place, **values)

        clips = {name: Clip(locate("video_path", video_key=name)) for name in self.video_shapes}
        return EpisodeRecord(index, row["length"], locate("data_path"), clips)

    def _parse_v3(self, row: dict) -> EpisodeRecord:
        def place(prefix: str) -> dict[str, int]:
            return {key: int(row[f"{prefix}/{key}"]) for key in ("chunk_index", "file_index")}

        clips = {
            name: Clip(
                self._path(self._info["video_path"], video_key=name, **place(f"videos/{name}")),
                float(row[f"videos/{name}/from_timestamp"]),
                float(row[f"videos/{name}/to_timestamp"]),
            )
            for name in self.video_shapes
            if row.get(f"videos/{name}/file_index") is not None
        }
        data_file = self._path(self._info["data_path"], **place("data"))
        return EpisodeRecord(row["episode_index"], row["length"], data_file, clips)

    def _path(self, template: str, **values: int | str) -> str:
        """Fills in one of info.json's templates, and refuses a path that leaves the dataset."""
        if not _TEMPLATE.fullmatch(template):
            raise dataset_error(self.file, f"the path {template!r} is not a plain template")
        path = template.format(**values)
        names = re.split(r"[/\\]", path)
        if ".." in names or not names[0] or ":" in names[0]:
            raise dataset_error(self.file, f"the path {path!r} leads outside the dataset")
        return paths.join(self._folder, path)

    def _read_splits(self) -> dict[str, list[EpisodeRecord]]:
        """Returns the splits that info.json gives as "start:stop", if it has more than one.

        LeRobot always writes "train" alone, and never reads it, so that one is often out of date.
        """
        spans = self._info.get("splits") or {}
        if len(spans) < 2:
            return {DEFAULT_SPLIT: self.episodes}
        indices = {name: range(*map(int, span.split(":"))) for name, span in spans.items()}
        return {
            name: [episode for episode in self.episodes if episode.number in indices[name]]
            for name in indices
        }


def path_of(name: str, names: Collection[str]) -> str:
    """Returns the path in a step of one of a dataset's features, which have these `names`.

    Dots become slashes, except after the name of another feature, since that is a leaf. So beside
    "observation.state", "observation.state.arm" becomes "observation/state.arm".
    """
    keys = name.split(".")
    for count in range(1, len(keys)):
        if ".".join(keys[:count]) in names:
            keys[count - 1 :] = [".".join(keys[count - 1 :])]
            break
    is_field = keys[0] in ("observation", "action")
    return "/".join(keys if is_field else ["policy_info", *keys])


def is_depth_map(feature: dict) -> bool:
    details = {**(feature.get("video_info") or {}), **(feature.get("info") or {})}
    return bool(details.get("is_depth_map") or details.get("video.is_depth_map"))


def _video_shape(feature: dict) -> tuple[int, int, int]:
    """Returns the shape of a video's frames, which info.json may give with the channels first."""
    measured = feature.get("info") or {}  # LeRobot took these from a file; the shape was typed.
    if "video.height" in measured and "video.width" in measured:
        return measured["video.height"], measured["video.width"], 3
    first, second, third = feature["shape"]
    return (first, second, 3) if third <= _MAX_CHANNELS else (second, third, 3)


def _parquet_files(folder: str) -> list[str]:
    """Returns the Parquet files in a folder's chunks, in order."""

    def children(parent: str) -> list[str]:
        names = paths.names_in(parent) if paths.is_folder(parent) else []
        return [paths.join(parent, name) for name in sorted(names) if not name.startswith(".")]

    files = (file for chunk in children(folder) for file in children(chunk))
    return [file for file in files if file.endswith(".parquet")]


def _read_rows(file: str) -> list[dict]:
    """Returns the rows of a JSON Lines or Parquet file, without the episodes' statistics."""
    require_downloaded(file)
    with parsing(file):
        if file.endswith(".jsonl"):
            lines = paths.read_bytes(file).splitlines()
            return [json.loads(line) for line in lines if line.strip()]
        with contextlib.closing(ParquetFile(file)) as table:
            names = [name for name in table.names if not name.startswith("stats/")]
            columns = [table.read_all(name).to_pylist() for name in names]
        return [dict(zip(names, values)) for values in zip(*columns)]
