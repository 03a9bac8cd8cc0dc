"""A sum tree over the starts of one view, whose leaves follow the rows lazily."""

import math
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import also_in_kernels, kernel, per_row, record, subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import address_of, load_float64, prefetch
from replay_tf.core.sampling.starts import OUTGROWN, StartRule, first_whole, is_start, settled_end
from replay_tf.core.steps import priority_sum
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import key_of, stream_and_position
from replay_tf.core.steps.rows import give_priority

FAN_OUT = 8  # The children of a node fill one cache line.
RANGE = record(start="i8", stop="i8")


class Tree(NamedTuple):
    nodes: np.ndarray  # float64: the leaves, then each level above them; the root is last.
    levels: np.ndarray  # int64: where each level starts in `nodes`.
    covered: Any  # RANGE [stream]: the positions that have their leaves set.
    firsts: np.ndarray  # int64 [stream + 1]: where each stream's leaves start. See `cell_of`.
    rule: StartRule
    alpha: float
    drawable: np.ndarray  # int64 [1]: how many leaves are above 0.


class Cache(NamedTuple):
    """Some values and a tag for each step, in cells like a tree's leaves. They start as zeros."""

    firsts: np.ndarray
    values: np.ndarray  # float64 [cell, value]
    tags: np.ndarray  # int64. Cells are reused, so a tag should say whose value it is.


_WORDS, _RULE = np.zeros(0, np.int64), StartRule(0, 0, 0, False, 0)
TREE = Struct(Tree(np.zeros(0), _WORDS, np.zeros(0, RANGE), _WORDS, _RULE, 0.0, _WORDS))
CACHE = Struct(Cache(_WORDS, np.zeros((0, 0)), _WORDS))
tree_at, cache_at = TREE.reader(), CACHE.reader()


def levels_over(leaves: int) -> np.ndarray:
    levels = [0]
    while leaves > 1 or len(levels) == 1:
        leaves = math.ceil(leaves / FAN_OUT)
        levels.append(levels[-1] + leaves * FAN_OUT)
    return np.array(levels, np.int64)


@also_in_kernels
def cell_of(firsts: Any, stream: Any, position: Any) -> Any:
    """A step's place in a table, where each stream has a ring of cells."""
    return firsts[stream] + position % (firsts[stream + 1] - firsts[stream])


@subroutine
def _mass(rows: Rows, tree: Tree, stream: int, position: int, is_known_start: bool) -> float:
    if not (is_known_start or is_start(rows, stream, position, tree.rule)):
        return 0.0
    if not rows.priority:
        return 1.0
    priority = load_float64(row_at(rows, stream, position), rows.priority)
    return priority**tree.alpha if priority else 0.0


@subroutine
def _set_leaf(tree: Tree, cell: int, mass: float) -> None:
    tree.drawable[0] += int(mass > 0) - int(tree.nodes[cell] > 0)
    tree.nodes[cell] = mass


@subroutine
def sum_children(tree: Any, level: int, node: int) -> None:
    first = tree.levels[level - 1] + node * FAN_OUT
    total = 0.0
    for child in range(FAN_OUT):
        total += tree.nodes[np.uint64(first + child)]
    tree.nodes[tree.levels[level] + node] = total


@subroutine
def _set_range(rows: Rows, tree: Tree, stream: int, start: int, stop: int, stored: bool) -> None:
    while start < stop:
        first = cell_of(tree.firsts, stream, start)
        count = min(stop - start, tree.firsts[stream + 1] - first)
        for step in range(count):
            mass = _mass(rows, tree, stream, start + step, False) if stored else 0.0
            _set_leaf(tree, first + step, mass)
        last = first + count - 1
        for level in range(1, len(tree.levels)):
            first, last = first // FAN_OUT, last // FAN_OUT
            for node in range(first, last + 1):
                sum_children(tree, level, node)
        start += count


@kernel
def fits(cursors: np.ndarray, firsts: np.ndarray) -> bool:
    """Whether every stream has a cell for each of its steps."""
    for stream, cursor in enumerate(cursors):
        if cursor.next - cursor.oldest > firsts[stream + 1] - firsts[stream]:
            return False
    return True


@kernel
def follow(rows: Rows, address: int) -> int:
    """Catches up with the adds and evictions, and returns how many starts can be drawn.

    Returns OUTGROWN instead, and does nothing, if a stream has more steps than leaves.
    """
    tree = tree_at(address)
    if not fits(rows.cursors, tree.firsts):
        return OUTGROWN
    for stream in range(len(rows.cursors)):
        start, stop = tree.covered[stream].start, tree.covered[stream].stop
        oldest = first_whole(rows, stream, tree.rule, start)
        end = max(settled_end(rows, stream, tree.rule), oldest)
        _set_range(rows, tree, stream, start, min(stop, oldest), False)
        _set_range(rows, tree, stream, max(stop, oldest), end, True)
        tree.covered[stream].start, tree.covered[stream].stop = oldest, end
    return tree.drawable[0]


@per_row
def find_leaves(tree: Any, targets: Any, keys: Any) -> None:
    """Finds the cells at these fractions of the total mass, and leaves their chances there."""
    root = tree.nodes[len(tree.nodes) - 1]
    for sample in range(len(keys)):
        keys[sample] = 0
        targets[sample] *= root
    # Level by level, so that the cache misses of a batch overlap.
    for level in range(len(tree.levels) - 2, -1, -1):
        for sample in range(len(keys)):
            first = tree.levels[level] + keys[sample] * FAN_OUT
            target = targets[sample]
            chosen, before, total = 0, 0.0, 0.0
            for child in range(FAN_OUT):
                mass = tree.nodes[np.uint64(first + child)]
                # The last child with mass that starts by the target: safe from rounding.
                if (mass > 0) & (total <= target):
                    chosen, before = child, total
                total += mass
            targets[sample] = target - before
            keys[sample] = keys[sample] * FAN_OUT + chosen
            if level:
                below = tree.levels[level - 1] + keys[sample] * FAN_OUT
                prefetch(address_of(tree.nodes) + 8 * below)
    for sample in range(len(keys)):
        targets[sample] = tree.nodes[keys[sample]] / root


@subroutine
def _stream_at(firsts: Any, rank: int) -> int:
    """The stream whose range holds `rank`, given where each starts and where the last ends."""
    stream, last = 0, len(firsts) - 2
    while stream < last:
        middle = (stream + last) // 2
        stream, last = (middle + 1, last) if firsts[middle + 1] <= rank else (stream, middle)
    return stream


def find(address: int, targets: np.ndarray, keys: np.ndarray) -> None:
    """Gives the starts at these fractions of the total mass, and leaves their chances there."""
    tree = tree_at(address)
    find_leaves(tree, targets, keys)
    for sample in range(len(keys)):
        stream = _stream_at(tree.firsts, keys[sample])
        oldest, first = tree.covered[stream].start, tree.firsts[stream]
        position = oldest + (keys[sample] - first - oldest) % (tree.firsts[stream + 1] - first)
        keys[sample] = key_of(stream, position, len(tree.covered))


@kernel
def find_masses(rows: Rows, tree: Tree, keys: np.ndarray, masses: np.ndarray) -> None:
    """From a tree that has caught up. A key that is no start gets -1."""
    for number, key in enumerate(keys):
        stream, position = stream_and_position(key, len(rows.cursors))
        masses[number] = -1
        if tree.covered[stream].start <= position < tree.covered[stream].stop:
            mass = tree.nodes[cell_of(tree.firsts, stream, position)]
            if mass or is_start(rows, stream, position, tree.rule):
                masses[number] = mass


@kernel
def refresh(rows: Rows, tree: Tree, keys: np.ndarray, anew: bool, changed: np.ndarray) -> None:
    """Follows new priorities for `keys` or, judging them `anew`, new fields.

    `changed` is scratch space of the same length.
    """
    count = 0
    for key in keys:
        stream, position = stream_and_position(key, len(rows.cursors))
        start = max(tree.covered[stream].start, rows.cursors[stream].oldest)
        if start <= position < tree.covered[stream].stop:
            cell = changed[count] = cell_of(tree.firsts, stream, position)
            is_known_start = tree.nodes[cell] > 0 and not anew
            _set_leaf(tree, cell, _mass(rows, tree, stream, position, is_known_start))
            count += 1
    for level in range(1, len(tree.levels)):
        for number in range(count):
            changed[number] //= FAN_OUT
            if number == 0 or changed[number] != changed[number - 1]:
                sum_children(tree, level, changed[number])


@subroutine
def set_priorities(rows: Rows, keys: np.ndarray, priorities: np.ndarray) -> int:
    """Writes priorities into the rows, in order. Returns how many keys were not stored."""
    ignored = 0
    for number in range(len(keys)):
        stream, position = stream_and_position(keys[number], len(rows.cursors))
        if not rows.cursors[stream].oldest <= position < rows.cursors[stream].next:
            ignored += 1
            continue
        row = row_at(rows, stream, position)
        priority_sum.accumulate(rows.priority_sum, row, rows.priority, -1)
        give_priority(rows, row, priorities[number])
    return ignored
