"""Reads the RLDS datasets that `export_dataset` wrote."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from replay_tf.core.codecs.jpeg.files import is_jpeg
from replay_tf.core.errors import logger
from replay_tf.formats.decoding import IMAGE, PLAIN, Feature
from replay_tf.formats.images import as_pixels
from replay_tf.formats.reader import Column, Episode, LazyColumn, Values, by_path, is_under
from replay_tf.formats.rlds_metadata import Manifest, Shards
from replay_tf.formats.rlds_records import Record, RecordReader

_MIN_SHARED_FRAME_BYTES = 128


class ExportReader(RecordReader):
    """Reads what `export_dataset` wrote, which has every leaf as the buffer had it.

    A buffer with `history` exports whole stacks. They become single frames again if the new buffer
    has the same history.
    """

    def __init__(
        self, shards: Shards, steps: dict, manifest: Manifest, history: int | None
    ) -> None:
        stored = by_path({"steps": steps})
        self._continued = set(manifest.continued)
        self._unstacked_paths = set()
        self._losing_frames: set[int] = set()  # These episodes begin with older frames.
        self.frames = frames = manifest.layout.frames_argument()
        features = {}
        specs = []
        for leaf in manifest.layout.leaves:
            spec = leaf.sampled_spec
            # An empty leaf is not written, so it is read from a key that no record has.
            empty = Feature(f"steps/?{leaf.path}", spec.shape, spec.dtype, PLAIN, values_per_step=0)
            feature = stored[manifest.keys[leaf.path]] if spec.nbytes else empty
            if feature.encoding == IMAGE and feature.shape == (*spec.shape, 1):
                feature = dataclasses.replace(feature, shape=spec.shape)  # TFDS needed channels.
            if feature.spec != spec:
                raise ValueError(f"{leaf.path} is {feature.spec}, not {spec}")
            like_pillow = leaf.path in manifest.like_pillow
            features[leaf.path] = dataclasses.replace(feature, like_pillow=like_pillow)
            if leaf.history and leaf.history == history:
                self._unstacked_paths.add(leaf.path)
                spec = leaf.spec
            elif leaf.history and not spec.is_string:
                frames[leaf.path] = -1 if leaf.spec.nbytes >= _MIN_SHARED_FRAME_BYTES else None
            if history and is_under(leaf.path, "observation"):
                frames[leaf.path] = None
            specs.append(spec)
        self.spec = manifest.layout.nest.pack(specs)
        super().__init__(shards, steps, features)

    def episodes(self, split: str, numbers: range, paths: Collection[str]) -> Iterator[Episode]:
        unstacked = self._unstacked_paths.intersection(paths)
        for record, columns in self.records(split, numbers, paths, ["step_type"]):
            continues = record.number in self._continued and record.number > numbers.start
            report = functools.partial(self._losing_frames.add, record.number)
            for path in unstacked:
                columns[path] = _NewestFrames(columns[path], None if continues else report)
            episode = Episode(record.file, record.number, columns, continues)
            yield from _split_at(episode, self._changes_of_file_type(record, paths))

    def _changes_of_file_type(self, record: Record, paths: Collection[str]) -> list[int]:
        """Returns the steps at which a leaf's files become JPEGs, or cease to be.

        A block of steps keeps its JPEGs only if it has no other files.
        """
        changes = np.zeros(record.num_steps, bool)
        for path in set(paths).intersection(self.images):
            files = record.values[self._features[path].key]
            are_jpegs = np.fromiter(map(is_jpeg, files), bool).reshape(record.num_steps, -1)
            changes[1:] |= np.diff(are_jpegs.all(axis=1))
        return np.flatnonzero(changes).tolist()

    def log_notes(self) -> None:
        if self._losing_frames:
            logger.warning(
                "%d of the dataset's episodes begin with stacks that show frames of evicted steps. "
                "With history= those frames become padding; load without it to keep them.",
                len(self._losing_frames),
            )


def _split_at(episode: Episode, starts: list[int]) -> Iterator[Episode]:
    """Yields an episode in parts, of which all but the first begin at one of these steps."""

    def read(column: Column, steps: np.ndarray) -> Values:
        return column[steps[0] : steps[-1] + 1]

    if not starts:
        yield episode
        return
    for steps in np.split(np.arange(episode.num_steps), starts):
        leaves: dict[str, Column] = {
            path: LazyColumn(steps, functools.partial(read, column))
            for path, column in episode.leaves.items()
        }
        leaves["step_type"] = read(episode.leaves["step_type"], steps)
        yield episode._replace(leaves=leaves, continues=episode.continues or bool(steps[0]))


class _NewestFrames:
    """A `Column` of the newest frame of each stack. It reports a first stack that has others."""

    def __init__(self, stacks: Column, report_older_frames: Callable[[], None] | None) -> None:
        self._stacks = stacks
        self._report_older_frames = report_older_frames

    def __len__(self) -> int:
        return len(self._stacks)

    def __getitem__(self, steps: slice, /) -> np.ndarray:
        stacks = as_pixels(self._stacks[steps])
        if self._report_older_frames and not steps.start and stacks[0, ..., :-1].any():
            self._report_older_frames()
        return stacks[..., -1]
