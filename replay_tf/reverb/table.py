"""A table's definition, and what it reports."""

import contextlib
import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import Nest
from replay_tf.core.tables import changes
from replay_tf.core.tables.item_layouts import Check, Columns, accept
from replay_tf.core.tables.store import ItemStore
from replay_tf.core.tables.table import Settings
from replay_tf.reverb.errors import absent, unsupported
from replay_tf.reverb.rate_limiters import Queue, RateLimiter, Stack
from replay_tf.reverb.samples import checker
from replay_tf.reverb.selectors import Fifo, Lifo, Selector

_MOST = (1 << 31) - 1


@dataclasses.dataclass
class TableInfo:
    name: str
    sampler_options: Any
    remover_options: Any
    max_size: int
    max_times_sampled: int
    rate_limiter_info: Any
    signature: Any
    current_size: int
    num_unique_samples: int

    def __getattr__(self, name: str) -> Any:
        raise absent(f"TableInfo.{name}", "current_size, or counts of your own")


class Table:
    def __init__(
        self,
        name: str,
        sampler: Selector,
        remover: Selector,
        max_size: int,
        rate_limiter: RateLimiter,
        max_times_sampled: int = 0,
        extensions: Sequence = (),
        signature: Any = None,
    ) -> None:
        if extensions:
            raise unsupported("table extensions", "a table without them")
        if not (isinstance(name, str) and name):
            raise InvalidArgumentError(f"a table's name must be some text; got {name!r}")
        _require("sampler", sampler, Selector, "selectors.Uniform()")
        _require("remover", remover, Selector, "selectors.Fifo()")
        _require("rate_limiter", rate_limiter, RateLimiter, "rate_limiters.MinSize(1)")
        size = limits.whole_number("max_size", max_size, 1, limits.MAX_CAPACITY)
        times = limits.whole_number("max_times_sampled", max_times_sampled, -_MOST, _MOST)
        if (needed := rate_limiter.pacing.min_size) > size:
            raise InvalidArgumentError(
                f"min_size_to_sample is {needed:,}, which a max_size of {size:,} never reaches"
            )
        self.check_item: Check = accept
        self.check_step: Check = accept
        fields: list[str] = []
        if signature is not None:
            specs, whose = tf.nest.flatten(signature), f"the signature of the table {name!r}"
            for spec in specs:
                _require("each leaf of a signature", spec, tf.TensorSpec, "tf.TensorSpec([None])")
            fields = Nest.of(signature, []).paths()
            self.check_item = checker(specs, whose, fields=fields)
            self.check_step = checker(specs, whose, by_step=True, fields=fields)
        self.settings = Settings(
            name,
            size,
            max(times, 0),
            rate_limiter.pacing,
            sampler.setting(),
            remover.setting(),
            fields=tuple(fields),
            check_restored=functools.partial(_check_restored, self.check_item, self.check_step),
        )
        self._given: dict[str, Any] = dict(
            name=name,
            sampler=sampler,
            remover=remover,
            max_size=size,
            rate_limiter=rate_limiter,
            max_times_sampled=times,
            signature=signature,
        )
        self._store = ItemStore([self.settings])  # Empty, until a server takes the table.
        self._service: Callable[[], Any] = lambda: None

    @classmethod
    def queue(
        cls, name: str, max_size: int, extensions: Sequence = (), signature: Any = None
    ) -> "Table":
        order, limiter = Fifo(), Queue(max_size)
        return cls(name, order, order, max_size, limiter, 1, extensions, signature)

    @classmethod
    def stack(
        cls, name: str, max_size: int, extensions: Sequence = (), signature: Any = None
    ) -> "Table":
        order, limiter = Lifo(), Stack(max_size)
        return cls(name, order, order, max_size, limiter, 1, extensions, signature)

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def info(self) -> TableInfo:
        counts, given, pacing = self._store.counts(self.name), self._given, self.settings.pacing
        limiter = types.SimpleNamespace(
            samples_per_insert=pacing.samples_per_insert,
            min_size_to_sample=pacing.min_size,
            min_diff=pacing.min_diff,
            max_diff=pacing.max_diff,
            insert_stats=types.SimpleNamespace(completed=counts["inserts"]),
            sample_stats=types.SimpleNamespace(completed=counts["samples"]),
        )
        options = given["sampler"].options(), given["remover"].options()
        sizes = given["max_size"], given["max_times_sampled"]
        now = counts["size"], counts["unique_samples"]
        return TableInfo(self.name, *options, *sizes, limiter, given["signature"], *now)

    def can_sample(self, num_samples: int) -> bool:
        count = limits.whole_number("num_samples", num_samples, 1, _MOST)
        return self._store.allows(self.name, changes.may_sample, count)

    def can_insert(self, num_inserts: int) -> bool:
        count = limits.whole_number("num_inserts", num_inserts, 1, _MOST)
        return self._store.allows(self.name, changes.may_insert, count)

    def replace(self, *arguments: Any, **keywords: Any) -> "Table":
        """A new, empty table, which is like this one but for the arguments that are not None."""
        given = inspect.signature(Table).bind_partial(*arguments, **keywords).arguments
        return Table(**self._given | {key: one for key, one in given.items() if one is not None})

    def check_is_free(self) -> None:
        if self._service() and not self._store.why_closed:
            raise InvalidArgumentError(
                f"the table {self.name!r} belongs to a running server; stop that, or pass "
                "table.replace() for an empty one like it"
            )

    def join(self, service: Any) -> None:
        self._store, self._service = service.store, weakref.ref(service)

    def __repr__(self) -> str:
        return f"Table({', '.join(f'{key}={value!r}' for key, value in self._given.items())})"


def _check_restored(
    check_item: Check, check_step: Check, layout: Layout, columns: Columns, length: int
) -> None:
    """An item of one step may be from `Client.insert`, whose signatures have no time axis."""
    if length == 1:
        with contextlib.suppress(InvalidArgumentError):
            return check_step(layout, columns, length)
    return check_item(layout, columns, length)


def _require(name: str, value: Any, kind: type, example: str) -> None:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} must be such as {example}; got {value!r}")
