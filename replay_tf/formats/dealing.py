"""Shares a dataset's episodes out over a buffer's streams, in pieces that are worth an add."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from replay_tf.core.steps.rows import FIRST
from replay_tf.formats.reader import Piece

_SMALL_BYTES, _MOST_MERGED = 1 << 19, 256


def dealt(pieces: Iterable[Piece], num_streams: int) -> Iterator[Piece]:
    """Each episode goes to the stream that has had the fewest steps."""
    steps, stream = np.zeros(num_streams, np.int64), 0
    for piece in pieces:
        is_first = piece.leaves["step_type"].ravel() == FIRST
        edges = np.union1d([0, piece.steps], np.flatnonzero(is_first)).tolist()
        for start, stop in itertools.pairwise(edges):
            continues = piece.continues and not is_first[start]
            stream = stream if continues else int(steps.argmin())
            steps[stream] += stop - start
            yield piece.part(start, stop, continues)._replace(stream=stream)


def merged(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Small neighbours become one piece, where no cut must come between them."""
    waiting: list[Piece] = []
    size = 0
    for piece in pieces:
        own = sum(array.nbytes for array in piece.leaves.values())
        if waiting and not (
            size + own <= _SMALL_BYTES
            and len(waiting) < _MOST_MERGED
            and piece.stream == waiting[0].stream
            and (piece.continues or piece.leaves["step_type"].flat[0] == FIRST)
        ):
            yield _joined(waiting)
            waiting, size = [], 0
        waiting.append(piece)
        size += own
    if waiting:
        yield _joined(waiting)


def _joined(pieces: list[Piece]) -> Piece:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    leaves = {path: np.concatenate([one.leaves[path] for one in pieces]) for path in first.leaves}
    return first._replace(leaves=leaves)
