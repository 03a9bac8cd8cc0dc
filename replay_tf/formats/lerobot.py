"""Reads LeRobot's datasets, which have rows in Parquet files and cameras in videos or in rows.

Versions 2.0, 2.1 and 3.0 load from the folder that holds `meta/info.json`.

| Feature | Becomes |
|---|---|
| `observation.images.top` | `observation/images/top` |
| `observation.state`, `action` | `observation/state`, `action` |
| `next.reward` | `reward` |
| `next.done` | a discount of 0, unless `next.truncated` is set too. It does not end an episode |
| the text of the row's task | `policy_info/task` |
| all others, and `next.done` | keys of `policy_info`, such as `policy_info/timestamp` |
| `observation.state.arm`, beside `observation.state` | `observation/state.arm` |
| `action.joints`, beside `action` | `policy_info/action.joints` |

- Every row is an action. No final observation is recorded, so each episode ends with a cut.
- Images are `[height, width, channels]`, and a feature of shape `[1]` is a scalar. Other shapes
  and dtypes are those in the Parquet files, whatever `info.json` says.
- Row i has frame i of its episode's video, whatever the timestamps. Videos must be MP4. PyAV
  decodes them to RGB on all cores, and only for the episodes that are loaded.
- A video that is short, cut off or cannot be decoded raises `DatasetError`. Changed bytes rarely
  still decode with AV1, but usually do with HEVC.
- Images in the Parquet files may be PNG, JPEG or TIFF, and have the pixels that Pillow gives.
- A camera without any video file, a video of depth, and a feature that varies in length or has
  nulls are skipped, with a warning.
- A partial download loads if it has all of `meta`, and whatever `split` and `fields` need.
- The split `train` has every episode, unless `info.json` lists several splits.
"""

import contextlib
import functools
from collections.abc import Collection, Iterator

import numpy as np

from replay_tf.core.errors import DatasetError, logger
from replay_tf.core.paths import is_file
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.action_rows import outcomes_of_rows, spec_of_rows
from replay_tf.formats.errors import SpecChanged, dataset_error, parsing
from replay_tf.formats.lerobot_images import image_files, image_spec, images_of
from replay_tf.formats.lerobot_metadata import (
    PANDAS_INDEX,
    EpisodeRecord,
    Metadata,
    is_depth_map,
    path_of,
)
from replay_tf.formats.lerobot_storage import Storage
from replay_tf.formats.parquet import ParquetFile, as_numpy
from replay_tf.formats.reader import (
    IRREGULAR,
    Column,
    Episode,
    LazyColumn,
    LeafSpec,
    Reader,
    Values,
    common_spec,
    steps_per_block,
)

_REWARD, _DONE, _TRUNCATED = "next.reward", "next.done", "next.truncated"
_TASK = "task"  # It is no column, but the text that goes with a row's task_index.


class LeRobotReader(Reader):
    """Reads the folder that holds a LeRobot dataset's `meta` and `data`.

    Other tools write these datasets too, and their info.json often has wrong dtypes and shapes. So
    the spec is taken from a first row. If a later one differs, the reader corrects its spec and
    raises `SpecChanged`.
    """

    def __init__(self, folder: str) -> None:
        self._metadata = metadata = Metadata(folder)
        self._features = metadata.features
        self.splits = {name: len(episodes) for name, episodes in metadata.splits.items()}
        # All of these are by the name of the feature.
        self._specs: dict[str, LeafSpec] = {
            **dict.fromkeys(self._features, "the data files lack it"),
            **self._specs_of_columns(),
            **{name: self._spec_of_video(name) for name in metadata.video_shapes},
            _TASK: ArraySpec((), bytes),
        }
        self._scalars = {name for name, spec in self._specs.items() if _is_number(spec)}
        if _REWARD in self._scalars:
            del self._specs[_REWARD]
        self._paths = {name: path_of(name, self._specs) for name in self._specs}
        self.images = [
            path for name, path in self._paths.items() if self._kind(name) in ("image", "video")
        ]
        self._update_spec()

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        specs = {
            name: spec
            for name, spec in self._specs.items()
            if self._paths[name] in paths and isinstance(spec, ArraySpec)
        }
        in_rows = [specs[name] for name in specs if self._kind(name) != "video" and name != _TASK]
        with contextlib.closing(Storage(self._metadata, steps_per_block(in_rows))) as storage:
            for number in numbers:
                record = self._metadata.splits[split][number]
                if record.length:
                    yield self._episode(storage, record, specs, needs_outcomes=bool(paths))

    def log_notes(self) -> None:
        listed, total = len(self._metadata.episodes), self._metadata.total_episodes
        if listed < total:
            message = "%s counts %d episodes, but the metadata lists only %d."
            logger.warning(message, self._metadata.file, total, listed)

    def _episode(
        self,
        storage: Storage,
        record: EpisodeRecord,
        specs: dict[str, ArraySpec],
        needs_outcomes: bool,
    ) -> Episode:
        table, rows = storage.rows(record)

        def scalars(name: str) -> np.ndarray:
            if not needs_outcomes or name not in self._scalars:
                return np.zeros(len(rows))
            return _read_scalars(table, name, rows)

        with parsing(table.file, episode=record.number):
            terminates = (scalars(_DONE) != 0) & (scalars(_TRUNCATED) == 0)
            outcomes = outcomes_of_rows(scalars(_REWARD), terminates, has_boundary=False)
        leaves: dict[str, Column] = {**outcomes}
        for name, spec in specs.items():
            if name == _TASK:
                column = LazyColumn(rows, functools.partial(self._read_tasks, table))
            elif self._kind(name) == "video":
                column = LazyColumn(
                    range(len(rows)), functools.partial(storage.frames, record, name)
                )
            elif self._kind(name) == "image":
                column = LazyColumn(rows, functools.partial(_read_images, table, name, spec))
            else:
                column = LazyColumn(rows, functools.partial(self._read_values, table, name, spec))
            leaves[self._paths[name]] = column
        return Episode(table.file, record.number, leaves)

    def _read_tasks(self, table: ParquetFile, rows: range) -> np.ndarray:
        indices = _read_scalars(table, "task_index", rows).tolist()
        if unknown := set(indices) - self._metadata.tasks.keys():
            raise ValueError(f"the metadata has no task {min(unknown)}")
        return np.array([self._metadata.tasks[index] for index in indices], object)

    def _read_values(
        self, table: ParquetFile, name: str, spec: ArraySpec, rows: range
    ) -> np.ndarray:
        values = self._values(table, name, rows)
        if values is not None and (values.shape[1:], values.dtype) == (spec.shape, spec.dtype):
            return values
        common = common_spec(spec, _spec_of(values))
        if values is not None and common == spec:
            return values.astype(spec.dtype)
        self._specs[name] = common
        self._update_spec()
        raise SpecChanged

    def _values(self, table: ParquetFile, name: str, rows: range) -> np.ndarray | None:
        """Returns rows of a column if they have one shape. As in LeRobot, [1] means a scalar."""
        values = as_numpy(table.read(name, rows))
        is_scalar = self._features.get(name, {}).get("shape") == [1]
        if values is not None and is_scalar and values.shape[1:] == (1,):
            return values[:, 0]
        return values

    def _specs_of_columns(self) -> dict[str, LeafSpec]:
        """Returns the specs of the first row that can be read: a download may be partial."""
        first_error = None
        with contextlib.closing(Storage(self._metadata, batch_size=1)) as storage:
            for record in (record for record in self._metadata.episodes if record.length):
                try:
                    table, rows = storage.rows(record)
                    with parsing(table.file, episode=record.number):
                        names = [name for name in table.names if name != PANDAS_INDEX]
                        return {name: self._spec_of_column(table, name, rows[:1]) for name in names}
                except DatasetError as error:
                    first_error = first_error or error
        raise first_error or dataset_error(self._metadata.file, "it holds no steps")

    def _spec_of_column(self, table: ParquetFile, name: str, rows: range) -> LeafSpec:
        if self._kind(name) == "image":
            return image_spec(*image_files(table.read(name, rows).to_pylist()))
        return _spec_of(self._values(table, name, rows))

    def _spec_of_video(self, name: str) -> LeafSpec:
        if is_depth_map(self._features[name]):
            return "it is a video of depth"
        clips = (record.clips[name] for record in self._metadata.episodes if name in record.clips)
        if not any(map(is_file, dict.fromkeys(clip.file for clip in clips))):
            return "it has no video files"
        with parsing(self._metadata.file, f"it gives {name!r} an impossible shape"):
            return ArraySpec(self._metadata.video_shapes[name], np.uint8)

    def _kind(self, name: str) -> str | None:
        """Returns the dtype that info.json gives a feature, which may be "image" or "video"."""
        return self._features.get(name, {}).get("dtype")

    def _update_spec(self) -> None:
        specs = {self._paths[name]: spec for name, spec in self._specs.items()}
        self.spec = spec_of_rows(self._metadata.file, specs)


def _read_scalars(table: ParquetFile, name: str, rows: range) -> np.ndarray:
    values = as_numpy(table.read(name, rows))
    if values is None or values.size != len(rows):
        raise ValueError(f"not every row has one number for {name!r}")
    return values.reshape(len(rows))


def _read_images(table: ParquetFile, name: str, spec: ArraySpec, rows: range) -> Values:
    return images_of(image_files(table.read(name, rows).to_pylist()), spec)


def _spec_of(values: np.ndarray | None) -> LeafSpec:
    return IRREGULAR if values is None else ArraySpec(values.shape[1:], values.dtype)


def _is_number(spec: LeafSpec) -> bool:
    return isinstance(spec, ArraySpec) and spec.shape in ((), (1,)) and not spec.is_string
