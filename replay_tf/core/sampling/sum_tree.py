"""A sum tree over the starts of one view, which catches up with the rows only when it is used.

Each step has a leaf, in its cell of `rings.py`, that holds its weight. That is 0 for a step that is
no start. For a start it is `priority ** alpha`, or 1 in a buffer without priorities.
"""

import math
from typing import NamedTuple

import numpy as np

from replay_tf.core.jit.decorators import inline_subroutine, kernel, record, subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import address_of, load_float64, prefetch
from replay_tf.core.sampling import starts
from replay_tf.core.sampling.rings import cell_of, fits
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import key_of, stream_and_position

FAN_OUT = 8  # The children of a node fill one cache line.
RANGE = record(start="i8", stop="i8")


class Tree(NamedTuple):
    """The arrays of one sum tree, and what decides the weights of its leaves."""

    nodes: np.ndarray  # float64: the leaves, then each level above them. The root is last.
    levels: np.ndarray  # int64: where each level starts in `nodes`.
    covered: np.ndarray  # RANGE [stream]: the positions that have their leaves set.
    ring_offsets: np.ndarray  # int64 [stream + 1]: where each stream's ring of leaves starts.
    rule: starts.StartRule
    alpha: float
    drawable: np.ndarray  # int64 [1]: how many leaves are above 0.


_WORDS = np.zeros(0, np.int64)
_ANY_RULE = starts.StartRule(0, 0, 0, 0, False, False)
TREE = Struct(Tree(np.zeros(0), _WORDS, np.zeros(0, RANGE), _WORDS, _ANY_RULE, 0.0, _WORDS))
tree_at = TREE.reader()


def levels_over(leaves: int) -> np.ndarray:
    """Returns where each level starts among the nodes of a tree with so many leaves."""
    levels = [0]
    while leaves > 1 or len(levels) == 1:
        leaves = math.ceil(leaves / FAN_OUT)
        levels.append(levels[-1] + leaves * FAN_OUT)
    return np.array(levels, np.int64)


@subroutine
def _weight(rows: Rows, tree: Tree, stream: int, position: int, is_known_start: bool) -> float:
    if not (is_known_start or starts.is_start(rows, stream, position, tree.rule)):
        return 0.0
    if not rows.priority_offset:
        return 1.0
    priority = load_float64(row_at(rows, stream, position), rows.priority_offset)
    return priority**tree.alpha if priority else 0.0


@subroutine
def _set_leaf(tree: Tree, cell: int, weight: float) -> None:
    tree.drawable[0] += int(weight > 0) - int(tree.nodes[cell] > 0)
    tree.nodes[cell] = weight


@subroutine
def sum_children(tree: Tree, level: int, node: int) -> None:
    """Sets a node to the sum of its children. It uses only the tree's `nodes` and `levels`."""
    first = tree.levels[level - 1] + node * FAN_OUT
    total = 0.0
    for child in range(FAN_OUT):
        total += tree.nodes[np.uint64(first + child)]
    tree.nodes[tree.levels[level] + node] = total


@subroutine
def _set_range(rows: Rows, tree: Tree, stream: int, start: int, stop: int, is_added: bool) -> None:
    """Weighs the steps at these positions, or else zeroes their leaves, and renews the sums."""
    while start < stop:  # It takes a second turn where the range wraps round the ring.
        first = cell_of(tree.ring_offsets, stream, start)
        count = min(stop - start, tree.ring_offsets[stream + 1] - first)
        for step in range(count):
            weight = _weight(rows, tree, stream, start + step, False) if is_added else 0.0
            _set_leaf(tree, first + step, weight)
        last = first + count - 1
        for level in range(1, len(tree.levels)):
            first, last = first // FAN_OUT, last // FAN_OUT
            for node in range(first, last + 1):
                sum_children(tree, level, node)
        start += count


@kernel
def follow(rows: Rows, address: int) -> int:
    """Catches up with the adds and evictions, and returns how many starts can be drawn.

    Returns OUTGROWN instead, and does nothing, if a stream has more steps than leaves.
    """
    tree = tree_at(address)
    if not fits(rows.cursors, tree.ring_offsets):
        return starts.OUTGROWN
    for stream, covered in enumerate(tree.covered):
        start = starts.first_candidate(rows, stream, tree.rule, covered.start)
        stop = max(starts.end_of_candidates(rows, stream, tree.rule), start)
        _set_range(rows, tree, stream, covered.start, min(covered.stop, start), False)
        _set_range(rows, tree, stream, max(covered.stop, start), stop, True)
        covered.start, covered.stop = start, stop
    return tree.drawable[0]


@inline_subroutine
def find_cells(
    tree: Tree, fractions: np.ndarray, cells_out: np.ndarray, probabilities_out: np.ndarray
) -> None:
    """Finds the leaves at these fractions of the total weight.

    It uses only the tree's `nodes` and `levels`. `probabilities_out` may be `fractions` itself.
    """
    root = tree.nodes[len(tree.nodes) - 1]
    # On the way down, the outputs hold each sample's node and how far into its weight to go.
    nodes, offsets = cells_out, probabilities_out
    for sample in range(len(fractions)):
        nodes[sample] = 0
        offsets[sample] = fractions[sample] * root
    # All samples descend one level at a time, so that their cache misses overlap.
    for level in range(len(tree.levels) - 2, -1, -1):
        for sample in range(len(fractions)):
            first = tree.levels[level] + nodes[sample] * FAN_OUT
            offset = offsets[sample]
            chosen = 0
            before_chosen = total = 0.0
            for child in range(FAN_OUT):
                weight = tree.nodes[np.uint64(first + child)]
                # Taking the last such child means that rounding never leads to a weight of 0.
                if (weight > 0) & (total <= offset):
                    chosen, before_chosen = child, total
                total += weight
            offsets[sample] = offset - before_chosen
            nodes[sample] = nodes[sample] * FAN_OUT + chosen
            if level:
                below = tree.levels[level - 1] + nodes[sample] * FAN_OUT
                prefetch(address_of(tree.nodes) + 8 * below)
    for sample in range(len(fractions)):
        probabilities_out[sample] = tree.nodes[cells_out[sample]] / root


def find(
    address: int, fractions: np.ndarray, keys_out: np.ndarray, probabilities_out: np.ndarray
) -> None:
    """Gives the starts at these fractions of the total weight, from a tree that has caught up."""
    tree = tree_at(address)
    find_cells(tree, fractions, keys_out, probabilities_out)
    for sample, cell in enumerate(keys_out):  # Each cell now becomes the key of its step.
        stream = np.searchsorted(tree.ring_offsets, cell, side="right") - 1
        ring_size = tree.ring_offsets[stream + 1] - tree.ring_offsets[stream]
        oldest = tree.covered[stream].start
        position = oldest + (cell - tree.ring_offsets[stream] - oldest) % ring_size
        keys_out[sample] = key_of(stream, position, len(tree.covered))


@kernel
def probabilities(rows: Rows, tree: Tree, keys: np.ndarray, out: np.ndarray) -> None:
    """Gives each key's probability, or -1 if it is no start, from a tree that has caught up."""
    for number, key in enumerate(keys):
        stream, position = stream_and_position(key, len(rows.cursors))
        out[number] = -1
        if tree.covered[stream].start <= position < tree.covered[stream].stop:
            weight = tree.nodes[cell_of(tree.ring_offsets, stream, position)]
            if weight or starts.is_start(rows, stream, position, tree.rule):
                out[number] = weight / tree.nodes[-1] if weight else 0


@kernel
def refresh(rows: Rows, tree: Tree, keys: np.ndarray, recheck: bool, scratch: np.ndarray) -> None:
    """Weighs these steps again. With `recheck`, even those that were starts may no longer be.

    `scratch` has an int64 for each key, to list the nodes that have changed.
    """
    count = 0
    for key in keys:
        stream, position = stream_and_position(key, len(rows.cursors))
        start = max(tree.covered[stream].start, rows.cursors[stream].oldest)
        if start <= position < tree.covered[stream].stop:
            cell = scratch[count] = cell_of(tree.ring_offsets, stream, position)
            is_known_start = tree.nodes[cell] > 0 and not recheck
            _set_leaf(tree, cell, _weight(rows, tree, stream, position, is_known_start))
            count += 1
    for level in range(1, len(tree.levels)):
        for number in range(count):
            scratch[number] //= FAN_OUT
            if number == 0 or scratch[number] != scratch[number - 1]:
                sum_children(tree, level, scratch[number])
