"""All that a kernel needs to sample one buffer, in a form that it reads without Python."""

from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.payload_refs import CODEC
from replay_tf.core.frames.index_kernels import IDENTITY, PAGE, PLACE, TOTALS, Index
from replay_tf.core.jit.decorators import record, subroutine
from replay_tf.core.jit.structs import Struct, record_reader
from replay_tf.core.sampling.generators import Random
from replay_tf.core.steps.blocks import NO_ROWS, Rows

COUNTERS = record(
    batches_drawn="i8",
    steps_sampled="i8",
    ignored_updates="i8",
    steps_before_key_reset="i8",
    mean_sample_age="f8",  # Of the latest batch.
)
# A tree, a table of windows or a cache. The first two have the functions that `starts.py` names.
# A `follow` of 0 says that Python must make room in the budget before anything is drawn from it.
LISTED_TABLE = record(id="i8", address="i8", follow="i8", find="i8", last_use="i8")


class Tables(NamedTuple):
    """Python packs it anew whenever it has replaced one of these arrays."""

    rows: Rows
    frames: Index
    listed: np.ndarray  # LISTED_TABLE [table]
    trees: np.ndarray  # int64: the address of each packed `Tree`.
    counters: int  # The address of its COUNTERS.
    random: Random
    is_compiled: bool  # No stored frame needs Python to decompress it.
    readers: int  # The address of a COUNTER of the ops that are decoding its frames.


_IDS = np.dtype(np.int32)
_INDEX_DTYPES = IDENTITY, PLACE, _IDS, _IDS, TOTALS, CODEC, PAGE
_NO_FRAMES = Index._make([*(np.zeros(0, dtype) for dtype in _INDEX_DTYPES), 0])
_NO_LISTS = np.zeros(0, LISTED_TABLE), np.zeros(0, np.int64)
TABLES = Struct(Tables(NO_ROWS, _NO_FRAMES, *_NO_LISTS, 0, Random(0, 0), False, 0))
tables_at, counters_at = TABLES.reader(), record_reader(COUNTERS)


@subroutine
def find_listed(listed: np.ndarray, id: int) -> int:
    """Returns the place of a table in the list, or -1 if Python has yet to build it."""
    for place in range(len(listed)):
        if listed[place].id == id:
            return place
    return -1
