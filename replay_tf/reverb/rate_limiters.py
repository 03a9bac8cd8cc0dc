"""When a table lets items in, and lets them be sampled."""

from typing import Any

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.tables.table import NO_BOUND, Pacing


class RateLimiter:
    def __init__(
        self, samples_per_insert: float, min_size_to_sample: int, min_diff: float, max_diff: float
    ) -> None:
        min_size, ratio = _checked(min_size_to_sample, samples_per_insert)
        least = _bound("min_diff", min_diff)
        self.pacing = Pacing(ratio, min_size, least, _bound("max_diff", max_diff))

    def __repr__(self) -> str:
        return f"RateLimiter{tuple(self.pacing)}"


class MinSize(RateLimiter):
    def __init__(self, min_size_to_sample: int) -> None:
        super().__init__(1.0, min_size_to_sample, -NO_BOUND, NO_BOUND)


class SampleToInsertRatio(RateLimiter):
    """One number as `error_buffer` counts from the balance at which sampling may begin."""

    def __init__(
        self, samples_per_insert: float, min_size_to_sample: int, error_buffer: Any
    ) -> None:
        min_size, ratio = _checked(min_size_to_sample, samples_per_insert)
        start = min_size * ratio
        if np.shape(error_buffer) == (2,):
            least, most = (_bound("error_buffer", end) for end in error_buffer)
        else:
            least, most = (start + sign * _bound("error_buffer", error_buffer) for sign in (-1, 1))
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
        super().__init__(ratio, min_size, least, most)


class Queue(RateLimiter):
    def __init__(self, size: int) -> None:
        super().__init__(1.0, 1, 0.0, limits.whole_number("size", size, 1, limits.MAX_CAPACITY))


class Stack(Queue):
    pass


def _checked(min_size: Any, ratio: Any) -> tuple[int, float]:
    if not (ratio := limits.real_number("samples_per_insert", ratio, 0)):
        raise InvalidArgumentError("samples_per_insert must be above 0")
    return limits.whole_number("min_size_to_sample", min_size, 1, limits.MAX_ITEMS), ratio


def _bound(name: str, value: Any) -> float:
    if isinstance(value, float) and np.isinf(value):
        value = np.sign(value) * NO_BOUND
    return limits.real_number(name, value, -NO_BOUND)
