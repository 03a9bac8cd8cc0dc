"""How a table chooses the item to sample, or the item to remove when it is over its size."""

import dataclasses

from replay_tf.core import limits
from replay_tf.core.tables import selectors as core


class Uniform(core.Selector):
    """Picks every item with the same probability.

    Unlike in Reverb, the draws follow `tf.random.set_seed`, as it is when the server is made.
    """

    kind = core.UNIFORM


@dataclasses.dataclass(frozen=True)
class Prioritized(core.Selector):
    """Picks an item with a probability in proportion to a power of its priority.

    Items of priority 0 are picked evenly, and only when there are no others. Unlike in Reverb, the
    table refuses priorities outside 0 to 3.4e38, and the draws follow `tf.random.set_seed`.

    Args:
        priority_exponent: The power, from 0 to 5.

    Raises:
        InvalidArgumentError: The exponent is out of range.
    """

    kind = core.PRIORITIZED
    priority_exponent: float = dataclasses.field()  # It must not inherit a default.

    def __post_init__(self) -> None:
        value = limits.real_number("priority_exponent", self.priority_exponent, 0, limits.MAX_ALPHA)
        object.__setattr__(self, "priority_exponent", value)


class Fifo(core.Selector):
    """Picks the oldest item."""

    kind = core.FIFO


class Lifo(core.Selector):
    """Picks the newest item."""

    kind = core.LIFO


class MinHeap(core.Selector):
    """Picks the item of lowest priority, and among equals the one whose priority was set first."""

    kind = core.MIN_HEAP


class MaxHeap(core.Selector):
    """Picks the item of highest priority, and among equals the one whose priority was set first."""

    kind = core.MAX_HEAP
