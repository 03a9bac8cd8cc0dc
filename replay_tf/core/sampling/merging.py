"""One selection from those of several buffers, so that a batch is built in one pass."""

from collections.abc import Sequence

import numpy as np

from replay_tf.core.compression.payloads import Payloads
from replay_tf.core.kernels.index import CODEC
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.stacks import RAW, SOURCE
from replay_tf.core.kernels.vectors import copy_bytes
from replay_tf.core.sampling.views.base import Selection


def merged(parts: Sequence[Selection], places: np.ndarray, row_bytes: int) -> Selection:
    """The samples of the parts, in turn, go to `places`. Rows are cut to `row_bytes`."""
    first, count, done = parts[0], len(places), 0
    keys, chances, lengths = np.empty(count, np.int64), np.empty(count), np.empty(count, np.int64)
    rows = np.empty((count, first.rows.shape[1], row_bytes), np.uint8)
    sources = np.empty((count, *first.frames.sources.shape[1:]), SOURCE)
    codecs = [first.frames.codecs[RAW]]
    tables: list[bytes] = []
    for part in parts:
        own = *part[:4], part.frames.sources
        _scatter(*own, places[done:], len(codecs) - 1, keys, chances, rows, lengths, sources)
        if part.frames.table is not None:
            start = 0 if len(tables) == 0 else 1
            tables.append(part.frames.table[start : len(part.frames.codecs)].tobytes())
        codecs += part.frames.codecs[1:]
        done += len(part.keys)
    # As bytes, since NumPy is slow to join records.
    table = np.frombuffer(bytearray().join(tables), CODEC) if len(tables) == len(parts) else None
    frames = Payloads(sources, codecs, parts, table, all([one.frames.is_compiled for one in parts]))
    found = [placed(arrays, places) for arrays in zip(*[part.looked_up for part in parts])]
    batches = max([part.batches_drawn for part in parts])
    return Selection(keys, chances, rows, lengths, found, frames, batches, first.num_streams)


def placed(parts: Sequence[np.ndarray], places: np.ndarray) -> np.ndarray:
    joined = np.concatenate(parts)
    (array := np.empty_like(joined))[places] = joined
    return array


@kernel
def _scatter(
    keys: np.ndarray,
    chances: np.ndarray,
    rows: np.ndarray,
    lengths: np.ndarray,
    sources: np.ndarray,
    places: np.ndarray,
    earlier_codecs: int,
    all_keys: np.ndarray,
    all_chances: np.ndarray,
    all_rows: np.ndarray,
    all_lengths: np.ndarray,
    all_sources: np.ndarray,
) -> None:
    for sample in range(len(keys)):
        place = places[sample]
        all_keys[place], all_chances[place] = keys[sample], chances[sample]
        all_lengths[place] = lengths[sample]
        for time in range(rows.shape[1]):
            copy_bytes(all_rows[place, time], 0, rows[sample, time], 0, all_rows.shape[2])
        for time in range(sources.shape[1]):
            for slot in range(sources.shape[2]):
                source, copy = sources[sample, time, slot], all_sources[place, time, slot]
                copy.address, copy.length = source.address, source.length
                copy.codec = RAW if source.codec == RAW else source.codec + earlier_codecs
