"""Defines everything that a gin config can set. Each class is one group of bindings."""

import dataclasses
import types
import typing
from typing import Any

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError


def _bounded(default: Any, minimum: float, maximum: float = 2**62) -> Any:
    return dataclasses.field(default=default, metadata={"range": (minimum, maximum)})


@dataclasses.dataclass
class _Group:
    """A group of settings, each of which is checked against its annotation and its range."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name = f"{type(self).__name__.lower()}.{field.name}"
            value = getattr(self, field.name)
            is_optional = isinstance(field.type, types.UnionType)
            kind: Any = typing.get_args(field.type)[0] if is_optional else field.type
            minimum, maximum = field.metadata.get("range", (0, 2**62))
            if value is None and is_optional:
                continue
            if kind is int:
                setattr(self, field.name, limits.whole_number(name, value, minimum, maximum))
            elif kind is float:
                setattr(self, field.name, limits.real_number(name, value, minimum, maximum))
            elif not isinstance(value, (list, tuple) if kind is tuple else kind):
                raise InvalidArgumentError(f"{name} must be a {kind.__name__}; got {value!r}")


@dataclasses.dataclass
class Environment(_Group):
    game: str = "pong"  # An ALE game, or the id of a Gymnasium environment with discrete actions.
    sticky_action_probability: float | None = _bounded(None, 0, 1)  # None follows the game's id.
    episodic_life: bool = False
    clip_rewards: bool = True


@dataclasses.dataclass
class Network(_Group):
    convolutions: tuple = ((32, 8, 4), (64, 4, 2), (64, 3, 1))  # Filters, size and stride.
    dense: tuple = (512,)
    dueling: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(
            isinstance(layer, list | tuple) and len(layer) == 3 for layer in self.convolutions
        ):
            raise InvalidArgumentError("network.convolutions must list (filters, size, stride)")
        for size in (*self.dense, *(size for layer in self.convolutions for size in layer)):
            limits.whole_number("each size in a network", size, 1, 1 << 16)


@dataclasses.dataclass
class Agent(_Group):
    double: bool = False
    gamma: float = _bounded(0.99, 0, 1)
    n_step: int = _bounded(1, 1, 1000)
    learning_rate: float = 1e-4
    final_learning_rate: float | None = None  # It is reached after `learning_rate_updates`.
    learning_rate_updates: int = _bounded(100_000, 1)
    adam_epsilon: float = 1.5e-4
    target_update_period: int = _bounded(1000, 1)  # It counts updates.
    final_epsilon: float = _bounded(0.01, 0, 1)  # It is reached after `exploration_steps`.
    exploration_steps: int = _bounded(100_000, 1)


@dataclasses.dataclass
class Replay(_Group):
    capacity: int = _bounded(1_000_000, 1)
    max_bytes: int | None = None  # If it holds too few steps, the run ends at its first update.
    directory: str | None = None  # It holds the frames. A relative one is in the run's folder.
    codec: str = "auto"
    prioritized: bool = False
    alpha: float = _bounded(0.6, 0, limits.MAX_ALPHA)
    beta: float = _bounded(0.4, 0, 1)
    beta_steps: int = _bounded(1_000_000, 1)  # Beta reaches 1 after this many environment steps.


@dataclasses.dataclass
class Actors(_Group):
    count: int = _bounded(0, 0, limits.MAX_STREAMS)  # With 0 the learner's process plays.
    ray_shards: int = _bounded(0, 0, limits.MAX_STREAMS)  # With 0 actors are local processes.
    ray_address: str | None = None
    steps_per_refresh: int = _bounded(200, 1)  # An actor takes the latest weights this often.

    @property
    def streams(self) -> int:
        return max(self.count, 1)


@dataclasses.dataclass
class Train(_Group):
    steps: int = 1_000_000  # These are environment steps, including the warm-up.
    warmup_steps: int = 1000
    batch_size: int = _bounded(32, 1)
    steps_per_update: float = _bounded(4.0, 1e-3)
    steps_per_round: int = _bounded(64, 1)  # Playing and learning alternate this often.
    checkpoint_every: int = _bounded(50_000, 1)
    summary_every: int = _bounded(1000, 1)
    evaluation_episodes: int = 0
    seed: int = _bounded(0, 0, 2**31 - 1)


@dataclasses.dataclass
class Settings:
    environment: Environment
    network: Network
    agent: Agent
    replay: Replay
    actors: Actors
    train: Train

    def __post_init__(self) -> None:
        """Refuses what could never make an update. Ending within the warm-up is no mistake."""
        least = (self.agent.n_step + 1) * self.actors.streams
        if self.replay.capacity < least:
            raise InvalidArgumentError(
                f"replay.capacity = {self.replay.capacity:,} is too small to learn from: "
                f"agent.n_step = {self.agent.n_step} with {self.actors.streams:,} actor(s) needs "
                f"at least {least:,}"
            )
        if self.train.warmup_steps < self.train.steps < self.train.steps_per_update:
            raise InvalidArgumentError(
                f"train.steps_per_update = {self.train.steps_per_update:g} is more than the run's "
                f"{self.train.steps:,} steps, so there would be no update"
            )

    @property
    def steps_to_learn_from(self) -> int:
        """The number of stored steps from which some stream must hold an n-step transition."""
        return self.agent.n_step * self.actors.streams + 1
