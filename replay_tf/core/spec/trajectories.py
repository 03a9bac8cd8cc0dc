"""Tuples with the fields of TF-Agents' classes, for programs without TF-Agents."""

from collections import namedtuple

Trajectory = namedtuple(
    "Trajectory", "step_type observation action policy_info next_step_type reward discount"
)
TimeStep = namedtuple("TimeStep", "step_type reward discount observation")
PolicyStep = namedtuple("PolicyStep", "action state info")
Transition = namedtuple("Transition", "time_step action_step next_time_step")
