"""What can be built from a start step, and the tuples that batches come in."""

import dataclasses
from typing import Any, NamedTuple

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.support import limits


def _check_steps(view: Any, field: str) -> None:
    name = f"{type(view).__name__}'s {field}"
    steps = limits.whole_number(name, getattr(view, field), 1, limits.MAX_VIEW_STEPS)
    object.__setattr__(view, field, steps)


def _check_gamma(view: Any) -> None:
    gamma = limits.real_number(f"{type(view).__name__}'s gamma", view.gamma, 0, 1)
    object.__setattr__(view, "gamma", gamma)


@dataclasses.dataclass(frozen=True)
class Step:
    """One step, in the data's own structure: `[B, ...]`."""


@dataclasses.dataclass(frozen=True)
class Window:
    """`n` consecutive steps of one stream, which may cross episodes: `[B, n, ...]`."""

    n: int

    def __post_init__(self) -> None:
        _check_steps(self, "n")


@dataclasses.dataclass(frozen=True)
class NStep:
    """A transition over `n` steps, or fewer where the episode ends sooner: `[B, ...]`."""

    n: int
    gamma: float

    def __post_init__(self) -> None:
        _check_steps(self, "n")
        _check_gamma(self)


@dataclasses.dataclass(frozen=True)
class MonteCarlo:
    """A step of a finished episode, the step after it, and its discounted return."""

    gamma: float

    def __post_init__(self) -> None:
        _check_gamma(self)


@dataclasses.dataclass(frozen=True)
class Episode:
    """A finished episode, padded with zeros. A longer one gives its first `max_steps` steps."""

    max_steps: int

    def __post_init__(self) -> None:
        _check_steps(self, "max_steps")


View = Step | Window | NStep | MonteCarlo | Episode


def checked_view(view: Any) -> View:
    if view is None:
        return Step()
    if not isinstance(view, View):  # type: ignore[arg-type,misc]
        raise InvalidArgumentError(
            "view must be one of Step(), Window(n), NStep(n, gamma), MonteCarlo(gamma) and "
            f"Episode(max_steps); got {view!r}"
        )
    return view


class SampleInfo(NamedTuple):
    """For each item: its start's key, the chance of drawing it, and its importance weight."""

    keys: Any
    probabilities: Any
    weights: Any


class MonteCarloBatch(NamedTuple):
    trajectory: Any
    returns: Any
    truncated: Any


class EpisodeBatch(NamedTuple):
    trajectory: Any
    mask: Any


# These have the fields of TF-Agents' classes, for programs without TF-Agents.


class Trajectory(NamedTuple):
    step_type: Any
    observation: Any
    action: Any
    policy_info: Any
    next_step_type: Any
    reward: Any
    discount: Any


class TimeStep(NamedTuple):
    step_type: Any
    reward: Any
    discount: Any
    observation: Any


class PolicyStep(NamedTuple):
    action: Any
    state: Any
    info: Any


class Transition(NamedTuple):
    time_step: Any
    action_step: Any
    next_time_step: Any
