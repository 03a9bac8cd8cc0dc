"""A table's definition, and what it reports."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.limiting import arithmetic
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.types import NestedSpec
from replay_tf.core.tables import selectors, table_kernels
from replay_tf.core.tables.store import Counts, ItemStore
from replay_tf.core.tables.table import Signature, TableSettings
from replay_tf.reverb._checks import spec_check
from replay_tf.reverb._unsupported import AbsentError, UnsupportedError, lacks
from replay_tf.reverb.rate_limiters import Queue, RateLimiter, Stack
from replay_tf.reverb.selectors import Fifo, Lifo

_MAX_INT32 = (1 << 31) - 1


@dataclasses.dataclass
class TableInfo:
    """A table's settings and counts at one moment.

    Where Reverb has protocol buffers, this has plain objects with their main fields. Reverb's
    counts of episodes and of worker time are missing.

    Attributes:
        name: The table's name.
        sampler_options: The sampler's `is_deterministic`, `uniform`, `fifo`, `lifo`,
            `heap.min_heap` and `prioritized.priority_exponent`.
        remover_options: The same for the remover.
        max_size: The most items that the table holds.
        max_times_sampled: How often an item is sampled before it leaves, if above 0.
        rate_limiter_info: The arguments of a `RateLimiter`, and the counts
            `insert_stats.completed` and `sample_stats.completed`.
        signature: The table's signature, or None.
        current_size: The number of items, without those that the rate limiter holds up.
        num_unique_samples: How many different items have been sampled since the last reset.
    """

    name: str
    sampler_options: SimpleNamespace
    remover_options: SimpleNamespace
    max_size: int
    max_times_sampled: int
    rate_limiter_info: SimpleNamespace
    signature: NestedSpec | None
    current_size: int
    num_unique_samples: int

    def __getattr__(self, name: str) -> NoReturn:
        raise AbsentError(lacks(f"TableInfo.{name}", "current_size, or counts of your own"))


class Table:
    """A named set of items, with rules for which is sampled, which is removed, and when.

    It holds items once a `Server` has it. Unlike in Reverb, a table is in one running server at a
    time, and starts empty in the next.

    Args:
        name: The name by which clients and datasets find the table.
        sampler: Picks the item to sample. It is an instance of a class in `selectors`.
        remover: Picks the item to remove when an insert takes the table over `max_size`.
        max_size: The most items that the table holds. Memory is taken only as it fills.
        rate_limiter: Decides when inserts and samples must wait.
        max_times_sampled: An item leaves once it has been sampled so often. 0 or less is no limit.
        extensions: It must be empty, since only Reverb has extensions.
        signature: A nest of `tf.TensorSpec`s that items must fit. Writers check it, and so does a
            restore. Unlike in Reverb, a dataset checks each item against its own spec instead.

    Raises:
        InvalidArgumentError: An argument is out of range or of the wrong type, or the rate limiter
            needs more items than `max_size`.
        ReverbError: There are extensions.
    """

    def __init__(
        self,
        name: str,
        sampler: selectors.Selector,
        remover: selectors.Selector,
        max_size: int,
        rate_limiter: RateLimiter,
        max_times_sampled: int = 0,
        extensions: Sequence[object] = (),
        signature: NestedSpec | None = None,
    ) -> None:
        if extensions:
            raise UnsupportedError(lacks("table extensions", "a table without them"))
        if not (isinstance(name, str) and name):
            raise InvalidArgumentError(f"a table's name must be some text; got {name!r}")
        _require("sampler", sampler, selectors.Selector, "selectors.Uniform()")
        _require("remover", remover, selectors.Selector, "selectors.Fifo()")
        _require("rate_limiter", rate_limiter, RateLimiter, "rate_limiters.MinSize(1)")
        max_size = limits.whole_number("max_size", max_size, 1, limits.MAX_CAPACITY)
        times = limits.whole_number("max_times_sampled", max_times_sampled, -_MAX_INT32, _MAX_INT32)
        limiter = rate_limiter._settings
        if limiter.min_size > max_size:
            raise InvalidArgumentError(
                f"min_size_to_sample is {limiter.min_size:,}, which a max_size of {max_size:,} "
                "never reaches"
            )
        checks = Signature() if signature is None else _checks_for(signature, name)
        self._settings = TableSettings(
            name, sampler, remover, max_size, max(times, 0), limiter, checks
        )
        self._arguments: dict[str, Any] = dict(
            name=name,
            sampler=sampler,
            remover=remover,
            max_size=max_size,
            rate_limiter=rate_limiter,
            max_times_sampled=times,
            signature=signature,
        )

    @classmethod
    def queue(
        cls,
        name: str,
        max_size: int,
        extensions: Sequence[object] = (),
        signature: NestedSpec | None = None,
    ) -> Table:
        """Makes a table that gives each item once, oldest first.

        Args:
            name: The table's name.
            max_size: How many items it holds. Further inserts wait for a sample.
            extensions: It must be empty.
            signature: A nest of `tf.TensorSpec`s that items must fit.

        Returns:
            The table.
        """
        return cls(name, Fifo(), Fifo(), max_size, Queue(max_size), 1, extensions, signature)

    @classmethod
    def stack(
        cls,
        name: str,
        max_size: int,
        extensions: Sequence[object] = (),
        signature: NestedSpec | None = None,
    ) -> Table:
        """Makes a table that gives each item once, newest first.

        Args:
            name: The table's name.
            max_size: How many items it holds. Further inserts wait for a sample.
            extensions: It must be empty.
            signature: A nest of `tf.TensorSpec`s that items must fit.

        Returns:
            The table.
        """
        return cls(name, Lifo(), Lifo(), max_size, Stack(max_size), 1, extensions, signature)

    @property
    def name(self) -> str:
        """Returns the name by which clients and datasets find the table."""
        return self._settings.name

    @property
    def info(self) -> TableInfo:
        """Returns the table's settings and its present counts."""
        return self._info(self._store.counts(self.name))

    @functools.cached_property
    def _store(self) -> ItemStore:
        """Returns an empty store, until a server puts its own here."""
        return ItemStore([self._settings])

    def _info(self, counts: Counts) -> TableInfo:
        settings = self._settings
        return TableInfo(
            name=self.name,
            sampler_options=_options_of(settings.sampler),
            remover_options=_options_of(settings.remover),
            max_size=settings.max_size,
            max_times_sampled=self._arguments["max_times_sampled"],
            rate_limiter_info=SimpleNamespace(
                samples_per_insert=settings.limiter.samples_per_insert,
                min_size_to_sample=settings.limiter.min_size,
                min_diff=settings.limiter.min_diff,
                max_diff=settings.limiter.max_diff,
                insert_stats=SimpleNamespace(completed=counts.inserts),
                sample_stats=SimpleNamespace(completed=counts.samples),
            ),
            signature=self._arguments["signature"],
            current_size=counts.num_items,
            num_unique_samples=counts.unique_samples,
        )

    def can_sample(self, num_samples: int) -> bool:
        """Asks the rate limiter about sampling.

        Args:
            num_samples: A number of items, at least 1.

        Returns:
            Whether so many could be sampled now without a wait.
        """
        count = limits.whole_number("num_samples", num_samples, 1, _MAX_INT32)
        state = self._store.table_state(self.name)
        return bool(arithmetic.may_sample(state, state.num_items, count))

    def can_insert(self, num_inserts: int) -> bool:
        """Asks the rate limiter about inserting.

        Args:
            num_inserts: A number of items, at least 1.

        Returns:
            Whether so many could go in now without a wait.
        """
        count = limits.whole_number("num_inserts", num_inserts, 1, _MAX_INT32)
        return bool(table_kernels.admits_inserts(self._store.table_state(self.name), count))

    def replace(
        self,
        name: str | None = None,
        sampler: selectors.Selector | None = None,
        remover: selectors.Selector | None = None,
        max_size: int | None = None,
        rate_limiter: RateLimiter | None = None,
        max_times_sampled: int | None = None,
        extensions: Sequence[object] | None = None,
        signature: NestedSpec | None = None,
    ) -> Table:
        """Makes a table that is like this one, but for the arguments that are not None.

        Args:
            name: Another name.
            sampler: Another sampler.
            remover: Another remover.
            max_size: Another size.
            rate_limiter: Another rate limiter.
            max_times_sampled: Another limit on how often an item is sampled.
            extensions: It must be empty.
            signature: Another signature.

        Returns:
            The new table, which is empty and in no server.
        """
        given = dict(
            name=name,
            sampler=sampler,
            remover=remover,
            max_size=max_size,
            rate_limiter=rate_limiter,
            max_times_sampled=max_times_sampled,
            extensions=extensions,
            signature=signature,
        )
        changes = {key: value for key, value in given.items() if value is not None}
        return Table(**self._arguments | changes)

    def __repr__(self) -> str:
        return f"Table({', '.join(f'{key}={value!r}' for key, value in self._arguments.items())})"


def _checks_for(signature: NestedSpec, table: str) -> Signature:
    specs = tf.nest.flatten(signature)
    for spec in specs:
        _require("each leaf of a signature", spec, tf.TensorSpec, "tf.TensorSpec([None])")
    fields = tuple(Nest.of(signature, []).paths())
    owner = f"the signature of the table {table!r}"
    return Signature(
        fields,
        check_item=spec_check(specs, owner, fields),
        check_step=spec_check(specs, owner, fields, by_step=True),
    )


def _options_of(selector: selectors.Selector) -> SimpleNamespace:
    return SimpleNamespace(
        is_deterministic=selector.kind not in selectors.RANDOM,
        uniform=selector.kind == selectors.UNIFORM,
        fifo=selector.kind == selectors.FIFO,
        lifo=selector.kind == selectors.LIFO,
        heap=SimpleNamespace(min_heap=selector.kind == selectors.MIN_HEAP),
        prioritized=SimpleNamespace(priority_exponent=selector.priority_exponent),
    )


def _require(name: str, value: object, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be such as {example}; got {value!r}")
