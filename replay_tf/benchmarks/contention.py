"""Times a traced loop beside a Python thread that competes for the GIL."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator

import gymnasium
import tensorflow as tf

from replay_tf.benchmarks.measuring import repeating

_WARM_SHARE = 0.25  # Of a turn's budget.


class BusyThread:
    """Calls `step` without pause while it is `running`, and notes when each call ended."""

    def __init__(self, step: Callable[[], None]) -> None:
        self._step = step
        self._ends: list[float] = []

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._ends.clear()
        with repeating(self._step_and_note):
            yield

    def rate(self, start: float, end: float) -> float:
        """Steps a second between two readings of `time.time` in the latest run."""
        return sum(start <= moment < end for moment in self._ends) / (end - start)

    def _step_and_note(self) -> None:
        self._step()
        self._ends.append(time.time())


def cartpole_thread() -> BusyThread:
    """A thread that plays Gymnasium's CartPole at random."""
    environment = gymnasium.make("CartPole-v1")
    environment.reset(seed=0)
    # The action space's own `sample` would hand the GIL over at every step.
    actions = random.Random(0)

    def step() -> None:
        _, _, terminated, truncated, _ = environment.step(actions.getrandbits(1))
        if terminated or truncated:
            environment.reset()

    return BusyThread(step)


class ClockedLoop:
    """A dataset that is read inside `tf.function` until a clock in the graph says to stop.

    The caller's own waits for the GIL, before and after the call, are thus no part of the time.
    `use` makes an op from each element, which must finish before the next is read.
    """

    def __init__(
        self, dataset: tf.data.Dataset, use: Callable[[tuple], tf.Tensor] | None = None
    ) -> None:
        def read_for(iterator: tf.data.Iterator, seconds: tf.Tensor, start: tf.Tensor) -> list:
            def read_one(count: tf.Tensor, now: tf.Tensor) -> list[tf.Tensor]:
                element = next(iterator)
                effects = [use(element)] if use else []
                with tf.control_dependencies([*tf.nest.flatten(element), *effects]):
                    return [count + 1, tf.timestamp()]

            deadline = start + seconds
            return tf.while_loop(lambda count, now: now < deadline, read_one, [0, start])

        def read(iterator: tf.data.Iterator, budget: tf.Tensor) -> list[tf.Tensor]:
            # The warm-up also uses up what was read ahead while the caller waited for the GIL.
            _, start = read_for(iterator, _WARM_SHARE * budget, tf.timestamp())
            count, end = read_for(iterator, budget, start)
            return [count, start, end]

        self._dataset = dataset
        signature = [tf.data.IteratorSpec(dataset.element_spec), tf.TensorSpec((), tf.float64)]
        self._read = tf.function(read, signature, autograph=False).get_concrete_function()
        self._read(iter(dataset), tf.constant(1e-3, tf.float64))  # The first call compiles.

    def turn(self, budget: float) -> float:
        """Microseconds an element, with no other thread."""
        count, start, end = self.run(budget, contextlib.nullcontext())
        return (end - start) / count * 1e6

    def run(
        self, budget: float, context: contextlib.AbstractContextManager[None]
    ) -> tuple[int, float, float]:
        """Reads a new iterator in the context. Returns the count of elements, start and end."""
        iterator, seconds = iter(self._dataset), tf.constant(budget, tf.float64)
        with context:
            count, start, end = self._read(iterator, seconds)
        return int(count), float(start), float(end)


class BesideCartPole:
    """A loop that takes its turns while a thread steps CartPole."""

    def __init__(self, loop: ClockedLoop) -> None:
        self._loop = loop
        self._thread = cartpole_thread()
        self.rates: list[float] = []  # The thread's steps a second in each turn.

    def turn(self, budget: float) -> float:
        """Microseconds an element."""
        count, start, end = self._loop.run(budget, self._thread.running())
        self.rates.append(self._thread.rate(start, end))
        return (end - start) / count * 1e6
