"""Steps as they were added."""

import dataclasses
from typing import Any

from replay_tf.core.sampling.views.base import Rules, View, at_all_times, at_time
from replay_tf.core.spec.layout import Layout


@dataclasses.dataclass(frozen=True)
class Step(View):
    """One step, in the data's own structure: `[B, ...]`."""

    def rules(self) -> Rules:
        return Window(1).rules()

    def outputs(self, layout: Layout) -> Any:
        return layout.nest.pack(at_time(leaf, 0) for leaf in layout.leaves)


@dataclasses.dataclass(frozen=True)
class Window(View):
    """`n` consecutive steps of one stream, which may cross episodes: `[B, n, ...]`."""

    n: int

    def __post_init__(self) -> None:
        self._check_steps("n")

    def rules(self) -> Rules:
        return Rules(self.n, f"{self.n:,} consecutive step(s) in one stream", span=self.n)

    def outputs(self, layout: Layout) -> Any:
        return at_all_times(layout, self.n)
