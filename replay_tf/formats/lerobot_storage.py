"""Finds an episode's rows and frames in a LeRobot dataset's files, and keeps those open."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from replay_tf.core import paths
from replay_tf.formats.errors import dataset_error, parsing
from replay_tf.formats.git_lfs import require_downloaded
from replay_tf.formats.lerobot_metadata import EpisodeRecord, Metadata
from replay_tf.formats.parquet import ParquetFile

if TYPE_CHECKING:
    from replay_tf.formats.video import Video


class Storage:
    """The files that one pass over the episodes has open: a data file, and a video per camera."""

    def __init__(self, metadata: Metadata, batch_size: int) -> None:
        self._metadata = metadata
        self._batch_size = batch_size
        self._table: ParquetFile | None = None
        self._videos: dict[str, Video] = {}
        self._rows_in: dict[str, dict[int, range]] = {}  # By file, and then by episode.

    def close(self) -> None:
        if self._table:
            self._table.close()
        for video in self._videos.values():
            video.close()

    def rows(self, episode: EpisodeRecord) -> tuple[ParquetFile, range]:
        """Returns the file that holds an episode's rows, and their numbers in it."""
        if self._metadata.shares_files:
            file, rows = self._search(episode)
        else:
            file = episode.data_file
            rows = range(self._open(file, episode).num_rows)
        if len(rows) != episode.length:
            cause = f"it has {len(rows)} rows where the metadata says {episode.length}"
            raise dataset_error(file, cause, episode.number)
        return self._open(file, episode), rows

    def frames(self, episode: EpisodeRecord, camera: str, rows: range) -> np.ndarray:
        """Returns a camera's frames for some of an episode's rows, which count from 0."""
        from replay_tf.formats.video import Video  # Only a dataset with videos needs PyAV.

        if camera not in episode.clips:
            raise dataset_error(self._metadata.file, f"{camera!r} has no video", episode.number)
        file, start, stop = episode.clips[camera]
        with parsing(file, episode=episode.number):
            video = self._videos.get(camera)
            if video is None or video.file != file:
                if video:
                    self._videos.pop(camera).close()
                require_downloaded(file, episode.number)
                video = self._videos[camera] = Video(file, self._metadata.video_shapes[camera])
            frames = video.frames_between(start, stop)
            if len(frames) < episode.length:
                cause = f"it has only {len(frames)} frames for {episode.length} rows"
                raise dataset_error(file, cause, episode.number)
            return video.read(frames[: episode.length], slice(rows.start, rows.stop))

    def _search(self, episode: EpisodeRecord) -> tuple[str, range]:
        """Looks for the rows with an episode's index.

        LeRobot finds them so too. It makes no use of the file that a record names, and some of its
        tools have written a wrong one.
        """
        for file in self._candidates(episode):
            if file not in self._rows_in:
                with parsing(file, episode=episode.number):
                    indices = self._open(file, episode).read_all("episode_index").to_numpy()
                edges = np.flatnonzero(np.diff(indices, prepend=-1, append=-1)).tolist()
                runs = itertools.starmap(range, itertools.pairwise(edges))
                self._rows_in[file] = {int(indices[run.start]): run for run in runs}
            if episode.number in self._rows_in[file]:
                return file, self._rows_in[file][episode.number]
        require_downloaded(episode.data_file, episode.number)
        raise dataset_error(episode.data_file, "the rows are missing", episode.number)

    def _candidates(self, episode: EpisodeRecord) -> Iterator[str]:
        if episode.data_file in self._rows_in or paths.is_file(episode.data_file):
            yield episode.data_file
        yield from self._metadata.data_files

    def _open(self, file: str, episode: EpisodeRecord) -> ParquetFile:
        if self._table is None or self._table.file != file:
            if self._table:
                self._table.close()
            require_downloaded(file, episode.number)
            with parsing(file, episode=episode.number):
                self._table = ParquetFile(file, self._batch_size)
        return self._table
