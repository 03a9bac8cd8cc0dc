"""Batches that are shared out over several buffers."""

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.local_source import LocalSource, Member, Obstacle, holding
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.draws import ROUNDING, items_up_to
from replay_tf.core.sampling.plans import BatchPlan, planner
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import named
from replay_tf.core.steps.changes import checked_values
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.threads.gate import Gate

# A number for each buffer, or a function that returns those for each batch.
Shares = Collection[float] | Callable[..., Collection[float]]


class MixedSource(LocalSource):
    """Gives each of several buffers its share of every batch. It is thread-safe.

    Its keys are made as if each buffer were a stream, and that buffer's keys were positions in it.
    """

    def __init__(self, buffers: Sequence[Member], shares: Shares) -> None:
        self._buffers = list(buffers)
        self.layout = buffers[0].layout
        for number, buffer in enumerate(buffers):
            _check_alike(self.layout, buffer.layout, number)
        self.is_prioritized = any(buffer.is_prioritized for buffer in buffers)
        self.plan = planner(self.layout)
        self.gate = Gate()
        self._link_buffers(is_mixture=True)
        if callable(shares):
            self.has_schedule = True
        else:
            self._set_shares(shares)
        self.shares = shares if callable(shares) else [*map(float, shares)]
        self._takes_batch_number = samplers.needs_an_argument(shares)
        self._scheduled_batch = -1  # The batch that the schedule's latest shares are for.

    def __reduce__(self) -> tuple:
        return MixedSource, (self._buffers, self.shares), {"batches_drawn": self.batches_drawn}

    def __setstate__(self, state: dict[str, int]) -> None:
        self.batches_drawn = state["batches_drawn"]

    @property
    def buffers(self) -> list[Member]:
        return self._buffers

    @property
    def batches_drawn(self) -> int:
        """How many batches it has given."""
        return int(self.members.value.status["batches_drawn"][0])

    @batches_drawn.setter
    def batches_drawn(self, count: int) -> None:
        self.gate.exclusively(self.members.value.status["batches_drawn"].fill, count)

    def update(self, keys: ArrayLike, values: dict[Leaf, ArrayLike]) -> None:
        """Writes new leaves into stored steps, once all of them have been checked."""
        flat_keys = samplers.checked_keys(keys, may_be_padding=True)
        arrays = checked_values(values, np.shape(keys), [one.layout for one in self.buffers])
        self.gate.exclusively(self._update, flat_keys, arrays)

    def close(self) -> None:
        for buffer in self.buffers:
            buffer.close()

    def _update(self, keys: np.ndarray, arrays: dict[Leaf, np.ndarray]) -> None:
        owners, own_keys = stream_and_position(keys, len(self.buffers))
        for number, buffer in enumerate(self.buffers):
            is_own = (owners == number) & (keys >= 0)
            if is_own.any():
                by_path = {leaf.path: array[is_own] for leaf, array in arrays.items()}
                buffer.update(own_keys[is_own], buffer.changes.by_leaf(by_path))

    def _expected_parts(self, count: int) -> list[int]:
        if callable(self.shares):  # Only the draw may call the schedule.
            return [1] * len(self.buffers)
        share_ends = self.members.value.buffers["share_end"]
        ends = [items_up_to(share, count, self.batches_drawn + 1) for share in share_ends]
        return [max(int(part), 1) for part in np.diff([0, *ends])]

    def _try_draw(
        self, plan: BatchPlan, selection: Selection, has_fractions: bool
    ) -> Obstacle | None:
        """Follows the schedule while only its own gate is held, and then takes the buffers' too."""
        if callable(self.shares) and self._scheduled_batch != self.batches_drawn + 1:
            number = self.batches_drawn + 1
            self._set_shares(self.shares(number) if self._takes_batch_number else self.shares())
            self._scheduled_batch = number
        return holding(self._other_gates, super()._try_draw, plan, selection, has_fractions)

    def _on_failed_draw(self) -> None:
        self._scheduled_batch = -1  # The schedule may have other shares for the next attempt.

    def _set_shares(self, shares: Collection[float]) -> None:
        numbers = _checked_shares(shares, len(self._buffers))
        total = math.fsum(numbers)
        records = self.members.value.buffers
        records["has_share"] = [number > 0 for number in numbers]
        records["share_end"] = [end / total for end in itertools.accumulate(numbers)]


def _checked_shares(shares: Collection[float], count: int) -> list[float]:
    given = None
    with contextlib.suppress(TypeError):
        given = None if isinstance(shares, Mapping | Set | Iterator) else list(shares)
    if given is None or len(given) != count:
        raise InvalidArgumentError(
            f"shares must be a list with a number for each of {count} buffer(s); got {shares!r}"
        )
    numbers = [limits.real_number("a share", share, 0, 1) for share in given]
    if abs(math.fsum(numbers) - 1) > ROUNDING:
        raise InvalidArgumentError(f"shares must add up to 1; got {numbers}")
    return numbers


def _check_alike(first: Layout, other: Layout, number: int) -> None:
    """Raises unless two buffers have the same rows, so that one plan builds a batch of both."""

    def traits(layout: Layout) -> dict[str, object]:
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
