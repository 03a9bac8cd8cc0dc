"""Chooses a dataset's episodes by `split` and `where`, and gives each a stream."""

import itertools
from collections.abc import Callable, Collection, Generator, Iterator
from typing import Any

import numpy as np
from tqdm import tqdm

from replay_tf.core.errors import InvalidArgumentError, logger
from replay_tf.formats.columns import Source, read_column
from replay_tf.formats.fields import without_images
from replay_tf.formats.reader import DEFAULT_SPLIT, Episode, Leaves, Reader
from replay_tf.formats.splits import SplitSlice

Where = Callable[[Any], object]


class EpisodeChoice:
    """The episodes that the user wants, which can be counted and then read.

    An episode is known by its *position* among those of the slices. Both passes meet the episodes
    in the same order, so `where` is asked only in the first.
    """

    def __init__(
        self, reader: Reader, slices: list[SplitSlice], where: Where | None, num_streams: int
    ) -> None:
        self.has_filter = where is not None
        self._is_kept: dict[int, bool] = {}  # The answers of `where`, by position.
        self._reader = reader
        self._slices = slices
        self._where = where
        self._num_streams = num_streams
        self._lengths: list[int] | None = None

    @property
    def known_num_steps(self) -> int | None:
        """The number of steps, if the dataset's description gives it without a pass."""
        is_everything = self._slices == [SplitSlice(DEFAULT_SPLIT, None)] and not self.has_filter
        return self._reader.num_steps if is_everything else None

    def count_steps(self, progress: bool) -> list[int]:
        """Returns how many steps each stream will get, from a pass that decodes no image."""
        if self._lengths is None:
            streams = _Streams(self._num_streams, self._reader.num_streams)
            with tqdm(desc="counting", unit=" steps", leave=False, disable=not progress) as bar:
                if self._where is None:
                    for _, episode in self._read(()):
                        streams.place(episode)
                        bar.update(episode.num_steps)
                else:
                    self._ask(self._where, streams, bar)
            self._lengths = streams.lengths.tolist()
        return self._lengths

    def why_empty(self) -> str:
        """Says why no step was loaded."""
        if self._is_kept:
            return f"where= keeps none of its {len(self._is_kept):,} episodes"
        is_sliced = any(numbers is not None for _, numbers in self._slices)
        return "that slice of its episodes holds no steps" if is_sliced else "it holds no steps"

    def episodes(self, paths: Collection[str]) -> Generator[Episode, None, None]:
        """Yields each episode that is kept, in its stream. With a filter, count them first."""
        streams = _Streams(self._num_streams, self._reader.num_streams)
        for position, episode in self._read(paths):
            if self._is_kept.get(position, True):
                stream = streams.place(episode)
                yield episode if stream == episode.stream else episode._replace(stream=stream)

    def _ask(self, where: Where, streams: "_Streams", bar: tqdm) -> None:
        """Shows each episode to `where`, and places those that it keeps."""
        nest, sources = without_images(self._reader)
        for position, episode in self._read_whole(sources):
            if position not in self._is_kept:  # A pass starts again if the reader's spec changes.
                answer = where(nest.pack(episode.leaves.values()))
                self._is_kept[position] = _as_bool(answer)
            if self._is_kept[position]:
                streams.place(episode)
            bar.update(episode.num_steps)
        logger.info(
            "where= kept %d of %d episodes.", sum(self._is_kept.values()), len(self._is_kept)
        )

    def _read_whole(self, sources: list[Source]) -> Iterator[tuple[int, Episode]]:
        """Yields the episodes with these leaves as arrays, joining those that come in parts."""
        paths = [source.path for source in sources]
        unfinished: dict[int, tuple[int, Episode, list[Leaves]]] = {}  # By stream.

        def finish(stream: int) -> tuple[int, Episode]:
            position, first, parts = unfinished.pop(stream)
            if len(parts) == 1:
                return position, first._replace(leaves=dict(parts[0]))
            leaves = {path: np.concatenate([part[path] for part in parts]) for path in paths}
            return position, first._replace(leaves=dict(leaves))

        for position, episode in self._read(paths):
            if episode.stream in unfinished and not episode.continues:
                yield finish(episode.stream)
            steps = slice(0, episode.num_steps)
            arrays = {
                source.path: np.asarray(read_column(self._reader, episode, source, steps))
                for source in sources
            }
            unfinished.setdefault(episode.stream, (position, episode, []))[2].append(arrays)
        yield from map(finish, list(unfinished))

    def _read(self, paths: Collection[str]) -> Iterator[tuple[int, Episode]]:
        """Yields what the reader gives for all slices, each with its episode's position."""
        reader = self._reader
        needs_episodes = self.has_filter or self._num_streams != reader.num_streams
        positions = itertools.count()
        position_in_stream: dict[int, int] = {}
        for split, numbers in self._slices:
            if numbers is None and not needs_episodes:
                episodes = reader.all_steps(split, paths)
            elif numbers is None:
                episodes = reader.episodes(split, range(reader.splits[split]), paths)
            else:
                episodes = reader.episodes(split, numbers, paths)
            for episode in episodes:
                if not episode.continues:
                    position_in_stream[episode.stream] = next(positions)
                yield position_in_stream[episode.stream], episode


class _Streams:
    """Counts each stream's steps, and gives a new episode the stream that has had the fewest.

    If the dataset was recorded in as many streams as the buffer has, episodes keep their own.
    """

    def __init__(self, num_streams: int, num_recorded: int) -> None:
        self.lengths = np.zeros(num_streams, np.int64)
        self._keeps_streams = num_streams == num_recorded
        self._current = 0

    def place(self, episode: Episode) -> int:
        """Counts the episode's steps in a stream, and returns that stream."""
        if self._keeps_streams:
            self._current = episode.stream
        elif not episode.continues:
            self._current = int(self.lengths.argmin())
        self.lengths[self._current] += episode.num_steps
        return self._current


def _as_bool(answer: object) -> bool:
    if isinstance(answer, np.ndarray) and answer.size != 1:
        raise InvalidArgumentError(
            f"where must return one bool for an episode; got an array of shape {answer.shape}. "
            "Reduce it, as with .any() or .sum()"
        )
    return bool(answer)
