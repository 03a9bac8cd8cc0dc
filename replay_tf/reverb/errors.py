"""Reverb's errors, and the refusals of what only Reverb has."""

from replay_tf.core.errors import InvalidArgumentError, ReplayError, ReplayTimeoutError

_INSTEAD = "replay_tf.ActorHub for other processes, or replay_tf.RayReplayBuffer for other machines"
# Names of Reverb's that are refused. Any other that we lack is merely no attribute.
_ONLY_IN_REVERB = {
    "reverb": "PatternDataset TimestepDataset Writer",
    "reverb.client": "Writer",
    "reverb.server": "TableExtensionBase",
    "TableInfo": "num_episodes num_deleted_episodes table_worker_time",
}
ABSENT_MODULES = "cc pattern_dataset pybind structured structured_writer timestep_dataset".split()


class ReverbError(ReplayError):
    pass


class DeadlineExceededError(ReverbError, ReplayTimeoutError):
    pass


class UnsupportedError(ReverbError, NotImplementedError):
    pass


class MisuseError(ReverbError, RuntimeError):
    """A call came at the wrong time."""


def unsupported(
    part: str, nearest: str = "a trajectory_writer and a TrajectoryDataset"
) -> Exception:
    return UnsupportedError(
        f"replay_tf.reverb does not have {part}, so use {nearest} in this process, {_INSTEAD}"
    )


def lacking(owner: str, name: str) -> Exception:
    is_in_absent_module = owner.removeprefix("reverb.") in ABSENT_MODULES and name[:1] != "_"
    if name in _ONLY_IN_REVERB.get(owner, "").split() or is_in_absent_module:
        return unsupported(f"{owner}.{name}")
    return AttributeError(f"replay_tf's stand-in for {owner} has no attribute {name!r}")


def unreachable(address: object) -> str:
    return (
        f"replay_tf.reverb opens no port and this process runs no server at {address!r}, so use "
        f"{_INSTEAD}"
    )


def no_server_at(address: object) -> InvalidArgumentError:
    return InvalidArgumentError(unreachable(address))
