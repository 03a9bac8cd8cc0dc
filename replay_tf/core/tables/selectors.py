"""Picks one of a table's items, to be sampled or removed.

Each selector is a tree of the sum tree's shape, with a leaf for each cell. For a random one it is
the sum tree. For the others, a node holds the winning cell below it, plus one.
"""

from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import subroutine
from replay_tf.core.sampling.sum_tree import FAN_OUT, find_leaves, sum_children

UNIFORM, PRIORITIZED, FIFO, LIFO, MIN_HEAP, MAX_HEAP = range(6)
RANDOM = UNIFORM, PRIORITIZED
# The mass of a priority of 0. Such items are drawn evenly, and only once there are no others.
_LEAST_MASS = 2.0**-900


class Selector(NamedTuple):
    nodes: np.ndarray
    levels: np.ndarray
    kind: int
    exponent: float


@subroutine
def _set_leaf(selector: Selector, items: Any, cell: int) -> None:
    item, value = items[cell], 1.0
    if not item.updated:
        value = 0.0
    elif selector.kind == PRIORITIZED:
        value = max(item.priority**selector.exponent if item.priority else 0.0, _LEAST_MASS)
    elif selector.kind != UNIFORM:
        value = cell + 1.0
    selector.nodes[cell] = value


@subroutine
def follow(selector: Selector, items: Any, first: int, last: int) -> None:
    """Catches up with changes to the items in these cells, and all between."""
    for cell in range(first, last + 1):
        _set_leaf(selector, items, cell)
    for level in range(1, len(selector.levels)):
        first, last = first // FAN_OUT, last // FAN_OUT
        for node in range(first, last + 1):
            if selector.kind in RANDOM:
                sum_children(selector, level, node)
            else:
                _hold_contest(selector, items, level, node)


@subroutine
def pick(selector: Selector, fraction: Any, cell: Any) -> None:
    """From at least one item. Both arrays hold one number, and `fraction` becomes the chance."""
    if selector.kind in RANDOM:
        find_leaves(selector, fraction, cell)
    else:
        fraction[0], cell[0] = 1.0, int(selector.nodes[len(selector.nodes) - 1]) - 1


@subroutine
def _hold_contest(selector: Selector, items: Any, level: int, node: int) -> None:
    first, best = selector.levels[level - 1] + node * FAN_OUT, 0
    for child in range(first, first + FAN_OUT):
        rival = int(selector.nodes[child])
        if rival and (not best or _beats(selector.kind, items[rival - 1], items[best - 1])):
            best = rival
    selector.nodes[selector.levels[level] + node] = best


@subroutine
def _beats(kind: int, item: Any, other: Any) -> bool:
    if kind == FIFO or kind == LIFO:
        return (item.created < other.created) == (kind == FIFO)
    if item.priority == other.priority:
        return item.updated < other.updated
    return (item.priority < other.priority) == (kind == MIN_HEAP)
