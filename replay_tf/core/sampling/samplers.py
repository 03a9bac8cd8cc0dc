"""How start steps are drawn, and the checks on priorities."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling import draws
from replay_tf.core.sampling.generators import random_of
from replay_tf.core.threads.locks import freed_in_forks


@dataclasses.dataclass(frozen=True)
class Uniform:
    """Every eligible start is equally likely. Draws are independent."""


@dataclasses.dataclass(frozen=True)
class Prioritized:
    """Draws a start in proportion to `priority ** alpha`, one from each equal share of the total.

    Weights are `(N * P) ** -beta` over their maximum in the batch. `beta` is a number, or a
    function that is called for each batch: with no argument or, if it needs one, with the number
    of batches drawn so far.
    """

    alpha: float = 0.6
    beta: float | Callable[..., float] = 0.4
    _beta_takes_count: bool = dataclasses.field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        alpha = limits.real_number("alpha", self.alpha, 0, limits.MAX_ALPHA)
        object.__setattr__(self, "alpha", alpha)
        if not callable(self.beta):
            object.__setattr__(self, "beta", limits.real_number("beta", self.beta, 0))
        object.__setattr__(self, "_beta_takes_count", needs_an_argument(self.beta))

    def beta_at(self, batches_drawn: int) -> float:
        """Returns beta for the batch of that number."""
        if not callable(self.beta):
            return self.beta
        value = self.beta(batches_drawn) if self._beta_takes_count else self.beta()
        return limits.real_number("the value that beta returned", value, 0)


def needs_an_argument(function: Any) -> bool:
    try:
        inspect.signature(function).bind()
    except TypeError:
        return callable(function)
    except ValueError:  # Some built-in functions have no signature.
        pass
    return False


Sampler = Uniform | Prioritized


def draw_fractions(sampler: Sampler, random: np.random.Generator, count: int) -> np.ndarray:
    """Returns where along the total mass to draw, as fractions of it, in random order."""
    fractions = np.empty(count)
    draws.draw_fractions(random_of(random), isinstance(sampler, Prioritized), fractions)
    return fractions


def permutation(random: np.random.Generator, count: int) -> np.ndarray:
    """Returns the numbers below `count` in random order."""
    order = np.arange(count, dtype=np.int64)
    draws.shuffle(random_of(random), order.reshape(-1, 1))
    return order


def seeded_random(seed: Any, ancestry: tuple[int, ...] = ()) -> np.random.Generator:
    """Returns a generator. Those with one seed but another `ancestry` are independent."""
    checked = None if seed is None else limits.whole_number("seed", seed, 0, 1 << 128)
    generator = np.random.PCG64(np.random.SeedSequence(checked, spawn_key=ancestry))
    freed_in_forks(generator.lock)
    return np.random.Generator(generator)


def random_state(random: np.random.Generator) -> dict[str, int]:
    return dict(random.bit_generator.state["state"])


def restored_random(state: dict[str, int]) -> np.random.Generator:
    random = seeded_random(0)
    generator = random.bit_generator
    words = {
        name: limits.whole_number(name, state[name], 0, 2**128 - 1) for name in ("state", "inc")
    }
    generator.state = {**generator.state, "state": words}
    return random


def checked_keys(keys: Any, may_be_padding: bool = False) -> np.ndarray:
    try:
        array = np.asarray(keys)
    except ValueError as error:
        raise InvalidArgumentError(f"keys must be an array of integers: {error}") from None
    if array.size and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"keys must be integers; got {array.dtype}")
    array = array.astype(np.int64).reshape(-1)
    if array.size and array.min() < -may_be_padding:
        padding = ", but for the -1 of padding" * may_be_padding
        raise InvalidArgumentError(f"keys are never negative{padding}; got {array.min()}")
    return array


def flat_priorities(priorities: Any, count: int, *, one_for_all: bool) -> np.ndarray:
    """`count` float64s, whose range is not checked."""
    try:
        array = np.array(priorities, np.float64)
    except (TypeError, ValueError) as error:
        raise InvalidArgumentError(f"priorities must be numbers: {error}") from None
    if array.ndim == 0 and one_for_all:
        array = np.full(count, array)
    if array.size != count:
        raise InvalidArgumentError(f"expected {count} priorities; got the shape {array.shape}")
    return array.reshape(-1)


def checked_priorities(priorities: Any, count: int) -> np.ndarray:
    """`count` float64 priorities, from as many or from one."""
    array = flat_priorities(priorities, count, one_for_all=True)
    if count and not (0 <= array.min() and array.max() <= limits.MAX_PRIORITY):
        bad = np.argmin((0 <= array) & (array <= limits.MAX_PRIORITY))
        raise InvalidArgumentError(
            f"priorities must be finite, not negative and at most {limits.MAX_PRIORITY:.1e}; "
            f"number {bad} is {array[bad]}"
        )
    return array


def checked_priorities_like(priorities: Any, shape: tuple[int, ...]) -> np.ndarray:
    """For keys of this shape. With as many in another, [time, stream] would pass for it."""
    array = checked_priorities(priorities, math.prod(shape))
    given, wanted = ([size for size in one if size != 1] for one in (np.shape(priorities), shape))
    if given not in ([], wanted):
        raise InvalidArgumentError(
            f"priorities must be one number, or have the shape {shape}; got {np.shape(priorities)}"
        )
    return array
