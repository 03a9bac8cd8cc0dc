"""Draws starts, and keeps the tables that are derived from the rows to do so."""

import math

import numpy as np

from replay_tf.core import memory
from replay_tf.core.kernels import returns, starts, trees
from replay_tf.core.kernels.rows import OLDEST
from replay_tf.core.kernels.trees import FAN_OUT, Tree
from replay_tf.core.layout import Layout
from replay_tf.core.samplers import Prioritized, Sampler
from replay_tf.core.steps import StepTable

_KEPT_TABLES = 4  # Of each kind; the least recently used goes first.


class Distribution:
    """Not thread-safe. Its tables are caches: any of them can be dropped at any time."""

    def __init__(self, steps: StepTable, sampler: Sampler, span: int = 1) -> None:
        self._steps = steps
        self._alpha = sampler.alpha if isinstance(sampler, Prioritized) else None
        # Tables have this many cells for each stream. It fixes the order of a tree's leaves, so a
        # snapshot needs it to repeat the next draws.
        self.span = span
        self._trees: dict[tuple[int, int], Tree] = {}
        self._returns: dict[float, tuple[np.ndarray, np.ndarray]] = {}
        self._ends = np.zeros(len(steps.rows.cursors), np.int64)

    def bytes_used(self) -> int:
        tables = [tree.nodes for tree in self._trees.values()]
        return sum(table.nbytes for table in [*tables, *sum(self._returns.values(), ())])

    def mass(self, kind: int, width: int) -> float:
        """The sum over all starts of what each is drawn in proportion to."""
        if self._needs_no_tree(kind):
            return float(np.maximum(self._steps.lengths() - width + 1, 0).sum())
        return self._tree(kind, width)[1]

    def draw(
        self, kind: int, width: int, fractions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """The keys and probabilities of the starts at `fractions`, which are overwritten."""
        keys = np.empty(len(fractions), np.int64)
        if self._needs_no_tree(kind):
            total = starts.draw_windows(self._steps.rows, width, fractions, self._ends, keys)
            fractions.fill(1 / (total or 1))
            return (keys, fractions) if total else None
        tree, total = self._tree(kind, width)
        if not total:
            return None
        trees.descend(tree, fractions, keys)
        return keys, fractions

    def probabilities(self, kind: int, width: int, keys: np.ndarray) -> np.ndarray:
        """For keys that are starts."""
        if self._needs_no_tree(kind):
            return np.full(len(keys), 1 / max(self.mass(kind, width), 1))
        tree, total = self._tree(kind, width)
        positions, streams = np.divmod(keys, len(self._ends))
        return tree.nodes[streams * tree.span + positions % tree.span] / (total or 1)

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> int:
        """Returns how many keys were not stored."""
        # Set aside, so that an interruption drops the trees rather than leave them stale.
        held, self._trees = self._trees, {}
        ignored = trees.set_priorities(self._steps.rows, keys, priorities)
        for tree in held.values():
            trees.refresh(self._steps.rows, tree, keys, np.empty_like(keys))
        self._trees = held
        return ignored

    def returns(self, layout: Layout, gamma: float, keys: np.ndarray) -> list[np.ndarray]:
        """The returns of starts in finished episodes, and whether those were truncated."""
        self._cover_streams()
        shape = (len(self._ends), self.span)
        cache = self._returns.pop(gamma, None) or (
            memory.lazy_zeros(shape, np.float64),
            memory.lazy_zeros(shape, np.int64),
        )
        _remember(self._returns, gamma, cache)
        found = [np.empty(len(keys)), np.empty(len(keys), np.bool_)]
        fields = (layout.number_field(layout.under(name)[0]) for name in ("reward", "discount"))
        returns.episode_returns(self._steps.rows, *fields, gamma, *cache, keys, *found)
        return found

    def check_invariants(self) -> None:
        for kind, width in list(self._trees):
            tree, fresh = self._tree(kind, width)[0], self._new_tree(kind, width)
            trees.catch_up(self._steps.rows, fresh)
            assert np.array_equal(tree.nodes, fresh.nodes), "a stale tree"

    def _needs_no_tree(self, kind: int) -> bool:
        return self._alpha is None and kind == starts.WINDOW

    def _tree(self, kind: int, width: int) -> tuple[Tree, float]:
        key = (kind, width if kind in (starts.WINDOW, starts.N_STEP) else 0)
        tree = self._trees.pop(key, None)
        if tree is None or (total := trees.catch_up(self._steps.rows, tree)) < 0:
            self._cover_streams()
            tree = self._new_tree(*key)
            total = trees.catch_up(self._steps.rows, tree)
        _remember(self._trees, key, tree)
        return tree, total

    def _cover_streams(self) -> None:
        longest = int(self._steps.lengths().max())
        if longest > self.span:
            self._trees, self._returns = {}, {}
            # Steps of an eighth of a doubling waste little, and rebuilding is quick.
            step = memory.power_of_two(max(longest / 8, 64))
            self.span = min(math.ceil(longest / step) * step, self._steps.rows.capacity)

    def _new_tree(self, kind: int, width: int) -> Tree:
        levels, count = [0], len(self._ends) * self.span
        while count > 1 or len(levels) == 1:
            count = math.ceil(count / FAN_OUT)
            levels.append(levels[-1] + count * FAN_OUT)
        nodes = memory.lazy_zeros(levels[-1] + 1, np.float64)
        covered = self._steps.rows.cursors[:, [OLDEST, OLDEST]].copy()
        alpha = 1.0 if self._alpha is None else self._alpha
        return Tree(nodes, np.array(levels, np.int64), covered, self.span, kind, width, alpha)


def _remember(tables: dict, key: object, table: object) -> None:
    tables[key] = table
    if len(tables) > _KEPT_TABLES:
        del tables[next(iter(tables))]
