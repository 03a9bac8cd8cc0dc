"""The types of what users pass to the writers and the collector.

They are protocols because Gymnasium's, Gym's and TF-Agents' classes share no base.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from replay_tf.core.buffer import Buffer
from replay_tf.core.interfaces import StepSink
from replay_tf.core.spec.types import NestedArray

Preprocessor = Callable[[Any], NestedArray]
# A vector's infos are one dict of batches, or a dict for each environment.
Infos = Mapping[str, Any] | Sequence[Mapping[str, Any]]


class LocalBuffer(Protocol):
    """A buffer whose steps are in this process: a `ReplayBuffer`, or a drop-in for TF-Agents."""

    _core: Buffer


class StepTarget(Protocol):
    """A buffer in this process, or an actor's `Writer`."""

    @property
    def _core(self) -> StepSink: ...


class Environment(Protocol):
    """An environment or a vector of them, from Gymnasium, Gym or TF-Agents."""

    def reset(self, *arguments: Any, **options: Any) -> Any: ...

    def step(self, action: Any, /) -> Any: ...


class VectorEnvironment(Environment, Protocol):
    """A vector environment from Gymnasium or Gym, or one with the same interface."""

    @property
    def num_envs(self) -> int: ...

    @property
    def single_observation_space(self) -> object: ...


class PyPolicy(Protocol):
    """A TF-Agents `PyPolicy`."""

    def action(self, time_step: Any, policy_state: Any, /) -> Any: ...
