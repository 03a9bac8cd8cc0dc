"""Keeps the tables that are derived from the rows to draw starts."""

import itertools
from collections.abc import Callable, Generator, Hashable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.errors import logger
from replay_tf.core.jit.structs import Packed
from replay_tf.core.sampling import sum_tree, window_table
from replay_tf.core.sampling.packed_tables import LISTED_TABLE
from replay_tf.core.sampling.samplers import Prioritized, Sampler
from replay_tf.core.sampling.starts import FINDERS, FOLLOWERS, OUTGROWN, StartRule
from replay_tf.core.sampling.sum_tree import CACHE, RANGE, TREE, Cache, Tree
from replay_tf.core.sampling.window_table import WindowTable
from replay_tf.core.snapshots.saving import Body, Manifest, Part, count_in
from replay_tf.core.steps import gaps
from replay_tf.core.steps.step_table import StepTable

_SLACK = 1 / 8  # Of a stream's length. It wastes little, and a table is seldom built anew.
_FEWEST_SPARE_CELLS = 64
_MOST_WINDOW_TABLES = 4 * limits.MAX_VIEWS_IN_USE  # They are much smaller than trees.
_Result = TypeVar("_Result")


class CacheKey(NamedTuple):
    name: Hashable
    width: int  # Values for each step.


_table_ids: dict[StartRule | CacheKey | None, int] = {}
_new_ids = itertools.count()


def table_id(key: StartRule | CacheKey | None) -> int:
    """Returns the number by which kernels find the table for a rule or a cache, in any buffer."""
    return _table_ids.setdefault(key, next(_new_ids))


class _Cells(NamedTuple):
    """The shape of every table: a ring of cells for each stream, and a tree's levels over them."""

    firsts: np.ndarray
    levels: np.ndarray

    @classmethod
    def of(cls, spans: np.ndarray) -> "_Cells":
        firsts = np.concatenate([[0], np.cumsum(spans)]).astype(np.int64)
        return cls(firsts, sum_tree.levels_over(int(firsts[-1])))


class Distribution:
    """Not thread-safe. Its tables are caches: any of them can be dropped at any time.

    A table of None is counted in `bytes_used`, and is built at its next use.
    """

    def __init__(self, steps: StepTable, sampler: Sampler) -> None:
        self._steps = steps
        self._alpha = sampler.alpha if isinstance(sampler, Prioritized) else None
        self._streams = len(steps.rows.cursors)
        self._trees: dict[StartRule, Packed[Tree] | None] = {}  # The least recently used first.
        self._caches: dict[CacheKey, Packed[Cache] | None] = {}
        self._windows: dict[StartRule, WindowTable] = {}  # The oldest first.
        self._cells = _Cells.of(np.ones(self._streams))
        self._used: set[Any] = set()  # Tables, since `_swept_at` steps had been added.
        self._swept_at = 0
        self._burst_room = 0  # The spare cells that bursts have lately called for.
        self._has_warned = False
        self._listed = np.zeros(0, LISTED_TABLE)  # As `listed` last gave it, and its tables' keys.
        self._listed_keys: list[StartRule | CacheKey] = []

    def built(self) -> set[Packed | None]:
        """Returns the tables that exist now, so that the caller can tell when they change."""
        windows = [table.packed for table in self._windows.values()]
        return {*self._trees.values(), *self._caches.values(), *windows}

    def listed(self) -> np.ndarray:
        """Returns the tables as kernels find them. Kernels note in it which ones they use."""
        self._note_uses()
        rows: dict[StartRule | CacheKey, tuple[int, int, int]] = {}
        for rule, windows in self._windows.items():
            rows[rule] = windows.packed.address, *_functions(window_table)
        for rule, tree in self._trees.items():
            if tree:
                rows[rule] = tree.address, *_functions(sum_tree)
        for key, cache in self._caches.items():
            if cache:
                rows[key] = cache.address, 0, 0
        listed = np.array([(table_id(key), *row, 0) for key, row in rows.items()], LISTED_TABLE)
        self._listed, self._listed_keys = listed, list(rows)
        return listed

    def tree_addresses(self) -> np.ndarray:
        """Returns where the trees are, all of which must follow a change of priorities."""
        return np.array([tree.address for tree in self._trees.values() if tree], np.int64)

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
                self.total_weight(
                    rule
                )  # The table grows here, if it must, and not during the draw.
            return True
        return (
            rule in self._trees
            and (cache_key is None or cache_key in self._caches)
            and sum_tree.fits(self._steps.rows.cursors, self._cells.firsts)
        )

    def reserve(self, rule: StartRule, cache_key: CacheKey | None) -> None:
        if self._is_uniform_window(rule):
            self.total_weight(rule)
        else:
            self._cover_streams()
            self._use(self._trees, rule)
            if cache_key is not None:
                self._use(self._caches, cache_key)

    def compact(self) -> None:
        """Forgets the tables that were not used while all the steps were replaced."""
        added = int(self._steps.rows.cursors["next"].sum())
        if added - self._swept_at > len(self._steps):
            self._note_uses()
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
        self._note_uses()
        self._keep({*list(self._trees)[-1:], *list(self._caches)[-1:], *list(self._windows)[-1:]})

    def total_weight(self, rule: StartRule) -> float:
        """The sum over all starts of what each is drawn in proportion to."""
        if self._is_uniform_window(rule):
            return float(self._window_table(rule).count(self._steps.rows))
        return float(self._tree(rule).nodes[-1])

    def probabilities(self, rule: StartRule, keys: np.ndarray) -> np.ndarray:
        """A key that is no start gets a negative one."""
        if self._is_uniform_window(rule):
            return self._window_table(rule).probabilities(self._steps.rows, keys)
        tree, masses = self._tree(rule), np.empty(len(keys))
        sum_tree.find_masses(self._steps.rows, tree, keys, masses)
        return np.divide(masses, tree.nodes[-1] or 1, masses, where=masses > 0)

    def judging_anew(self, change: Callable[[], _Result], keys: np.ndarray) -> _Result:
        """Makes a change to these steps, which may decide which of them are starts."""
        # Set aside, so that an interruption drops the trees rather than leave them stale.
        held, self._trees = self._trees, dict.fromkeys(self._trees)
        result = change()
        for tree in filter(None, held.values()):
            sum_tree.refresh(self._steps.rows, tree.value, keys, True, np.empty_like(keys))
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

    def build_cache(self, key: CacheKey) -> None:
        """Makes sure that the cache exists, with a cell for every step."""
        self._cover_streams()
        if self._use(self._caches, key) is None:
            firsts, cells = self._cells.firsts, int(self._cells.firsts[-1])
            values = memory.lazy_zeros((cells, key.width), float)
            self._caches[key] = CACHE.pack(
                Cache(firsts, values, memory.lazy_zeros(cells, np.int64))
            )

    def get_state(self) -> Part:
        """Each stream's span of cells. They order a tree's leaves, and so its draws."""
        return Part.of(self._spans())

    def read_state(self, manifest: Manifest, body: Body) -> Generator[np.ndarray, None, None]:
        if "span" in manifest:  # Format 1 has one for all streams.
            spans = np.full(self._streams, count_in(manifest, "span"))
        else:
            yield (spans := body.array((self._streams,), np.int64, "spans"))
        self._lay_out(spans.clip(1, self._steps.rows.capacity))

    def check_invariants(self) -> None:
        rows = self._steps.rows
        for packed in filter(None, self._trees.values()):
            tree, fresh = packed.value, self._new_tree(packed.value.rule)
            if OUTGROWN not in [sum_tree.follow(rows, one.address) for one in (packed, fresh)]:
                assert np.array_equal(tree.nodes, fresh.value.nodes), "a stale tree"
                leaves = tree.nodes[: tree.levels[1]]
                assert tree.drawable == np.count_nonzero(leaves), "a wrong count of starts"
        for rule, table in self._windows.items():
            fresh_count = WindowTable(self._streams, rule.reach).count(rows)
            assert table.copy().count(rows) == fresh_count, "a stale table"

    def _is_uniform_window(self, rule: StartRule) -> bool:
        """Tells whether a `WindowTable` serves the rule, in place of a tree."""
        return self._alpha is None and not (rule.test or rule.by_episodes or rule.lead)

    def _window_table(self, rule: StartRule) -> WindowTable:
        self._used.add(rule)
        if rule not in self._windows:
            if len(self._windows) == _MOST_WINDOW_TABLES:
                del self._windows[next(iter(self._windows))]
            self._windows[rule] = WindowTable(self._streams, rule.reach)
        return self._windows[rule]

    def _spans(self) -> np.ndarray:
        return np.diff(self._cells.firsts)

    def _tree(self, rule: StartRule) -> Tree:
        """Returns the rule's tree, once it has caught up with the rows."""
        tree = self._use(self._trees, rule)
        if tree is None or sum_tree.follow(self._steps.rows, tree.address) == OUTGROWN:
            self._cover_streams()
            tree = self._trees[rule] = self._new_tree(rule)
            sum_tree.follow(self._steps.rows, tree.address)
        return tree.value

    def _note_uses(self) -> None:
        """Takes over what kernels have noted, as if Python had used those tables in that order."""
        uses = self._listed["last_use"]
        for place in sorted(np.flatnonzero(uses), key=uses.__getitem__):
            self._used.add(key := self._listed_keys[place])
            if isinstance(key, CacheKey) and key in self._caches:
                self._caches[key] = self._caches.pop(key)
            elif isinstance(key, StartRule) and key in self._trees:
                self._trees[key] = self._trees.pop(key)
        uses.fill(0)

    def _use(self, tables: dict, key: Any) -> Any:
        if key not in tables:
            self._note_uses()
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
        if sum_tree.fits(self._steps.rows.cursors, self._cells.firsts):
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

    def _new_tree(self, rule: StartRule) -> Packed[Tree]:
        firsts, levels = self._cells
        nodes = memory.lazy_zeros(int(levels[-1]) + 1, np.float64)
        covered = self._steps.rows.cursors["oldest"].repeat(2).view(RANGE)
        alpha = 1.0 if self._alpha is None else self._alpha
        return TREE.pack(Tree(nodes, levels, covered, firsts, rule, alpha, np.zeros(1, np.int64)))


def _functions(kind: ModuleType) -> tuple[int, int]:
    """Returns the addresses of `follow` and `find`, for the module of one kind of table."""
    return FOLLOWERS.address_of(kind.follow), FINDERS.address_of(kind.find)


def _most_room(lengths: np.ndarray) -> int:
    """For each stream. It keeps the tables in proportion to the steps."""
    return int(3 * lengths.mean())
