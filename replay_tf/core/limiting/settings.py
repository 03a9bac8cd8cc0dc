"""The rate limiter as users describe it."""

import dataclasses

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class RateLimiter:
    """Makes sampling wait for enough steps, and either side wait when it is ahead of the other.

    Pass it to a buffer as `rate_limiter=`. Steps that are added within `ReplayBuffer.prefill`
    neither wait nor earn samples.

    A call that waits for longer than `timeout` raises a `ReplayTimeoutError` that says what it had
    and what it needed. Time when the process was suspended does not count, and closing the buffer
    ends every wait at once. A `Collector` waits for as long as the learner pauses, and an actor for
    as long as its `ActorHub` or `RayReplayBuffer` allows, which by default is ten minutes.

    An add that waits inside `tf.function` holds one of TensorFlow's inter-op threads. So in traced
    code, sample through `as_dataset`, whose waits end when the iterator is deleted.

    So that Ctrl-C can end a dataset's wait, the dataset takes `signal.set_wakeup_fd` and SIGURG if
    they are free. Without SIGURG, as on Windows, a Ctrl-C or SIGTERM also ends the waits of
    datasets that are only reading ahead. Inside `tf.function`, TensorFlow may report the Ctrl-C as
    a `RuntimeError`.

    Args:
        min_size: Sampling waits until the buffer holds this many steps.
        samples_per_insert: How many sampled items each step earns, from `min_size` on. With None,
            adds never wait, and samples wait only for data.
        tolerance: How many items sampling may run ahead of what has been earned, or lag behind it.
            The default is the largest batch so far, plus what one add earns. With less than half of
            that, both sides could end up waiting, so the buffer refuses such a batch size. While a
            sample waits because its view has no start yet, adds go on whatever the tolerance.
        timeout: The most seconds that a call waits.

    Raises:
        InvalidArgumentError: A number is out of range, or there is a `tolerance` but no
            `samples_per_insert`.

    Example:
        >>> limiter = replay_tf.RateLimiter(min_size=2, timeout=0.01)
        >>> spec = replay_tf.ArraySpec((), "int32")
        >>> buffer = replay_tf.ReplayBuffer(spec, 100, rate_limiter=limiter)
        >>> keys = buffer.add_batch(7)
        >>> try:
        ...     buffer.sample(1)
        ... except replay_tf.ReplayTimeoutError as error:
        ...     print(error)
        could not sample within ... 0.01 s: have 1 steps, need min_size=2
    """

    min_size: int = 1
    samples_per_insert: float | None = None
    tolerance: float | None = None
    timeout: float = 60.0

    def __post_init__(self) -> None:
        min_size = limits.whole_number("min_size", self.min_size, 1, limits.MAX_CAPACITY)
        object.__setattr__(self, "min_size", min_size)
        for name in ("samples_per_insert", "tolerance", "timeout"):
            if name == "timeout" or getattr(self, name) is not None:
                object.__setattr__(self, name, limits.real_number(name, getattr(self, name), 0))
        if self.samples_per_insert == 0:
            raise InvalidArgumentError("samples_per_insert must be above 0, or None for no ratio")
        if self.tolerance is not None and self.samples_per_insert is None:
            raise InvalidArgumentError("tolerance means nothing without samples_per_insert")
