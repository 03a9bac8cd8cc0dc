"""Every change to a table, each as one kernel, so that no signal can split it.

A table's items lie in an array, whose elements are called *cells*. A cell is vacant, or has an item
that waits for the rate limiter, or has an item that is in the table. The vacant cells form one
linked list, and the waiting ones another. A link is a cell plus one, and 0 ends a list.

The kernels that run for every item take `TableArrays` and `Index` as plain tuples, which are faster
to pass.
"""

from typing import NamedTuple

import numpy as np

from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import (
    Record,
    also_in_kernels,
    inlined,
    kernel,
    record,
    subroutine,
)
from replay_tf.core.limiting import arithmetic
from replay_tf.core.tables import selectors, step_kernels

ITEM = record(
    created_at="<i8",
    updated_at="<i8",  # It is 0 unless the item is in the table.
    priority="<f8",
    last_step="<i4",
    length="<i4",  # It is 0 in a vacant cell.
    layout="<i4",  # The number of its `ItemLayout`.
    times_sampled="<i4",
    next="<i4",
)
TABLE_STATE = record(
    **arithmetic.LIMITER_FIELDS,
    max_size="i8",
    max_times_sampled="i8",
    sampler="i8",
    sampler_exponent="f8",
    remover="i8",
    remover_exponent="f8",
    num_items="i8",  # Those that wait are not counted.
    unique_samples="i8",
    random="i8",  # The state of the random generator, which is a counter.
    cells_issued="i8",  # The cells from this one on have never been used.
    first_vacant="i8",
    first_waiting="i8",
    last_waiting="i8",
)
SAMPLE_INFO = record(key="u8", probability="f8", table_size="i8", priority="f8", times_sampled="i4")
OUT_OF_CELLS, INSERTED = -1, 0  # What `create_item` returns, unless the item has to wait.
_CELL_BITS, _TIME_BITS = 31, 32  # The two parts of a key.
_MAX_TIMES_SAMPLED = (1 << 31) - 1
_SAMPLER, _REMOVER = 0, 1


class TableArrays(NamedTuple):
    """One table, as kernels see it."""

    items: np.ndarray  # ITEM [cell]
    state: np.ndarray  # TABLE_STATE [1]
    clock: np.ndarray  # int64 [1]: the latest time given to a step or an item, in any table.
    # The rest are the arrays of two `SelectorTree`s, which differ only in their nodes.
    nodes: np.ndarray  # float64 [sampler or remover, node]
    levels: np.ndarray
    search_fraction: np.ndarray
    search_leaf: np.ndarray


@also_in_kernels
def admits_inserts(state: Record, count: int) -> bool:
    """Tells whether the rate limiter lets `count` more items in, as it does up to `min_size`."""
    return state.num_items + count <= state.min_size or arithmetic.may_insert(state, count)


@also_in_kernels
def _key_of(item: Record, cell: int) -> int:
    # The time tells the item from others that have had its cell, here or in another table.
    return (item["created_at"] % ((1 << _TIME_BITS) - 1) + 1) << _CELL_BITS | cell


@also_in_kernels
def find_cell(items: np.ndarray, key: int) -> int:
    """Returns the cell of the item with this key, or -1 if there is no such item any more."""
    cell = key & (1 << _CELL_BITS) - 1
    is_found = cell < len(items) and items[cell]["length"] and _key_of(items[cell], cell) == key
    return cell if is_found else -1


@inlined
def _tree(table: TableArrays, role: int) -> selectors.SelectorTree:
    state = table.state[0]
    kind = state.remover if role == _REMOVER else state.sampler
    exponent = state.remover_exponent if role == _REMOVER else state.sampler_exponent
    return selectors.SelectorTree(
        table.nodes[role], table.levels, kind, exponent, table.search_fraction, table.search_leaf
    )


@subroutine
def _update_trees(table: TableArrays, first: int, last: int) -> None:
    for role in (_SAMPLER, _REMOVER):
        selectors.update(_tree(table, role), table.items, first, last)


@kernel
def rebuild_trees(table: TableArrays) -> None:
    _update_trees(table, 0, table.state[0].cells_issued - 1)


@subroutine
def _pick(table: TableArrays, role: int) -> tuple[int, float]:
    """Returns a cell and its probability. They stay the same until `random` is counted up."""
    fraction = (step_kernels.split_mix(table.state[0].random) >> np.uint64(11)) * 2.0**-53
    return selectors.pick(_tree(table, role), fraction)


@subroutine
def _mark_updated(table: TableArrays, cell: int) -> None:
    table.clock[0] += 1
    table.items[cell].updated_at = table.clock[0]
    _update_trees(table, cell, cell)


@subroutine
def _list_as_vacant(table: TableArrays, cell: int) -> None:
    item = table.items[cell]
    item.length = item.updated_at = 0
    item.next = table.state[0].first_vacant
    table.state[0].first_vacant = cell + 1


@subroutine
def _list_as_waiting(table: TableArrays, cell: int) -> None:
    state = table.state[0]
    if state.first_waiting:
        table.items[state.last_waiting - 1].next = cell + 1
    else:
        state.first_waiting = cell + 1
    table.items[cell].next = 0
    state.last_waiting = cell + 1


@subroutine
def _remove(table: TableArrays, index: Index, cell: int) -> None:
    step_kernels.release_span(index, table.items[cell].last_step, table.items[cell].length)
    _list_as_vacant(table, cell)
    table.state[0].num_items -= 1
    _update_trees(table, cell, cell)


@subroutine
def _admit_and_evict(table: TableArrays, index: Index) -> None:
    """Lets waiting items in, in order, as the rate limiter allows, and keeps to `max_size`.

    As in Reverb, the remover picks after an insert, and so may pick the new item.
    """
    state = table.state[0]
    while True:
        if state.num_items > state.max_size:
            cell, _ = _pick(table, _REMOVER)
            state.random += 1
            _remove(table, index, cell)
        elif state.first_waiting and admits_inserts(state, 1):
            cell = state.first_waiting - 1
            state.first_waiting = table.items[cell].next
            state.num_items += 1
            state.inserts += 1
            _mark_updated(table, cell)
        else:
            return


@kernel
def create_item(
    plain_table: tuple,
    plain_index: tuple,
    last_step: int,
    length: int,
    layout: int,
    priority: float,
) -> int:
    """Adds an item. Returns its key if it has to wait, and else INSERTED or OUT_OF_CELLS."""
    table, index = TableArrays(*plain_table), Index(*plain_index)
    state = table.state[0]
    if state.first_vacant:
        cell = state.first_vacant - 1
        state.first_vacant = table.items[cell].next
    elif state.cells_issued < len(table.items):
        cell = state.cells_issued
        state.cells_issued += 1
    else:
        return OUT_OF_CELLS
    table.clock[0] += 1
    item = table.items[cell]
    item.created_at = table.clock[0]
    item.priority = priority
    item.times_sampled = 0
    item.last_step, item.length = last_step, length
    item.layout = layout
    step_kernels.retain_span(index, last_step, length)
    _list_as_waiting(table, cell)
    _admit_and_evict(table, index)
    return _key_of(item, cell) if state.first_waiting else INSERTED


@kernel
def preview_sample(plain_table: tuple) -> tuple[int, int] | None:
    """Returns the layout and length of the next item to be sampled, or None if none may be."""
    table = TableArrays(*plain_table)
    if not arithmetic.may_sample(table.state[0], table.state[0].num_items, 1):
        return None
    cell, _ = _pick(table, _SAMPLER)
    return table.items[cell].layout, table.items[cell].length


@kernel
def sample(
    plain_table: tuple,
    plain_index: tuple,
    layout: int,
    infos: np.ndarray,
    rows: np.ndarray,
    payload_refs: np.ndarray,
) -> int:
    """Samples items into `infos`, with their steps end to end, and returns how many.

    It stops at an item of another layout, or of another length than `rows` has for each. That item
    is the next call's first, so stopping changes no probability.
    """
    table, index = TableArrays(*plain_table), Index(*plain_index)
    state = table.state[0]
    length = len(rows) // len(infos)
    for number, info in enumerate(infos):
        if not arithmetic.may_sample(state, state.num_items, 1):
            return number
        cell, info.probability = _pick(table, _SAMPLER)
        item = table.items[cell]
        if item.length != length or item.layout != layout:
            return number
        state.random += 1
        state.samples += 1
        if item.times_sampled == 0:
            state.unique_samples += 1
        item.times_sampled = min(item.times_sampled + 1, _MAX_TIMES_SAMPLED)
        info.key = _key_of(item, cell)
        info.table_size = state.num_items
        info.priority = item.priority
        info.times_sampled = item.times_sampled
        start, stop = number * length, (number + 1) * length
        step_kernels.copy_span(index, item.last_step, rows[start:stop], payload_refs[start:stop])
        if 0 < state.max_times_sampled <= item.times_sampled:
            _remove(table, index, cell)
        _admit_and_evict(table, index)
    return len(infos)


@kernel
def mutate(
    plain_table: tuple,
    plain_index: tuple,
    keys: np.ndarray,
    priorities: np.ndarray,
    deleted_keys: np.ndarray,
) -> None:
    """Sets priorities, and then deletes items. It skips the keys that are not in the table."""
    table, index = TableArrays(*plain_table), Index(*plain_index)
    for key, priority in zip(keys, priorities):
        cell: int = find_cell(table.items, key)
        if cell >= 0 and table.items[cell].updated_at:
            table.items[cell].priority = priority
            _mark_updated(table, cell)
    for key in deleted_keys:
        cell = find_cell(table.items, key)
        if cell >= 0 and table.items[cell].updated_at:
            _remove(table, index, cell)
    _admit_and_evict(table, index)


@kernel
def reset(table: TableArrays, index: Index) -> None:
    """Empties the table and restarts its rate limiter. The items that were waiting then go in."""
    state = table.state[0]
    for cell in range(state.cells_issued - 1, -1, -1):
        if table.items[cell].updated_at:
            step_kernels.release_span(index, table.items[cell].last_step, table.items[cell].length)
            _list_as_vacant(table, cell)
    state.num_items = state.inserts = state.samples = state.unique_samples = 0
    rebuild_trees(table)
    _admit_and_evict(table, index)


@kernel
def resume(table: TableArrays, index: Index, vacant: np.ndarray, waiting: np.ndarray) -> None:
    """Links up the cells of a restored table, and applies its present settings to its items."""
    for cell in vacant:
        _list_as_vacant(table, cell)
    for cell in waiting:
        _list_as_waiting(table, cell)
    _admit_and_evict(table, index)
