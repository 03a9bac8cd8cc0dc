"""Batches that are shared out over several buffers."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import InvalidArgumentError, NotEnoughDataError
from replay_tf.core.interfaces import BatchSource
from replay_tf.core.kernels.jit import kernel
from replay_tf.core.kernels.keys import key_of, stream_and_position
from replay_tf.core.options import require_prioritized
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.merging import merged, placed
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.sampling.slabs import Allocate, RecurringSlabs, SlabPool
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import named
from replay_tf.core.store.changes import checked_values
from replay_tf.core.support import limits
from replay_tf.core.support.locks import new_lock

_GOLDEN = (math.sqrt(5) - 1) / 2  # Its multiples spread over 0 to 1 the most evenly.
_ROUNDING = 1e-6  # Shares may come as float32.
_UNIFORM = samplers.Uniform()
_Shares = list[tuple[int, float]]  # Each buffer that has one, and the sum of shares up to it.


class MixedSource(BatchSource):
    """Thread-safe. Its keys are made as if each buffer were a stream, and its keys positions."""

    def __init__(self, buffers: Sequence[Buffer], shares: Any) -> None:
        self.buffers, self.layout = list(buffers), buffers[0].layout
        for number, buffer in enumerate(buffers):
            _check_alike(self.layout, buffer.layout, number)
        self.is_prioritized = any(buffer.is_prioritized for buffer in buffers)
        self.plan = planner(self.layout, False)
        self._fixed = None if callable(shares) else _checked_shares(shares, len(buffers))
        self.shares: Any = shares if callable(shares) else [*map(float, shares)]
        self.batches_drawn = 0
        self._takes_count = samplers.needs_an_argument(shares)
        self._scheduled: tuple[int, _Shares] = -1, []
        self._is_limited = any(buffer.options.rate_limiter for buffer in buffers)
        streams = {buffer.options.num_streams for buffer in buffers}
        self._streams = streams.pop() if len(streams) == 1 else None
        self._slabs, self._lock = RecurringSlabs(), new_lock()
        self._proven: Any = None  # The plan and the buffers of the latest batch, if it was drawn.

    def __reduce__(self) -> tuple:
        return MixedSource, (self.buffers, self.shares), {"batches_drawn": self.batches_drawn}

    def sample(
        self, plan: BatchPlan, count: int, allocate: Allocate | None = None, awaited: bool = False
    ) -> list[np.ndarray]:
        if self._is_limited and not awaited:
            self.await_batch(plan, count)
        counts: dict[int, int] = {}
        try:
            with self._lock:
                counts = self._counts(count)
                drawn = self._draw(plan, counts)
            return self._build(plan, drawn, count, allocate or self._slabs)
        except BaseException:
            self._give_up(counts)
            raise

    @staticmethod
    def batch_sampler(plan: BatchPlan, count: int, awaited: bool = False) -> Callable[[Any], list]:
        slabs = SlabPool()
        return lambda mixture: mixture.sample(plan, count, slabs, awaited)

    def patience(self, count: int) -> float | None:
        counts = self._counts(count) if self._fixed else {}
        timeouts = (buffer.patience(counts.get(at) or 1) for at, buffer in enumerate(self.buffers))
        return min((timeout for timeout in timeouts if timeout is not None), default=None)

    def await_batch(self, plan: BatchPlan, count: int, timeout: float | None = None) -> None:
        admitted: dict[int, int] = {}
        try:
            for number, own in self._counts(count).items():
                self.buffers[number].await_batch(plan, own, timeout)
                admitted[number] = own
        except BaseException:
            self._give_up(admitted)
            raise

    def update_priorities(self, keys: Any, priorities: Any) -> None:
        require_prioritized(self.is_prioritized, "update_priorities")
        keys = samplers.checked_keys(keys)
        priorities = samplers.checked_priorities(priorities, len(keys))
        for buffer, is_own, own_keys in self._routed(keys):
            if buffer.is_prioritized:
                buffer.update_priorities(own_keys, priorities[is_own])

    def update(self, keys: Any, values: dict[Leaf, Any]) -> None:
        flat = samplers.checked_keys(keys, may_be_padding=True)
        arrays = checked_values(values, np.shape(keys), [one.layout for one in self.buffers])
        with self._lock:
            for buffer, is_own, own_keys in self._routed(flat):
                own = {leaf.path: array[is_own] for leaf, array in arrays.items()}
                buffer.update(own_keys, buffer.changes.by_leaf(own))

    def close(self) -> None:
        for buffer in self.buffers:
            buffer.close()

    def _counts(self, count: int) -> dict[int, int]:
        """The next batch's items for each buffer that has a share.

        A part that is no whole number is rounded up or down, in turns that even out.
        """
        number = self.batches_drawn + 1
        shares, offset = self._shares_at(number), number * _GOLDEN % 1
        counts, given = {}, 0
        for owner, reached in shares:
            end = count * reached
            whole = int(end + 0.5)
            end = whole if abs(end - whole) < _ROUNDING * end / 4 else int(end + offset)
            counts[owner], given = end - given, end
        return counts

    def _shares_at(self, number: int) -> _Shares:
        if self._fixed:
            return self._fixed
        if (latest := self._scheduled)[0] != number:
            value = self.shares(number) if self._takes_count else self.shares()
            latest = self._scheduled = number, _checked_shares(value, len(self.buffers))
        return latest[1]

    def _draw(self, plan: BatchPlan, counts: dict[int, int]) -> dict[int, Any]:
        is_proven, self._proven = self._proven == (plan, *counts), None
        # So that asking too early, however often, moves no buffer's generator or counters.
        for number in () if is_proven else counts:
            if lack := self.buffers[number].shortage(plan):
                raise NotEnoughDataError(
                    f"cannot sample {plan.view} from buffer {number} of the mixture: {lack}"
                )
        drawn = {at: self.buffers[at].draw(plan, own) for at, own in counts.items() if own}
        self._proven = plan, *counts
        self.batches_drawn += 1
        return drawn

    def _build(self, plan: BatchPlan, drawn: dict, count: int, allocate: Allocate) -> list:
        total, parts = len(self.buffers), [part for part, _ in drawn.values()]
        for number, part in zip(drawn, parts):
            _adopt(part.keys, part.probabilities, number, total, count)
        places = self.buffers[0].permutation(count)
        streams = self._streams or placed(
            [np.full((len(part.keys), 1), part.num_streams) for part in parts], places
        )
        selection = merged(parts, places, self.layout.row_bytes, streams * total)
        arrays = plan.build(selection, _UNIFORM, allocate)
        if self.is_prioritized:
            logs = placed(
                [np.zeros(len(part.keys)) if own is None else own for part, own in drawn.values()],
                places,
            )
            arrays[-1] = np.exp(logs - logs.max(), dtype=np.float32)
        return arrays

    def _give_up(self, counts: dict[int, int]) -> None:
        self._scheduled = -1, []  # It may have other shares for the next attempt.
        for number, own in counts.items():
            self.buffers[number].refund(own)

    def _routed(self, keys: np.ndarray) -> Iterator[tuple[Buffer, np.ndarray, np.ndarray]]:
        """Each buffer that has any of the keys, which those are, and what it calls them."""
        owners, own_keys = stream_and_position(keys, len(self.buffers))
        for number, buffer in enumerate(self.buffers):
            if (is_own := (owners == number) & (keys >= 0)).any():
                yield buffer, is_own, own_keys[is_own]


@kernel
def _adopt(keys: np.ndarray, chances: np.ndarray, number: int, buffers: int, count: int) -> None:
    """Makes the keys and chances of one buffer's part those of the mixture's batch."""
    for sample in range(len(keys)):
        keys[sample] = key_of(number, keys[sample], buffers)
        chances[sample] *= len(keys) / count


def _checked_shares(shares: Any, count: int) -> _Shares:
    given = None
    with contextlib.suppress(TypeError):
        given = None if isinstance(shares, Mapping | Set | Iterator) else list(shares)
    if given is None or len(given) != count:
        raise InvalidArgumentError(
            f"shares must be a list with a number for each of {count} buffer(s); got {shares!r}"
        )
    numbers = [limits.real_number("a share", share, 0, 1) for share in given]
    if abs((total := math.fsum(numbers)) - 1) > _ROUNDING:
        raise InvalidArgumentError(f"shares must add up to 1; got {numbers}")
    ends = enumerate(itertools.accumulate(numbers))
    return [(owner, end / total) for owner, end in ends if numbers[owner]]


def _check_alike(first: Layout, other: Layout, number: int) -> None:
    """Their rows must be the same, for one plan to build a batch of both."""

    def traits(layout: Layout) -> dict[str, Any]:
        specs = {named(leaf.path): str(leaf.spec) for leaf in layout.leaves}
        storage = {f"frames= for {named(leaf.path)}": leaf.storage for leaf in layout.leaves}
        order = layout.nest.paths()
        return {**specs, "history": layout.history, **storage, "the order of the fields": order}

    ours, theirs = traits(first), traits(other)
    for name in {**theirs, **ours}:
        if ours.get(name) != theirs.get(name):
            raise InvalidArgumentError(
                f"a mixture's buffers must be alike, but {name} is {ours.get(name, 'missing')} in "
                f"buffer 0 and {theirs.get(name, 'missing')} in buffer {number}"
            )
