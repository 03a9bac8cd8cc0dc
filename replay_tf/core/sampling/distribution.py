"""Keeps the tables that one buffer derives from its rows in order to sample them."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.errors import logger
from replay_tf.core.jit.structs import Packed
from replay_tf.core.sampling import rings, sum_tree, window_table
from replay_tf.core.sampling.packed_tables import TABLE_ENTRY
from replay_tf.core.sampling.rings import CACHE, Cache, CacheKey
from replay_tf.core.sampling.samplers import Prioritized, Sampler
from replay_tf.core.sampling.starts import FINDERS, FOLLOWERS, OUTGROWN, StartRule
from replay_tf.core.snapshots.saving import Body, Manifest, Part, Reading, count_in
from replay_tf.core.steps import gaps
from replay_tf.core.steps.step_table import StepTable

_MOST_WINDOW_TABLES = 4 * limits.MAX_VIEWS_IN_USE  # They are much smaller than trees.
_TableKey = StartRule | CacheKey
_table_ids: dict[_TableKey, int] = {}
_new_ids = itertools.count()


def table_id(key: _TableKey) -> int:
    """Returns the number by which kernels find the table for a rule or a cache, in any buffer."""
    return _table_ids.setdefault(key, next(_new_ids))


class _Shape(NamedTuple):
    """The shape that all trees and caches of a buffer have."""

    ring_offsets: np.ndarray  # Where each stream's ring of cells starts, and where the last ends.
    levels: np.ndarray  # Where each level of a tree over those cells starts.


class Distribution:
    """The sampling tables of one buffer, for the views that are in use. It is not thread-safe.

    There are three kinds. Uniform windows are drawn from a `WindowTable`, and all other starts from
    a sum tree. A view with a `Lookup` also has a `Cache`. All follow from the rows, so any of them
    may be dropped at any time.

    A tree or a cache of None is reserved: `bytes_used` counts it, and its next use builds it.
    """

    def __init__(self, steps: StepTable, sampler: Sampler) -> None:
        self._steps = steps
        self._alpha = sampler.alpha if isinstance(sampler, Prioritized) else None
        self._streams = len(steps.rows.cursors)
        # Trees and caches are in the order of their last use, and window tables in that of age.
        self._trees: dict[StartRule, Packed[sum_tree.Tree] | None] = {}
        self._caches: dict[CacheKey, Packed[Cache] | None] = {}
        self._windows: dict[StartRule, window_table.WindowTable] = {}
        self._resize_rings(np.ones(self._streams))
        self._burst_room = 0  # The most that `rings.room_for_bursts` has lately asked for.
        self._used: set[_TableKey] = set()  # The tables that were used since the last sweep.
        self._added_at_sweep = 0  # How many steps had been added by then.
        self._has_warned = False
        # What `entries` last returned, and the key of each of its entries.
        self._entries = np.zeros(0, TABLE_ENTRY)
        self._entry_keys: list[_TableKey] = []

    def total_weight(self, rule: StartRule) -> float:
        """Returns the sum of the weights of a rule's starts, and builds its table if need be."""
        if self._has_window_table(rule):
            return float(self._window_table(rule).count(self._steps.rows))
        return float(self._tree(rule).nodes[-1])

    def count_starts(self, rule: StartRule) -> int:
        """Returns how many of a rule's starts can be drawn, and builds its table if need be."""
        if self._has_window_table(rule):
            return self._window_table(rule).count(self._steps.rows)
        return int(self._tree(rule).drawable[0])

    def probabilities(self, rule: StartRule, keys: np.ndarray) -> np.ndarray:
        """Returns each key's probability of being drawn, or -1 if it is no start."""
        if self._has_window_table(rule):
            return self._window_table(rule).probabilities(self._steps.rows, keys)
        probabilities = np.empty(len(keys))
        sum_tree.probabilities(self._steps.rows, self._tree(rule), keys, probabilities)
        return probabilities

    def build_cache(self, key: CacheKey) -> None:
        """Makes sure that the cache exists, with a cell for every step."""
        self._grow_rings()
        self._reserve(self._caches, key)
        if self._caches[key] is None:
            cells = int(self._shape.ring_offsets[-1])
            values = memory.lazy_zeros((cells, key.width), float)
            tags = memory.lazy_zeros(cells, np.int64)
            self._caches[key] = CACHE.pack(Cache(self._shape.ring_offsets, values, tags))

    def built(self) -> set[Packed | None]:
        """Returns the tables that exist now, so that the caller can tell when they change."""
        windows = [table.packed for table in self._windows.values()]
        return {*self._trees.values(), *self._caches.values(), *windows}

    def entries(self) -> np.ndarray:
        """Returns a TABLE_ENTRY for each table that is built. Kernels record their uses in it."""
        self._collect_kernel_uses()
        windows = {rule: table.packed for rule, table in self._windows.items()}
        tables: dict = {**windows, **self._trees, **self._caches}
        keys = [key for key, packed in tables.items() if packed]
        entries = np.zeros(len(keys), TABLE_ENTRY)
        for entry, key in zip(entries, keys):
            entry["id"] = table_id(key)
            entry["address"] = tables[key].address
            if isinstance(key, StartRule):
                module = window_table if key in windows else sum_tree
                entry["follow"] = FOLLOWERS.address_of(module.follow)
                entry["find"] = FINDERS.address_of(module.find)
        self._entries, self._entry_keys = entries, keys
        return entries

    def tree_addresses(self) -> np.ndarray:
        """Returns where the trees are, all of which must follow a change of priorities."""
        return np.array([tree.address for tree in self._trees.values() if tree], np.int64)

    def bytes_used(self) -> int:
        window_bytes = sum([table.bytes_used() for table in self._windows.values()])
        if not (self._trees or self._caches):
            return window_bytes
        ring_offsets, levels = self._shape
        tree_bytes = 8 * int(levels[-1] + 1) + sum_tree.RANGE.itemsize * self._streams
        cell_bytes = sum([8 + 8 * key.width for key in self._caches])
        return window_bytes + len(self._trees) * tree_bytes + cell_bytes * int(ring_offsets[-1])

    def is_reserved(self, rule: StartRule, cache_key: CacheKey | None) -> bool:
        """Tells whether `bytes_used` now counts all that it takes to draw such a view."""
        if self._has_window_table(rule):
            if rule.lookahead > 1:  # If its table must grow, that is here and not in the draw.
                self.total_weight(rule)
            return True
        return (
            rule in self._trees
            and (cache_key is None or cache_key in self._caches)
            and rings.fits(self._steps.rows.cursors, self._shape.ring_offsets)
        )

    def reserve(self, rule: StartRule, cache_key: CacheKey | None) -> None:
        """Has `bytes_used` count a view's tables, so that room is made before they are built."""
        if self._has_window_table(rule):
            self.total_weight(rule)
        else:
            self._grow_rings()
            self._reserve(self._trees, rule)
            if cache_key is not None:
                self._reserve(self._caches, cache_key)

    def compact(self) -> None:
        """Drops the tables that went unused for as long as it took to replace all the steps."""
        added = int(self._steps.rows.cursors["next"].sum())
        if added - self._added_at_sweep > len(self._steps):
            self._collect_kernel_uses()
            self._keep_only(self._used)
            self._added_at_sweep = added
            self._used = set()
            self._burst_room //= 2

    def shrink(self, tolerance: float = 1 + rings.HEADROOM) -> None:
        """Makes the tables smaller, if they are over `tolerance` times what the streams need."""
        rows = self._steps.rows
        for table in self._windows.values():
            table.shrink(rows)
        old = np.diff(self._shape.ring_offsets)
        new = rings.shrunk(old, self._steps.lengths(), rows.capacity, self._burst_room)
        if old.sum() > tolerance * new.sum():
            self._resize_rings(new)

    def keep_latest(self) -> None:
        """Drops all but the latest table of each kind."""
        self._collect_kernel_uses()
        self._keep_only(
            {*list(self._trees)[-1:], *list(self._caches)[-1:], *list(self._windows)[-1:]}
        )

    def rechecking_starts(self, change: Callable[[], object], keys: np.ndarray) -> None:
        """Makes a change to these steps, and then checks again which of them are starts."""
        # The trees are set aside, so that an interruption drops them rather than leave them stale.
        trees = self._trees
        self._trees = dict.fromkeys(trees)
        change()
        for tree in filter(None, trees.values()):
            sum_tree.refresh(self._steps.rows, tree.value, keys, True, np.empty_like(keys))
        self._trees = trees

    def forget_gaps_after(self, keys: np.ndarray) -> None:
        """Drops what is known of gaps, if new discounts for these steps could change that."""
        if gaps.is_any_cut_off(self._steps.rows, keys):
            self._steps.rows.cursors["gapless_stop"] = 0
            self._windows = {}
            self._trees = {
                rule: tree if rule.within_episode else None for rule, tree in self._trees.items()
            }

    def empty_caches(self) -> None:
        self._caches = dict.fromkeys(self._caches)

    def get_state(self) -> Part:
        """Returns the sizes of the rings. They order a tree's leaves, and so decide its draws."""
        return Part.of(np.diff(self._shape.ring_offsets))

    def read_state(self, manifest: Manifest, body: Body) -> Reading[None]:
        if "span" in manifest:  # Format 1 has one size for all streams.
            sizes = np.full(self._streams, count_in(manifest, "span"))
        else:
            sizes = body.array((self._streams,), np.int64, "spans")
            yield sizes
        self._resize_rings(sizes.clip(1, self._steps.rows.capacity))

    def _has_window_table(self, rule: StartRule) -> bool:
        """Tells whether the starts are those of plain windows, and are drawn uniformly."""
        return self._alpha is None and not (rule.test or rule.within_episode or rule.lookback)

    def _window_table(self, rule: StartRule) -> window_table.WindowTable:
        self._used.add(rule)
        if rule not in self._windows:
            if len(self._windows) == _MOST_WINDOW_TABLES:
                del self._windows[next(iter(self._windows))]
            self._windows[rule] = window_table.WindowTable(self._streams, rule.lookahead)
        return self._windows[rule]

    def _tree(self, rule: StartRule) -> sum_tree.Tree:
        """Returns the rule's tree, once it has caught up with the rows."""
        self._reserve(self._trees, rule)
        tree = self._trees[rule]
        if tree is None or sum_tree.follow(self._steps.rows, tree.address) == OUTGROWN:
            self._grow_rings()
            tree = self._trees[rule] = self._new_tree(rule)
            sum_tree.follow(self._steps.rows, tree.address)
        return tree.value

    def _new_tree(self, rule: StartRule) -> Packed[sum_tree.Tree]:
        """Returns a tree that covers no step yet."""
        tree = sum_tree.Tree(
            nodes=memory.lazy_zeros(int(self._shape.levels[-1]) + 1, np.float64),
            levels=self._shape.levels,
            covered=self._steps.rows.cursors["oldest"].repeat(2).view(sum_tree.RANGE),
            ring_offsets=self._shape.ring_offsets,
            rule=rule,
            alpha=1.0 if self._alpha is None else self._alpha,
            drawable=np.zeros(1, np.int64),
        )
        return sum_tree.TREE.pack(tree)

    def _reserve(self, tables: dict, key: _TableKey) -> None:
        """Makes `key` the latest used of the trees or caches. Past the limit, the earliest goes."""
        if key not in tables:
            self._collect_kernel_uses()
        self._used.add(key)
        tables[key] = tables.pop(key, None)
        if len(tables) > limits.MAX_VIEWS_IN_USE:
            earliest = next(iter(tables))
            self._used.discard(earliest)
            del tables[earliest]
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "More than %(most)d views are in use. Sampling one that is not among the "
                    "latest %(most)d takes a pass over every step.",
                    {"most": limits.MAX_VIEWS_IN_USE},
                )

    def _collect_kernel_uses(self) -> None:
        """Counts the uses that kernels have recorded, as if Python had made them in that order."""
        last_uses = self._entries["last_use"]
        for place in sorted(np.flatnonzero(last_uses), key=last_uses.__getitem__):
            key = self._entry_keys[place]
            self._used.add(key)
            if isinstance(key, CacheKey) and key in self._caches:
                self._caches[key] = self._caches.pop(key)
            elif isinstance(key, StartRule) and key in self._trees:
                self._trees[key] = self._trees.pop(key)
        last_uses.fill(0)

    def _keep_only(self, keys: set[_TableKey]) -> None:
        self._trees = {key: tree for key, tree in self._trees.items() if key in keys}
        self._caches = {key: cache for key, cache in self._caches.items() if key in keys}
        self._windows = {key: table for key, table in self._windows.items() if key in keys}

    def _grow_rings(self) -> None:
        """Makes sure that every step has a cell."""
        if not rings.fits(self._steps.rows.cursors, self._shape.ring_offsets):
            sizes = np.diff(self._shape.ring_offsets)
            lengths = self._steps.lengths()
            burst_room = rings.room_for_bursts(sizes, lengths)
            self._burst_room = max(self._burst_room, burst_room)
            self._resize_rings(rings.grown(sizes, lengths, self._steps.rows.capacity, burst_room))

    def _resize_rings(self, sizes: np.ndarray) -> None:
        """Gives the rings these sizes. The trees and caches are dropped, but stay reserved."""
        self._trees = dict.fromkeys(self._trees)
        self.empty_caches()
        ring_offsets = np.concatenate([[0], np.cumsum(sizes)]).astype(np.int64)
        self._shape = _Shape(ring_offsets, sum_tree.levels_over(int(ring_offsets[-1])))
