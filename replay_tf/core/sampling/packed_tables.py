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
    mean_sample_age="f8",  # It is that of the latest batch.
)
# Says where one of the tables of `distribution.py` is, or one of the queues of `queues.py`.
TABLE_ENTRY = record(
    id="i8",  # What `table_id` gives for a table, or the id of a queue's plan.
    address="i8",
    # The addresses of the two functions of a table of starts, which `starts.py` describes. There, a
    # `follow` of 0 says that Python must make room in the budget before anything is drawn.
    follow="i8",
    find="i8",
    last_use="i8",  # The number of the latest batch for which a kernel used it, or 0.
)


class Tables(NamedTuple):
    """One buffer's arrays. `State` packs them anew whenever it has replaced one of them."""

    rows: Rows
    frames: Index
    entries: np.ndarray  # TABLE_ENTRY [table]
    trees: np.ndarray  # int64: the address of each packed `Tree`.
    counters: int  # The address of its COUNTERS.
    random: Random
    is_compiled: bool  # No stored frame needs Python to decompress it.
    readers: int  # The address of a COUNTER of the ops that are decoding its frames.


_IDS = np.dtype(np.int32)
_INDEX_DTYPES = IDENTITY, PLACE, _IDS, _IDS, TOTALS, CODEC, PAGE
_NO_FRAMES = Index._make([*(np.zeros(0, dtype) for dtype in _INDEX_DTYPES), 0])
NO_TABLES = Tables(
    NO_ROWS, _NO_FRAMES, np.zeros(0, TABLE_ENTRY), np.zeros(0, "i8"), 0, Random(0, 0), False, 0
)
TABLES = Struct(NO_TABLES)
tables_at = TABLES.reader()
counters_at = record_reader(COUNTERS)


@subroutine
def use_table(tables: Tables, table_id: int) -> int:
    """Records a use of a table, and returns the index of its entry, or -1 if it is not built."""
    for index, entry in enumerate(tables.entries):
        if entry.id == table_id:
            entry.last_use = counters_at(tables.counters).batches_drawn + 1
            return index
    return -1
