"""Named tuples with the fields of TF-Agents' classes, for programs without TF-Agents."""

from __future__ import annotations

from typing import NamedTuple

from replay_tf.core.spec.types import Steps


class Trajectory(NamedTuple):
    """An observation, the action taken on it, and what followed, as in TF-Agents.

    It holds specs, one step, or a batch of steps. `gymnasium_spec` returns one.

    Attributes:
        step_type: Where the observation lies in its episode: 0 is FIRST, 1 is MID and 2 is LAST.
            A LAST step holds the episode's final observation, and no real action.
        observation: What the agent saw, as an array or a nest.
        action: What the agent did.
        policy_info: Anything else that the policy gave, or `()`.
        next_step_type: The step type of the observation that followed the action.
        reward: The reward for the action.
        discount: The discount after the action, which is 0 if the episode terminated.
    """

    step_type: Steps
    observation: Steps
    action: Steps
    policy_info: Steps
    next_step_type: Steps
    reward: Steps
    discount: Steps


class TimeStep(NamedTuple):
    """An observation, with the reward and discount that led to it, as in TF-Agents.

    Attributes:
        step_type: Where the observation lies in its episode: 0 is FIRST, 1 is MID and 2 is LAST.
        reward: The reward that came with the observation.
        discount: The factor for whatever follows the observation.
        observation: What the agent saw, as an array or a nest.
    """

    step_type: Steps
    reward: Steps
    discount: Steps
    observation: Steps


class PolicyStep(NamedTuple):
    """What a policy gave for one observation, as in TF-Agents.

    Attributes:
        action: What the agent did.
        state: The policy's recurrent state. In a sampled `Transition` it is `()`.
        info: The step's `policy_info`.
    """

    action: Steps
    state: Steps
    info: Steps


class Transition(NamedTuple):
    """An action between two time steps, as in TF-Agents.

    `NStep` and `Hindsight` return one, unless the data spec is TF-Agents' own `Trajectory`, which
    gets TF-Agents' own classes.

    Attributes:
        time_step: The `TimeStep` that the agent acted on. Its reward and discount are NaN.
        action_step: The `PolicyStep` that it took.
        next_time_step: The `TimeStep` to bootstrap from, with the reward and the discount of all
            the steps up to it.
    """

    time_step: Steps
    action_step: Steps
    next_time_step: Steps
