"""Tuples with the fields of TF-Agents' classes, for programs without TF-Agents."""

from typing import Any, NamedTuple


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
