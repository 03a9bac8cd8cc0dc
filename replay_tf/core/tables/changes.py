"""Every change to a table, each as one kernel, so that no signal can split it."""

from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import also_in_kernels, inlined, kernel, record, subroutine
from replay_tf.core.tables import chains, selectors
from replay_tf.core.tables.selectors import Selector

# A vacant cell has a length of 0. An item that waits for the rate limiter has no time of update.
# `next` chains the vacant cells, or the waiting ones. Lists hold a cell plus one, and end in 0.
ITEM = record(
    created="<i8",
    updated="<i8",
    priority="<f8",
    last="<i4",
    length="<i4",
    form="<i4",
    times_sampled="<i4",
    next="<i4",
)
RULES = record(
    max_size="i8",
    max_times_sampled="i8",
    samples_per_insert="f8",
    min_size="i8",
    min_diff="f8",
    max_diff="f8",
    sampler="i8",
    sampler_exponent="f8",
    remover="i8",
    remover_exponent="f8",
)
COUNTS = record(
    size="i8",
    inserts="i8",
    samples="i8",
    unique_samples="i8",
    random="i8",
    cells_issued="i8",
    first_vacant="i8",
    first_waiting="i8",
    last_waiting="i8",
)
INFO = record(key="u8", probability="f8", table_size="i8", priority="f8", times_sampled="i4")
FULL, STORED = -1, 0  # What `create` returns, unless it is the key of an item that waits.
_CELL_BITS, _TIME_BITS = 31, 32
_MOST_TIMES_SAMPLED = (1 << 31) - 1
_SAMPLER, _REMOVER = 0, 1


class Table(NamedTuple):
    items: Any  # ITEM [cell]
    nodes: np.ndarray  # float64 [sampler or remover, node]
    levels: np.ndarray
    rules: np.ndarray  # RULES [1]
    counts: np.ndarray  # COUNTS [1]
    clock: np.ndarray  # int64 [1]: the latest time given to a step or an item, in any table.
    chance: np.ndarray  # float64 [1], and int64 [1]: of the latest pick.
    cell: np.ndarray


@also_in_kernels
def may_sample(rules: Any, counts: Any, count: int) -> bool:
    balance = counts["inserts"] * rules["samples_per_insert"] - counts["samples"]
    return counts["size"] >= rules["min_size"] and balance - count >= rules["min_diff"]


@also_in_kernels
def may_insert(rules: Any, counts: Any, count: int) -> bool:
    balance = (counts["inserts"] + count) * rules["samples_per_insert"] - counts["samples"]
    return counts["size"] + count <= rules["min_size"] or balance <= rules["max_diff"]


@also_in_kernels
def key_of(created: Any, cell: Any) -> Any:
    """The time tells the item from others that have had its cell, here or in another table."""
    return (created % ((1 << _TIME_BITS) - 1) + 1) << _CELL_BITS | cell


@also_in_kernels
def cell_with(items: Any, key: int) -> int:
    """Or -1, if the item has left."""
    cell = key & (1 << _CELL_BITS) - 1
    if cell < len(items) and items[cell]["length"] and key_of(items[cell]["created"], cell) == key:
        return cell
    return -1


@inlined
def _selector(table: Table, role: int) -> Selector:
    rules = table.rules[0]
    kind = rules.remover if role == _REMOVER else rules.sampler
    exponent = rules.remover_exponent if role == _REMOVER else rules.sampler_exponent
    return Selector(table.nodes[role], table.levels, kind, exponent)


@subroutine
def _follow(table: Table, first: int, last: int) -> None:
    for role in range(2):
        selectors.follow(_selector(table, role), table.items, first, last)


@subroutine
def _pick(table: Table, role: int) -> int:
    """It gives the same cell until `random` is counted up."""
    table.chance[0] = (chains.scrambled(table.counts[0].random) >> np.uint64(11)) * 2.0**-53
    selectors.pick(_selector(table, role), table.chance, table.cell)
    return table.cell[0]


@subroutine
def _stamp(table: Table, cell: int) -> None:
    table.clock[0] += 1
    table.items[cell].updated = table.clock[0]
    _follow(table, cell, cell)


@subroutine
def _vacate(table: Table, cell: int) -> None:
    item, counts = table.items[cell], table.counts[0]
    item.length = item.updated = 0
    item.next, counts.first_vacant = counts.first_vacant, cell + 1


@subroutine
def _enqueue(table: Table, cell: int) -> None:
    counts = table.counts[0]
    if counts.first_waiting:
        table.items[counts.last_waiting - 1].next = cell + 1
    else:
        counts.first_waiting = cell + 1
    table.items[cell].next, counts.last_waiting = 0, cell + 1


@subroutine
def _remove(table: Table, index: Index, cell: int) -> None:
    chains.release_span(index, table.items[cell].last, table.items[cell].length)
    _vacate(table, cell)
    table.counts[0].size -= 1
    _follow(table, cell, cell)


@subroutine
def _settle(table: Table, index: Index) -> None:
    """Lets waiting items in, in order, as the rate limiter allows. A new one may leave at once."""
    rules, counts = table.rules[0], table.counts[0]
    while True:
        if counts.size > rules.max_size:
            _remove(table, index, _pick(table, _REMOVER))
            counts.random += 1
        elif counts.first_waiting and may_insert(rules, counts, 1):
            cell = counts.first_waiting - 1
            counts.first_waiting = table.items[cell].next
            counts.size += 1
            counts.inserts += 1
            _stamp(table, cell)
        else:
            return


@kernel
def create(
    table_fields: tuple, index_fields: tuple, last: int, length: int, form: int, priority: float
) -> int:
    table, index = Table(*table_fields), Index(*index_fields)
    counts = table.counts[0]
    if counts.first_vacant:
        cell = counts.first_vacant - 1
        counts.first_vacant = table.items[cell].next
    elif counts.cells_issued < len(table.items):
        cell = counts.cells_issued
        counts.cells_issued += 1
    else:
        return FULL
    table.clock[0] += 1
    item = table.items[cell]
    item.created, item.priority, item.times_sampled = table.clock[0], priority, 0
    item.last, item.length, item.form = last, length, form
    chains.hold_span(index, last, length)
    _enqueue(table, cell)
    _settle(table, index)
    return key_of(item.created, cell) if counts.first_waiting else STORED


@kernel
def peek(table_fields: tuple) -> tuple[int, int]:
    """The form and length of the item that `take` would begin with. A length of 0 is none."""
    table = Table(*table_fields)
    if not may_sample(table.rules[0], table.counts[0], 1):
        return 0, 0
    item = table.items[_pick(table, _SAMPLER)]
    return item.form, item.length


@kernel
def take(
    table_fields: tuple, index_fields: tuple, infos: np.ndarray, rows: Any, payload_refs: Any
) -> int:
    """Samples items into `infos`, and their steps end to end, while they are like the first.

    Returns how many. An unlike one is the next call's first.
    """
    table, index = Table(*table_fields), Index(*index_fields)
    rules, counts = table.rules[0], table.counts[0]
    form, length = -1, len(rows) // len(infos)
    for number, info in enumerate(infos):
        if not may_sample(rules, counts, 1):
            return number
        cell = _pick(table, _SAMPLER)
        item = table.items[cell]
        if item.length != length or number and item.form != form:
            return number
        form = item.form
        counts.random += 1
        counts.samples += 1
        counts.unique_samples += item.times_sampled == 0
        item.times_sampled += item.times_sampled < _MOST_TIMES_SAMPLED
        info.key, info.probability = key_of(item.created, cell), table.chance[0]
        info.table_size, info.priority = counts.size, item.priority
        info.times_sampled = item.times_sampled
        start, stop = number * length, (number + 1) * length
        chains.copy_span(index, item.last, rows[start:stop], payload_refs[start:stop])
        if 0 < rules.max_times_sampled <= item.times_sampled:
            _remove(table, index, cell)
        _settle(table, index)
    return len(infos)


@kernel
def mutate(
    table_fields: tuple, index_fields: tuple, keys: Any, priorities: Any, deleted: Any
) -> None:
    """Keys of items that are not in the table are passed over."""
    table, index = Table(*table_fields), Index(*index_fields)
    for key, priority in zip(keys, priorities):
        cell = cell_with(table.items, key)
        if cell >= 0 and table.items[cell].updated:
            table.items[cell].priority = priority
            _stamp(table, cell)
    for key in deleted:
        cell = cell_with(table.items, key)
        if cell >= 0 and table.items[cell].updated:
            _remove(table, index, cell)
    _settle(table, index)


@kernel
def reset(table_fields: tuple, index_fields: tuple) -> None:
    table, index = Table(*table_fields), Index(*index_fields)
    counts = table.counts[0]
    for cell in range(counts.cells_issued - 1, -1, -1):
        if table.items[cell].updated:
            chains.release_span(index, table.items[cell].last, table.items[cell].length)
            _vacate(table, cell)
    counts.size = counts.inserts = counts.samples = counts.unique_samples = 0
    _follow(table, 0, counts.cells_issued - 1)
    _settle(table, index)


@kernel
def plant(table_fields: tuple) -> None:
    """Fills new trees."""
    table = Table(*table_fields)
    _follow(table, 0, table.counts[0].cells_issued - 1)


@kernel
def resume(table_fields: tuple, index_fields: tuple, vacant: Any, waiting: Any) -> None:
    """Lists the cells of restored items, and has them follow this table's rules."""
    table = Table(*table_fields)
    for cell in vacant:
        _vacate(table, cell)
    for cell in waiting:
        _enqueue(table, cell)
    _settle(table, Index(*index_fields))
