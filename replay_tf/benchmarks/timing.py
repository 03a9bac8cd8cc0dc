"""Times pieces of work in turns, so that a change in the machine's speed affects them all alike."""

import contextlib
import gc
import math
import random
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import gymnasium

if TYPE_CHECKING:
    import tensorflow as tf

_Key = TypeVar("_Key")

_TURN_SECONDS = 0.1
_WARM_UP_CALLS = 5
_WARM_UP_SHARE = 0.25  # A clocked loop warms up for this share of its turn.


class Turn(NamedTuple):
    """A stretch of time in which some work was done `repeats` times."""

    repeats: int
    start: float
    end: float
    background_times: Sequence[float] = ()  # When each step of a background thread ended.

    @property
    def microseconds(self) -> float:
        return (self.end - self.start) / self.repeats * 1e6

    @property
    def background_rate(self) -> float:
        steps = sum(self.start <= moment < self.end for moment in self.background_times)
        return steps / (self.end - self.start)


# A timer does its work for at least the given number of seconds.
Timer = Callable[[float], Turn]


class Timing(NamedTuple):
    """The microseconds that some work took in each turn, and what else is known of those turns."""

    times: list[float]
    background_rates: Sequence[float] = ()  # A background thread's steps a second in each turn.
    way: str = ""  # Which of several ways to do the work was the fastest.

    @property
    def median(self) -> float:
        return statistics.median(self.times)

    @property
    def background_rate(self) -> float:
        return statistics.median(self.background_rates)

    def over(self, other: "Timing") -> float:
        """Returns the median, over the turns, of this time divided by the other."""
        return median_ratio(self.times, other.times)


def median_ratio(values: Sequence[float], others: Sequence[float]) -> float:
    return statistics.median(value / other for value, other in zip(values, others))


def in_turns(
    timers: Mapping[_Key, Timer], turns: int, seconds: float = _TURN_SECONDS
) -> dict[_Key, Timing]:
    """Runs the timers one after another, `turns` times over, each for `seconds` or more."""
    taken: dict[_Key, list[Turn]] = {key: [] for key in timers}
    for _ in range(turns):
        for key, timer in timers.items():
            freeze_heap()
            taken[key].append(timer(seconds))
            _wait_for_idle_threads()
    return {
        key: Timing(
            times=[turn.microseconds for turn in own],
            background_rates=[turn.background_rate for turn in own],
        )
        for key, own in taken.items()
    }


def fastest_in_turns(
    ways: Mapping[_Key, Mapping[str, Timer]], turns: int, seconds: float = _TURN_SECONDS
) -> dict[_Key, Timing]:
    """Times every way of every key in the same turns, and keeps each key's fastest way."""
    timers = {(key, way): timer for key in ways for way, timer in ways[key].items()}
    fastest: dict[_Key, Timing] = {}
    for (key, way), timing in in_turns(timers, turns, seconds).items():
        if key not in fastest or timing.median < fastest[key].median:
            fastest[key] = timing._replace(way=way)
    return fastest


def freeze_heap() -> None:
    """Keeps a full garbage collection, which takes 200 ms with TensorFlow, out of a timing."""
    gc.collect()
    gc.freeze()


def _wait_for_idle_threads() -> None:
    """Waits up to a second for a buffer's threads, which would else run in the next one's turn."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


def call_repeatedly(call: Callable[[], object], seconds: float) -> Turn:
    """Makes a few calls to warm up, and then times further ones for `seconds` or more."""
    for _ in range(_WARM_UP_CALLS):
        call()
    count = 0
    start = end = time.perf_counter()
    while end - start < seconds or count < _WARM_UP_CALLS:
        call()
        count += 1
        end = time.perf_counter()
    return Turn(count, start, end)


# Each timer of a dataset makes a new iterator for every turn. One that lived on would read ahead in
# the others' turns, which slows them, and would then live off its queue.


def eager_loop(dataset: "tf.data.Dataset") -> Timer:
    """Returns a timer that reads a dataset in a Python loop."""
    return lambda seconds: call_repeatedly(iter(dataset).__next__, seconds)


def traced_loop(dataset: "tf.data.Dataset") -> Timer:
    """Returns a timer that reads a dataset in a loop inside `tf.function`, as `Learner` does."""
    import tensorflow as tf

    def read(iterator: tf.data.Iterator, count: tf.Tensor) -> tf.Tensor:
        def read_one(done: tf.Tensor) -> list[tf.Tensor]:
            # The result depends on every element, so no optimizer can leave one out.
            with tf.control_dependencies(tf.nest.flatten(next(iterator))):
                return [done + 1]

        return tf.while_loop(lambda done: done < count, read_one, [0])[0]

    signature = [tf.data.IteratorSpec(dataset.element_spec), tf.TensorSpec((), tf.int32)]
    traced_read = tf.function(read, signature, autograph=False).get_concrete_function()

    def take_turn(seconds: float) -> Turn:
        iterator = iter(dataset)
        count = _WARM_UP_CALLS
        traced_read(iterator, tf.constant(count))
        # The count grows until one call fills the turn, which hides the cost of the call itself.
        while True:
            count_tensor = tf.constant(count)
            start = time.perf_counter()
            traced_read(iterator, count_tensor)
            end = time.perf_counter()
            if end - start >= seconds:
                return Turn(count, start, end)
            count = math.ceil(count * min(1.3 * seconds / (end - start), 16))

    return take_turn


def clocked_loop(
    dataset: "tf.data.Dataset",
    background: Callable[[], object] | None = None,
    use: Callable[[tuple], "tf.Tensor"] | None = None,
) -> Timer:
    """Returns a timer that reads a dataset inside `tf.function` until a clock in the graph says so.

    The caller's own waits for the GIL, before and after the call, are thus no part of the time.
    A thread calls `background` without pause during each turn. `use` makes an op from each element,
    which must finish before the next is read.
    """
    import tensorflow as tf

    def read_for(iterator: tf.data.Iterator, seconds: tf.Tensor, start: tf.Tensor) -> list:
        def read_one(count: tf.Tensor, now: tf.Tensor) -> list[tf.Tensor]:
            element = next(iterator)
            effects = [use(element)] if use else []
            with tf.control_dependencies([*tf.nest.flatten(element), *effects]):
                return [count + 1, tf.timestamp()]

        deadline = start + seconds
        return tf.while_loop(lambda count, now: now < deadline, read_one, [0, start])

    def read(iterator: tf.data.Iterator, seconds: tf.Tensor) -> list[tf.Tensor]:
        # The warm-up also uses up what was read ahead while the caller waited for the GIL.
        _, start = read_for(iterator, _WARM_UP_SHARE * seconds, tf.timestamp())
        count, end = read_for(iterator, seconds, start)
        return [count, start, end]

    signature = [tf.data.IteratorSpec(dataset.element_spec), tf.TensorSpec((), tf.float64)]
    traced_read = tf.function(read, signature, autograph=False).get_concrete_function()
    traced_read(iter(dataset), tf.constant(1e-3, tf.float64))  # The first call compiles.

    def take_turn(seconds: float) -> Turn:
        iterator = iter(dataset)
        seconds_tensor = tf.constant(seconds, tf.float64)
        # tf.timestamp reads the same clock as time.time.
        thread = busy_thread(background, time.time) if background else contextlib.nullcontext(())
        with thread as background_times:
            count, start, end = traced_read(iterator, seconds_tensor)
        return Turn(int(count), float(start), float(end), background_times)

    return take_turn


@contextlib.contextmanager
def busy_thread(step: Callable[[], object], clock: Callable[[], float]) -> Iterator[list[float]]:
    """Calls `step` without pause on another thread, and yields the list of when each call ended."""
    stop = threading.Event()
    ends: list[float] = []

    def repeat() -> None:
        while not stop.is_set():
            step()
            ends.append(clock())

    with ThreadPoolExecutor(1) as pool:
        repeating = pool.submit(repeat)
        try:
            yield ends
        finally:
            stop.set()
    repeating.result()  # This raises any error of `step`.


def cartpole_player() -> Callable[[], None]:
    """Returns a function that takes a random step in CartPole, to compete for the GIL."""
    environment = gymnasium.make("CartPole-v1")
    environment.reset(seed=0)
    # The action space's own `sample` would hand the GIL over at every step.
    actions = random.Random(0)

    def step() -> None:
        _, _, terminated, truncated, _ = environment.step(actions.getrandbits(1))
        if terminated or truncated:
            environment.reset()

    return step
