"""The classes of TF-Agents that views return and that `load` gives back."""

from tf_agents.trajectories import PolicyStep, TimeStep, Trajectory, Transition

BY_NAME = {kind.__name__: kind for kind in (Trajectory, Transition, TimeStep, PolicyStep)}
