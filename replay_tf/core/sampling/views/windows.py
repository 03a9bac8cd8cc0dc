"""Steps as they were added."""

import dataclasses

from replay_tf.core.sampling.views.base import Rules, View, whole_steps
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.types import Steps


@dataclasses.dataclass(frozen=True)
class Step(View[Steps]):
    """A view that gives single steps, in the data spec's structure, as `[B, ...]`.

    It is the default view. Every stored step is a start, boundary steps included.
    """

    def rules(self) -> Rules:
        return Window(1).rules()

    def outputs(self, layout: Layout) -> Steps:
        return whole_steps(layout, time=0)


@dataclasses.dataclass(frozen=True)
class Window(View[Steps]):
    """A view that gives `n` consecutive steps of one stream, as `[B, n, ...]`.

    A window may run from one episode into the next, but only after a step that is LAST, has a
    `next_step_type` of FIRST, or has a discount of 0. So it never joins two steps that an agent
    would take for a transition which did not happen. In a spec with no `step_type` the buffer
    cannot see a reset, so call its `cut` there.

    Args:
        n: The number of steps.

    Raises:
        InvalidArgumentError: `n` is not a whole number from 1 to 2**24.

    Example:
        >>> buffer = replay_tf.ReplayBuffer(replay_tf.ArraySpec((), np.int32), 100)
        >>> keys = buffer.extend(np.array([10, 11, 12]))
        >>> windows, info = buffer.sample(2, replay_tf.Window(3))
        >>> windows.tolist()
        [[10, 11, 12], [10, 11, 12]]
    """

    n: int

    def __post_init__(self) -> None:
        self._check_steps("n")

    def rules(self) -> Rules:
        needs = f"{self.n:,} consecutive step(s) in one stream"
        if self.n > 1:
            needs += ", with no cut or reset in mid-episode among them"
        return Rules(self.n, needs)

    def outputs(self, layout: Layout) -> Steps:
        return whole_steps(layout)
