"""Steps as they were added."""

import dataclasses
from typing import Any

from replay_tf.core.sampling.views.base import Rules, View, whole_steps
from replay_tf.core.spec.layout import Layout


@dataclasses.dataclass(frozen=True)
class Step(View):
    """One step, in the data's own structure: `[B, ...]`."""

    def rules(self) -> Rules:
        return Window(1).rules()

    def outputs(self, layout: Layout) -> Any:
        return whole_steps(layout, time=0)


@dataclasses.dataclass(frozen=True)
class Window(View):
    """`n` consecutive steps of one stream, which may cross episodes: `[B, n, ...]`."""

    n: int

    def __post_init__(self) -> None:
        self._check_steps("n")

    def rules(self) -> Rules:
        return Rules(self.n, f"{self.n:,} consecutive step(s) in one stream")

    def outputs(self, layout: Layout) -> Any:
        return whole_steps(layout)
