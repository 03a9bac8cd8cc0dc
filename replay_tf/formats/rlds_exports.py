"""Reads the RLDS datasets that `export_dataset` wrote."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.formats.decoding import PLAIN, Feature
from replay_tf.formats.images import as_pixels
from replay_tf.formats.reader import Column, Episode, by_path, is_under
from replay_tf.formats.rlds_metadata import Manifest, Shards
from replay_tf.formats.rlds_records import RecordReader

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
            yield Episode(record.file, record.number, columns, continues)

    def log_notes(self) -> None:
        if self._losing_frames:
            logger.warning(
                "%d of the dataset's episodes begin with stacks that show frames of evicted steps. "
                "With history= those frames become padding; load without it to keep them.",
                len(self._losing_frames),
            )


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
