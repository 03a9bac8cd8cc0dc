"""Draws starts, and keeps the tables that are derived from the rows to do so."""

import copy
import functools
from collections.abc import Callable, Generator, Hashable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replay_tf.core.errors import logger
from replay_tf.core.kernels import gaps, trees
from replay_tf.core.kernels.starts import StartRule
from replay_tf.core.kernels.trees import RANGE, Cache, Tree
from replay_tf.core.sampling.samplers import Prioritized, Sampler
from replay_tf.core.sampling.window_table import WindowTable
from replay_tf.core.store.step_table import StepTable
from replay_tf.core.support import limits, memory
from replay_tf.core.support.saving import Body, Manifest, Part, count_in

_SLACK = 1 / 8  # Of a stream's length. It wastes little, and a table is seldom built anew.
_FEWEST_SPARE_CELLS = 64
_MOST_WINDOW_TABLES = 4 * limits.MAX_VIEWS_IN_USE  # They are much smaller than trees.
_Result = TypeVar("_Result")


class CacheKey(NamedTuple):
    name: Hashable
    width: int  # Values for each step.


class _Cells(NamedTuple):
    """The shape of every table: a ring of cells for each stream, and a tree's levels over them."""

    firsts: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(cls, spans: np.ndarray) -> "_Cells":
        firsts = np.concatenate([[0], np.cumsum(spans)]).astype(np.int64)
        return cls(firsts, trees.levels_over(int(firsts[-1])))


class Distribution:
    """Not thread-safe. Its tables are caches: any of them can be dropped at any time.

    A table of None is counted in `bytes_used`, and is built at its next use.
    """

    def __init__(self, steps: StepTable, sampler: Sampler) -> None:
        self._steps = steps
        self._alpha = sampler.alpha if isinstance(sampler, Prioritized) else None
        self._streams = len(steps.rows.cursors)
        self._trees: dict[StartRule, Tree | None] = {}  # The least recently used first.
        self._caches: dict[CacheKey, Cache | None] = {}
        self._windows: dict[int, WindowTable] = {}  # By width, the oldest first.
        self._cells = _Cells.of(np.ones(self._streams))
        self._used: set[Any] = set()  # Tables, since `_swept_at` steps had been added.
        self._swept_at = 0
        self._burst_room = 0  # The spare cells that bursts have lately called for.
        self._has_warned = False

    def bytes_used(self) -> int:
        window_bytes = sum([table.bytes_used() for table in self._windows.values()])
        if not (self._trees or self._caches):
            return window_bytes
        firsts, levels = self._cells
        tree_bytes = 8 * int(levels[-1] + 1) + 16 * self._streams
        cell_bytes = sum([8 + 8 * key.width for key in self._caches])
        return window_bytes + len(self._trees) * tree_bytes + cell_bytes * int(firsts[-1])

    def is_reserved(self, rule: StartRule, cache_key: CacheKey | None) -> bool:
        """Whether `bytes_used` counts what drawing such a view takes, once this has returned."""
        if self._is_uniform_window(rule):
            if rule.reach > 1:
                self.mass(rule)  # The table grows here, if it must, and not during the draw.
            return True
        return (
            rule in self._trees
            and (cache_key is None or cache_key in self._caches)
            and trees.fits(self._steps.rows.cursors, self._cells.firsts)
        )

    def reserve(self, rule: StartRule, cache_key: CacheKey | None) -> None:
        if self._is_uniform_window(rule):
            self.mass(rule)
        else:
            self._cover_streams()
            self._use(self._trees, rule)
            if cache_key is not None:
                self._use(self._caches, cache_key)

    def tidy(self) -> None:
        """Forgets the tables that were not used while all the steps were replaced."""
        added = int(self._steps.rows.cursors["next"].sum())
        if added - self._swept_at > len(self._steps):
            self._keep(self._used)
            self._used, self._swept_at = set(), added
            self._burst_room //= 2

    def shrink(self, tolerance: float = 1 + _SLACK) -> None:
        """Follows streams that have become shorter, if the tables are so much too large."""
        for table in self._windows.values():
            table.shrink(self._steps.rows)
        lengths = self._steps.lengths()
        for_bursts = np.minimum(self._spans(), lengths + min(self._burst_room, _most_room(lengths)))
        spans = np.maximum(self._wanted_spans(), for_bursts)
        if self._cells.firsts[-1] > tolerance * spans.sum():
            self._lay_out(spans)

    def keep_latest(self) -> None:
        """Forgets the tables of all views but the last."""
        self._keep({*list(self._trees)[-1:], *list(self._caches)[-1:], *list(self._windows)[-1:]})

    def mass(self, rule: StartRule) -> float:
        """The sum over all starts of what each is drawn in proportion to."""
        if self._is_uniform_window(rule):
            return float(self._window_table(rule.reach).count(self._steps.rows))
        return self._tree(rule)[1]

    def drawable(self, rule: StartRule) -> int:
        """How many starts have a mass above 0."""
        return int(self.mass(rule) if self._alpha is None else self._tree(rule)[0].drawable[0])

    def draw(self, rule: StartRule, fractions: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
        """The keys and probabilities of the starts at `fractions`, which are overwritten."""
        keys = np.empty(len(fractions), np.int64)
        if self._is_uniform_window(rule):
            count = self._window_table(rule.reach).draw(self._steps.rows, fractions, keys)
            return (keys, fractions) if count else None
        tree, total = self._tree(rule)
        if not total:
            return None
        trees.descend(tree[:], fractions, keys)
        return keys, fractions

    def probabilities(self, rule: StartRule, keys: np.ndarray) -> np.ndarray:
        """A key that is no start gets a negative one."""
        if self._is_uniform_window(rule):
            return self._window_table(rule.reach).probabilities(self._steps.rows, keys)
        (tree, total), masses = self._tree(rule), np.empty(len(keys))
        trees.find_masses(self._steps.rows, tree, keys, masses)
        return np.divide(masses, total or 1, masses, where=masses > 0)

    def update(self, keys: np.ndarray, priorities: np.ndarray) -> int:
        """Returns how many keys were not stored."""
        change = functools.partial(trees.set_priorities, self._steps.rows, keys, priorities)
        return self.following(change, keys, anew=False)

    def following(self, change: Callable[[], _Result], keys: np.ndarray, anew: bool) -> _Result:
        """Makes a change to these steps. With `anew` it may decide which of them are starts."""
        # Set aside, so that an interruption drops the trees rather than leave them stale.
        held, self._trees = self._trees, dict.fromkeys(self._trees)
        result = change()
        for tree in filter(None, held.values()):
            trees.refresh(self._steps.rows, tree, keys, anew, np.empty_like(keys))
        self._trees = held
        return result

    def forget_gaps_after(self, keys: np.ndarray) -> None:
        """Drops what is known of gaps, if new discounts for these steps could change that."""
        if gaps.is_any_cut_off(self._steps.rows, keys):
            self._steps.rows.cursors["gapless_stop"] = 0
            self._windows = {}
            self._trees = {
                rule: tree if rule.by_episodes else None for rule, tree in self._trees.items()
            }

    def empty_caches(self) -> None:
        self._caches = dict.fromkeys(self._caches)

    def cache(self, key: CacheKey) -> Cache:
        self._cover_streams()
        firsts, cells = self._cells.firsts, int(self._cells.firsts[-1])
        cache = self._caches[key] = self._use(self._caches, key) or Cache(
            firsts, memory.lazy_zeros((cells, key.width), float), memory.lazy_zeros(cells, np.int64)
        )
        return cache

    def capture(self) -> Part:
        """Each stream's span of cells. They order a tree's leaves, and so its draws."""
        return Part.of(self._spans())

    def read(self, manifest: Manifest, body: Body) -> Generator[np.ndarray, None, None]:
        if "span" in manifest:  # Format 1 has one for all streams.
            spans = np.full(self._streams, count_in(manifest, "span"))
        else:
            yield (spans := body.array((self._streams,), np.int64, "spans"))
        self._lay_out(spans.clip(1, self._steps.rows.capacity))

    def check_invariants(self) -> None:
        for tree in filter(None, self._trees.values()):
            fresh = self._new_tree(tree.rule)
            if min(trees.catch_up(self._steps.rows[:], one[:]) for one in (tree, fresh)) >= 0:
                assert np.array_equal(tree.nodes, fresh.nodes), "a stale tree"
                leaves = tree.nodes[: tree.levels[1]]
                assert tree.drawable == np.count_nonzero(leaves), "a wrong count of starts"
        for width, table in self._windows.items():
            fresh_count = WindowTable(self._streams, width).count(self._steps.rows)
            assert copy.deepcopy(table).count(self._steps.rows) == fresh_count, "a stale table"

    def _is_uniform_window(self, rule: StartRule) -> bool:
        """Tells whether a `WindowTable` serves the rule, in place of a tree."""
        return self._alpha is None and not (rule.test or rule.by_episodes or rule.lead)

    def _window_table(self, width: int) -> WindowTable:
        self._used.add(width)
        if width not in self._windows:
            if len(self._windows) == _MOST_WINDOW_TABLES:
                del self._windows[next(iter(self._windows))]
            self._windows[width] = WindowTable(self._streams, width)
        return self._windows[width]

    def _spans(self) -> np.ndarray:
        return np.diff(self._cells.firsts)

    def _tree(self, rule: StartRule) -> tuple[Tree, float]:
        tree = self._use(self._trees, rule)
        if tree is None or (total := trees.catch_up(self._steps.rows[:], tree[:])) < 0:
            self._cover_streams()
            tree = self._trees[rule] = self._new_tree(rule)
            total = trees.catch_up(self._steps.rows[:], tree[:])
        return tree, total

    def _use(self, tables: dict, key: Any) -> Any:
        self._used.add(key)
        table = tables[key] = tables.pop(key, None)
        if len(tables) > limits.MAX_VIEWS_IN_USE:
            self._used.discard(oldest := next(iter(tables)))
            del tables[oldest]
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "More than %d views are in use. Sampling one that is not among the latest %d "
                    "takes a pass over every step.",
                    *[limits.MAX_VIEWS_IN_USE] * 2,
                )
        return table

    def _keep(self, keys: set) -> None:
        self._trees = {key: tree for key, tree in self._trees.items() if key in keys}
        self._caches = {key: cache for key, cache in self._caches.items() if key in keys}
        self._windows = {key: table for key, table in self._windows.items() if key in keys}

    def _cover_streams(self) -> None:
        if trees.fits(self._steps.rows.cursors, self._cells.firsts):
            return
        lengths, spans, wanted = self._steps.lengths(), self._spans(), self._wanted_spans()
        excess = np.maximum(lengths - spans, 0)
        # Streams take turns to get bursts of steps. If a burst is too small to pay for new tables,
        # every stream gets room for a few, or each turn would have them built again.
        is_small = excess + _SLACK * lengths < lengths.sum() / 32
        room = 4 * int((excess * is_small).max())
        self._burst_room = max(self._burst_room, room)
        for_bursts = np.minimum(spans + room, lengths + _most_room(lengths))
        for_catching_up = 2 * lengths * (excess > 0)
        roomy = np.minimum(np.maximum(for_bursts, for_catching_up), wanted.max())
        self._lay_out(np.maximum.reduce([spans, wanted, roomy]))

    def _wanted_spans(self) -> np.ndarray:
        lengths = self._steps.lengths()
        least = max(_SLACK * lengths.sum(), _FEWEST_SPARE_CELLS) / self._streams
        spare = np.ceil(np.maximum(_SLACK * lengths, least)).astype(np.int64)
        return np.minimum(lengths + spare, self._steps.rows.capacity)

    def _lay_out(self, spans: np.ndarray) -> None:
        self._trees, self._caches = dict.fromkeys(self._trees), dict.fromkeys(self._caches)
        self._cells = _Cells.of(spans)

    def _new_tree(self, rule: StartRule) -> Tree:
        firsts, levels = self._cells
        nodes = memory.lazy_zeros(int(levels[-1]) + 1, np.float64)
        covered = self._steps.rows.cursors["oldest"].repeat(2).view(RANGE)
        alpha = 1.0 if self._alpha is None else self._alpha
        return Tree(nodes, levels, covered, firsts, rule, alpha, np.zeros(1, np.int64))


def _most_room(lengths: np.ndarray) -> int:
    """For each stream. It keeps the tables in proportion to the steps."""
    return int(3 * lengths.mean())
