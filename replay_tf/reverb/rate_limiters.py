"""When a table lets items in, and when it lets them be sampled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.table import NO_BOUND, LimiterSettings


class RateLimiter:
    """Holds up inserts or samples, to keep a table's balance within a range.

    The balance is the number of inserts times `samples_per_insert`, less the number of samples.
    The arithmetic gives the same results as Reverb's.

    Args:
        samples_per_insert: What each insert adds to the balance. It must be above 0.
        min_size_to_sample: With fewer items than this, every insert goes in and samples wait.
        min_diff: A sample waits if it would take the balance below this.
        max_diff: An insert waits if it would take the balance above this.

    Raises:
        InvalidArgumentError: An argument is out of range.
    """

    def __init__(
        self, samples_per_insert: float, min_size_to_sample: int, min_diff: float, max_diff: float
    ) -> None:
        self._settings = LimiterSettings(
            _checked_ratio(samples_per_insert),
            _checked_min_size(min_size_to_sample),
            _checked_bound("min_diff", min_diff),
            _checked_bound("max_diff", max_diff),
        )

    def __repr__(self) -> str:
        return f"RateLimiter{tuple(self._settings)}"


class MinSize(RateLimiter):
    """Holds up samples while the table is small, and never holds up an insert.

    Args:
        min_size_to_sample: The fewest items to sample from. Unlike Reverb, a `Table` refuses a
            number above its `max_size`.

    Raises:
        InvalidArgumentError: The size is not a whole number from 1 to a billion.
    """

    def __init__(self, min_size_to_sample: int) -> None:
        super().__init__(1.0, min_size_to_sample, -NO_BOUND, NO_BOUND)


class SampleToInsertRatio(RateLimiter):
    """Keeps the number of samples near a multiple of the number of inserts.

    Args:
        samples_per_insert: The multiple, which must be above 0.
        min_size_to_sample: With fewer items than this, every insert goes in and samples wait.
        error_buffer: How far the balance may drift, either way, from its value when sampling
            begins. Or a pair, which is the `min_diff` and `max_diff` of a `RateLimiter`.

    Raises:
        InvalidArgumentError: An argument is out of range, or the range is so narrow or so high
            that it could block for good.
    """

    def __init__(
        self,
        samples_per_insert: float,
        min_size_to_sample: int,
        error_buffer: float | Sequence[float],
    ) -> None:
        ratio = _checked_ratio(samples_per_insert)
        start = ratio * _checked_min_size(min_size_to_sample)
        if np.shape(error_buffer) == (2,):
            ends = cast(Sequence[float], error_buffer)
            least, most = (_checked_bound("error_buffer", end) for end in ends)
        else:
            drift = _checked_bound("error_buffer", error_buffer)
            least, most = start - drift, start + drift
        if most - least < 2 * max(ratio, 1):
            raise InvalidArgumentError(
                f"with an error_buffer of {error_buffer} both sides could block; it must be at "
                f"least {max(ratio, 1):g}, or a range twice as wide"
            )
        if least > start:
            raise InvalidArgumentError(
                f"error_buffer starts at {least:g}, which blocks sampling past min_size_to_sample; "
                f"it must start at {start:g} or below"
            )
        super().__init__(ratio, min_size_to_sample, least, most)


class Queue(RateLimiter):
    """Allows one sample for each insert, as `Table.queue` needs.

    Args:
        size: How many inserts may be ahead of the samples.

    Raises:
        InvalidArgumentError: The size is not a whole number from 1 to 2^40.
    """

    def __init__(self, size: int) -> None:
        super().__init__(1.0, 1, 0.0, limits.whole_number("size", size, 1, limits.MAX_CAPACITY))


class Stack(Queue):
    """Limits as `Queue` does, for `Table.stack`. The order is up to the table's sampler.

    Args:
        size: How many inserts may be ahead of the samples.
    """


def _checked_ratio(samples_per_insert: float) -> float:
    ratio = limits.real_number("samples_per_insert", samples_per_insert, 0)
    if ratio == 0:
        raise InvalidArgumentError("samples_per_insert must be above 0")
    return ratio


def _checked_min_size(min_size: int) -> int:
    return limits.whole_number("min_size_to_sample", min_size, 1, limits.MAX_ITEMS)


def _checked_bound(name: str, value: object) -> float:
    if isinstance(value, float) and np.isinf(value):
        value = np.sign(value) * NO_BOUND
    return limits.real_number(name, value, -NO_BOUND)
