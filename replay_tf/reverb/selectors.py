"""How a table chooses the item to sample, or to remove."""

import dataclasses
import types
from typing import Any, ClassVar

from replay_tf.core import limits
from replay_tf.core.tables import selectors as kinds


@dataclasses.dataclass(frozen=True)
class Selector:
    kind: ClassVar[int]

    def setting(self) -> tuple[int, float]:
        return self.kind, getattr(self, "priority_exponent", 0.0)

    def options(self) -> Any:
        """As a `TableInfo` describes it."""
        return types.SimpleNamespace(
            is_deterministic=self.kind not in kinds.RANDOM,
            uniform=self.kind == kinds.UNIFORM,
            fifo=self.kind == kinds.FIFO,
            lifo=self.kind == kinds.LIFO,
            heap=types.SimpleNamespace(min_heap=self.kind == kinds.MIN_HEAP),
            prioritized=types.SimpleNamespace(priority_exponent=self.setting()[1]),
        )


class Uniform(Selector):
    kind = kinds.UNIFORM


@dataclasses.dataclass(frozen=True)
class Prioritized(Selector):
    kind = kinds.PRIORITIZED
    priority_exponent: float

    def __post_init__(self) -> None:
        value = limits.real_number("priority_exponent", self.priority_exponent, 0, limits.MAX_ALPHA)
        object.__setattr__(self, "priority_exponent", value)


class Fifo(Selector):
    kind = kinds.FIFO


class Lifo(Selector):
    kind = kinds.LIFO


class MinHeap(Selector):
    kind = kinds.MIN_HEAP


class MaxHeap(Selector):
    kind = kinds.MAX_HEAP
