"""One selection from those of several buffers, so that a batch is built in one pass."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from replay_tf.core.compression.codec import Codec
from replay_tf.core.compression.payloads import Payloads, codec_table
from replay_tf.core.kernels.index import CODEC
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.stacks import RAW, SOURCE
from replay_tf.core.kernels.vectors import copy_bytes
from replay_tf.core.sampling.views.base import Selection


def merged(
    parts: Sequence[Selection], places: np.ndarray, row_bytes: int, num_streams: Any
) -> Selection:
    """The samples of the parts, in turn, go to `places`. Rows are cut to `row_bytes`."""
    first, count, done = parts[0], len(places), 0
    keys, chances, lengths = np.empty(count, np.int64), np.empty(count), np.empty(count, np.int64)
    rows = np.empty((count, first.rows.shape[1], row_bytes), np.uint8)
    for part in parts:
        _place_rows(*part[:4], places, done, keys, chances, rows, lengths)
        done += len(part.keys)
    frames = _merged_frames(parts, places) if first.frames.sources.size else first.frames
    found = first.looked_up and [
        placed(arrays, places) for arrays in zip(*[part.looked_up for part in parts])
    ]
    batches = max([part.batches_drawn for part in parts])
    return Selection(keys, chances, rows, lengths, found, frames, batches, num_streams)


def placed(parts: Sequence[np.ndarray], places: np.ndarray) -> np.ndarray:
    joined = np.concatenate(parts)
    (array := np.empty_like(joined))[places] = joined
    return array


def _merged_frames(parts: Sequence[Selection], places: np.ndarray) -> Payloads:
    sources = np.empty((len(places), *parts[0].frames.sources.shape[1:]), SOURCE)
    codecs: list[Codec] = []
    done, is_compiled, read_ahead = 0, True, None
    table = bytearray()  # NumPy is slow to join records.
    for part in parts:
        frames, skipped = part.frames, bool(codecs)  # Each has RAW first.
        _place_sources(frames.sources, places, done, len(codecs) - skipped, sources)
        codecs += frames.codecs[skipped:]
        own = codec_table(frames.codecs) if frames.table is None else frames.table
        table += own.tobytes()[skipped * CODEC.itemsize : len(frames.codecs) * CODEC.itemsize]
        done, is_compiled = done + len(part.keys), is_compiled and frames.is_compiled
        read_ahead = read_ahead or frames.read_ahead
    return Payloads(sources, codecs, parts, np.frombuffer(table, CODEC), is_compiled, read_ahead)


@kernel
def _place_rows(
    keys: np.ndarray,
    chances: np.ndarray,
    rows: np.ndarray,
    lengths: np.ndarray,
    places: np.ndarray,
    done: int,
    all_keys: np.ndarray,
    all_chances: np.ndarray,
    all_rows: np.ndarray,
    all_lengths: np.ndarray,
) -> None:
    for sample in range(len(keys)):
        place = places[done + sample]
        all_keys[place], all_chances[place] = keys[sample], chances[sample]
        all_lengths[place] = lengths[sample]
        for time in range(rows.shape[1]):
            copy_bytes(all_rows[place, time], 0, rows[sample, time], 0, all_rows.shape[2])


@kernel
def _place_sources(
    sources: np.ndarray, places: np.ndarray, done: int, earlier_codecs: int, copies: np.ndarray
) -> None:
    for sample in range(len(sources)):
        for time in range(sources.shape[1]):
            for source, copy in zip(sources[sample, time], copies[places[done + sample], time]):
                copy.address, copy.length = source.address, source.length
                copy.codec = RAW if source.codec == RAW else source.codec + earlier_codecs
