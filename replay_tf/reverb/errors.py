"""Reverb's errors, and the refusals of what only Reverb has."""

from replay_tf.core.errors import InvalidArgumentError, ReplayError, ReplayTimeoutError

_INSTEAD = "replay_tf.ActorHub for other processes, or replay_tf.RayReplayBuffer for other machines"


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


class AbsentError(UnsupportedError, AttributeError):
    """`pickle` and others probe every module, and expect an `AttributeError`."""


class Refusal:
    """In the place of one of Reverb's classes, so that it can be imported, and fails when used."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __call__(self, *arguments: object, **keywords: object) -> None:
        raise unsupported(self._name)

    def __getattr__(self, name: str) -> None:
        raise absent(f"{vars(self).get('_name')}.{name}")


def absent(part: str) -> AbsentError:
    return AbsentError(*unsupported(part).args)


def unreachable(address: object) -> str:
    return (
        f"replay_tf.reverb opens no port and this process runs no server at {address!r}, so use "
        f"{_INSTEAD}"
    )


def no_server_at(address: object) -> InvalidArgumentError:
    return InvalidArgumentError(unreachable(address))
