"""Random numbers: NumPy's generators, which kernels draw from through their C interface."""

import ctypes
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import types

from replay_tf.core import limits
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.intrinsics import Emitter, intrinsic
from replay_tf.core.jit.ir_values import Value
from replay_tf.core.threads.locks import freed_in_forks


def seeded_random(seed: int | None, ancestry: tuple[int, ...] = ()) -> np.random.Generator:
    """Returns a generator. Those with the same seed but another `ancestry` are independent."""
    checked = None if seed is None else limits.whole_number("seed", seed, 0, 1 << 128)
    bits = np.random.PCG64(np.random.SeedSequence(checked, spawn_key=ancestry))
    freed_in_forks(bits.lock)
    return np.random.Generator(bits)


def random_state(random: np.random.Generator) -> dict[str, int]:
    return dict(random.bit_generator.state["state"])


def restored_random(state: dict[str, int]) -> np.random.Generator:
    """Returns a generator that goes on from what `random_state` gave."""
    random = seeded_random(0)
    words = {
        name: limits.whole_number(name, state[name], 0, 2**128 - 1) for name in ("state", "inc")
    }
    random.bit_generator.state = {**random.bit_generator.state, "state": words}
    return random


class Random(NamedTuple):
    """A generator as kernels take it, by two addresses. Its owner must keep the generator alive."""

    next_double: int
    state: int


def random_of(generator: np.random.Generator) -> Random:
    interface = generator.bit_generator.ctypes
    function = ctypes.cast(interface.next_double, ctypes.c_void_p)
    return Random(function.value or 0, interface.state_address)


@intrinsic(types.float64)
def uniform(code: Emitter, random: Value) -> Value:
    """Returns, in a kernel, the number from 0 to 1 that `Generator.random` would give next."""
    builder = code.builder
    address = builder.extract_value(random.raw, 0)
    state = builder.extract_value(random.raw, 1)
    kind = ir.FunctionType(ir.DoubleType(), [state.type])
    return code.value(builder.call(builder.inttoptr(address, kind.as_pointer()), [state]))


@kernel
def shuffle(random: Random, rows: np.ndarray) -> None:
    """Puts the rows of a matrix in random order."""
    for row in range(len(rows)):
        other = min(int(uniform(random) * (row + 1)), row)
        for column in range(rows.shape[1]):
            rows[row, column], rows[other, column] = rows[other, column], rows[row, column]


def permutation(random: np.random.Generator, count: int) -> np.ndarray:
    """Returns the numbers below `count` in random order."""
    order = np.arange(count, dtype=np.int64)
    shuffle(random_of(random), order.reshape(-1, 1))
    return order


@kernel
def fill_fractions(random: Random, is_stratified: bool, fractions_out: np.ndarray) -> None:
    """Draws numbers from 0 to 1. If stratified, one is in each equal share, in random order."""
    count = len(fractions_out)
    for number in range(count):
        drawn = uniform(random)
        fractions_out[number] = (drawn + number) / count if is_stratified else drawn
    if is_stratified:
        shuffle(random, fractions_out[:, None])
