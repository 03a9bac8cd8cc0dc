"""Picks one of a table's items, to be sampled or removed.

Each selector keeps a tree with a leaf for each of the table's cells. A random selector's is a sum
tree. The others have a tournament tree of the same shape, in which a node holds the best cell below
it, plus one, or else 0.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import Record, subroutine
from replay_tf.core.sampling.sum_tree import FAN_OUT, find_cells, sum_children

UNIFORM, PRIORITIZED, FIFO, LIFO, MIN_HEAP, MAX_HEAP = range(6)
RANDOM = UNIFORM, PRIORITIZED
# The weight of a priority of 0. Such items are drawn evenly, and only once there are no others.
_LEAST_WEIGHT = 2.0**-900


@dataclasses.dataclass(frozen=True)
class Selector:
    """A rule for picking an item. Its subclasses are in `reverb.selectors`."""

    kind: ClassVar[int]
    priority_exponent = 0.0


class SelectorTree(NamedTuple):
    """One selector of one table, as kernels see it."""

    nodes: np.ndarray  # float64: the leaves, then each level above them; the root is last.
    levels: np.ndarray  # int64: where each level starts in `nodes`.
    kind: int
    priority_exponent: float
    # Working space for `find_cells`, which searches in batches: float64 [1] and int64 [1].
    search_fraction: np.ndarray
    search_leaf: np.ndarray


@subroutine
def update(tree: SelectorTree, items: np.ndarray, first: int, last: int) -> None:
    """Brings the tree up to date with the items in the cells from `first` to `last`, inclusive."""
    for cell in range(first, last + 1):
        tree.nodes[cell] = _leaf_value(tree, items[cell], cell)
    for level in range(1, len(tree.levels)):
        first, last = first // FAN_OUT, last // FAN_OUT
        for node in range(first, last + 1):
            if tree.kind in RANDOM:
                sum_children(tree, level, node)
            else:
                _promote_best_child(tree, items, level, node)


@subroutine
def pick(tree: SelectorTree, random_fraction: float) -> tuple[int, float]:
    """Returns the cell that is picked and the probability of that. The table must not be empty."""
    if tree.kind not in RANDOM:
        return int(tree.nodes[len(tree.nodes) - 1]) - 1, 1.0
    tree.search_fraction[0] = random_fraction
    find_cells(tree, tree.search_fraction, tree.search_leaf, tree.search_fraction)
    cell = tree.search_leaf[0]
    return cell, tree.nodes[cell] / tree.nodes[len(tree.nodes) - 1]


@subroutine
def _leaf_value(tree: SelectorTree, item: Record, cell: int) -> float:
    if not item.updated_at:
        return 0.0
    if tree.kind == PRIORITIZED:
        return max(item.priority**tree.priority_exponent if item.priority else 0.0, _LEAST_WEIGHT)
    return 1.0 if tree.kind == UNIFORM else cell + 1.0


@subroutine
def _promote_best_child(tree: SelectorTree, items: np.ndarray, level: int, node: int) -> None:
    first_child = tree.levels[level - 1] + node * FAN_OUT
    best = 0
    for child in range(first_child, first_child + FAN_OUT):
        rival = int(tree.nodes[child])
        if rival and (not best or _goes_before(tree.kind, items[rival - 1], items[best - 1])):
            best = rival
    tree.nodes[tree.levels[level] + node] = best


@subroutine
def _goes_before(kind: int, item: Record, other: Record) -> bool:
    if kind == FIFO or kind == LIFO:
        return (item.created_at < other.created_at) == (kind == FIFO)
    if item.priority == other.priority:
        return item.updated_at < other.updated_at
    return (item.priority < other.priority) == (kind == MIN_HEAP)
