"""The samplers, which say how starts are drawn, and the checks of a user's keys and priorities."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import SupportsFloat

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.generators import fill_fractions, random_of


@dataclasses.dataclass(frozen=True)
class Uniform:
    """A sampler that gives every start of a view the same probability.

    The items of a batch are drawn independently, so one may come twice. All importance weights are
    1, and the buffer keeps no priorities.
    """


@dataclasses.dataclass(frozen=True)
class Prioritized:
    """A sampler that draws each start of a view in proportion to `priority ** alpha`.

    Sampling is stratified: the total weight is split into as many equal parts as the batch has
    items, and one start is drawn from each, in random order. An item's importance weight is
    `(N * P) ** -beta` over the largest in its batch, where N counts the starts and P is the item's
    probability.

    A new step gets the largest priority so far, at first 1, unless the add gives it one. A LAST
    step, which holds only a final observation, always has 0. Nothing is added to a priority, so a
    start of priority 0 is never drawn, and no `Step` or `Window` begins at a LAST step. If every
    start has 0, sampling raises.

    Args:
        alpha: The exponent of the priorities, from 0 to 5.
        beta: The exponent of the importance weights, 0 or more. It may be a function, which is
            called for each batch: with no argument or, if it needs one as a Keras schedule does,
            with the number of batches drawn so far.

    Raises:
        InvalidArgumentError: An argument is out of range or, at sampling, what `beta` returns is.

    Example:
        >>> sampler = replay_tf.Prioritized(alpha=1.0, beta=1.0)
        >>> buffer = replay_tf.ReplayBuffer(replay_tf.ArraySpec((), np.int32), 9, sampler=sampler)
        >>> keys = buffer.extend(np.array([10, 20]))
        >>> buffer.update_priorities(keys, [1.0, 3.0])
        >>> sorted(buffer.sample(4)[0].tolist())
        [10, 20, 20, 20]
    """

    alpha: float = 0.6
    beta: float | Callable[..., SupportsFloat] = 0.4
    _beta_takes_count: bool = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        alpha = limits.real_number("alpha", self.alpha, 0, limits.MAX_ALPHA)
        object.__setattr__(self, "alpha", alpha)
        if not callable(self.beta):
            object.__setattr__(self, "beta", limits.real_number("beta", self.beta, 0))
        object.__setattr__(self, "_beta_takes_count", needs_an_argument(self.beta))

    def beta_at(self, batches_drawn: int) -> float:
        """Works out beta for one batch.

        Args:
            batches_drawn: The number of batches drawn so far, which a schedule may take.

        Returns:
            The value of beta.

        Raises:
            InvalidArgumentError: The schedule gave no finite number of 0 or more.
        """
        if not callable(self.beta):
            return self.beta
        value = self.beta(batches_drawn) if self._beta_takes_count else self.beta()
        return limits.real_number("the value that beta returned", value, 0)


Sampler = Uniform | Prioritized


def needs_an_argument(function: object) -> bool:
    """Tells whether this is a function that cannot be called without arguments."""
    try:
        inspect.signature(function).bind()  # type: ignore[arg-type]
    except TypeError:
        return callable(function)
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False


def draw_fractions(sampler: Sampler, random: np.random.Generator, count: int) -> np.ndarray:
    """Returns where along the total weight of all starts to draw, as fractions of it."""
    fractions = np.empty(count)
    fill_fractions(random_of(random), isinstance(sampler, Prioritized), fractions)
    return fractions


def checked_keys(keys: ArrayLike, may_be_padding: bool = False) -> np.ndarray:
    """Returns the keys as a flat int64 array. With `may_be_padding`, -1 is accepted too."""
    try:
        array = np.asarray(keys)
    except ValueError as error:
        raise InvalidArgumentError(f"keys must be an array of integers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"keys must be integers; got {array.dtype}")
    array = array.astype(np.int64).reshape(-1)
    if array.size and array.min() < (-1 if may_be_padding else 0):
        exception = ", but for the -1 of padding" if may_be_padding else ""
        raise InvalidArgumentError(f"keys are never negative{exception}; got {array.min()}")
    return array


def flat_priorities(priorities: object, count: int, *, one_for_all: bool) -> np.ndarray:
    """Returns `count` float64 priorities, without checking their range."""
    try:
        array = np.array(priorities, np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"priorities must be numbers: {error}") from None
    if array.ndim == 0 and one_for_all:
        array = np.full(count, array)
    if array.size != count:
        raise InvalidArgumentError(f"expected {count} priorities; got the shape {array.shape}")
    return array.reshape(-1)


def checked_priorities(priorities: object, count: int) -> np.ndarray:
    """Returns `count` valid float64 priorities, from as many numbers or from one."""
    array = flat_priorities(priorities, count, one_for_all=True)
    if count and not (0 <= array.min() and array.max() <= limits.MAX_PRIORITY):
        bad = np.argmin((0 <= array) & (array <= limits.MAX_PRIORITY))
        raise InvalidArgumentError(
            f"priorities must be finite, not negative and at most {limits.MAX_PRIORITY:.1e}; "
            f"number {bad} is {array[bad]}"
        )
    return array


def checked_priorities_like(priorities: ArrayLike, shape: tuple[int, ...]) -> np.ndarray:
    """Returns valid priorities for keys of this shape, and refuses their transpose, for example."""
    array = checked_priorities(priorities, math.prod(shape))
    if np.squeeze(priorities).shape not in ((), array.reshape(shape).squeeze().shape):
        raise InvalidArgumentError(
            f"priorities must be one number, or have the shape {shape}; got {np.shape(priorities)}"
        )
    return array
