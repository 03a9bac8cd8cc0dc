"""The classes of TF-Agents that views return and that `load` gives back."""

from tf_agents.trajectories import policy_step, time_step, trajectory

BY_NAME: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        trajectory.Trajectory,
        trajectory.Transition,
        time_step.TimeStep,
        policy_step.PolicyStep,
    )
}
