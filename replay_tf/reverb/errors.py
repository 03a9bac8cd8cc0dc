"""Reverb's errors, and the refusals of what only Reverb has."""

from replay_tf.core.errors import InvalidArgumentError, ReplayError, ReplayTimeoutError

FOR_OTHER_PROCESSES = (
    "replay_tf.ActorHub for other processes, or replay_tf.RayReplayBuffer for other machines"
)


class ReverbError(ReplayError):
    pass


class DeadlineExceededError(ReverbError, ReplayTimeoutError):
    pass


class UnsupportedError(ReverbError, NotImplementedError):
    pass


class MisuseError(ReverbError, RuntimeError):
    """A call came at the wrong time."""


def unsupported(part: str, instead: str) -> UnsupportedError:
    return UnsupportedError(f"replay_tf.reverb does not have {part}, so use {instead}")


class AbsentError(UnsupportedError, AttributeError):
    """`pickle` and others probe every module, and expect an `AttributeError`."""


def absent(part: str, instead: str) -> AbsentError:
    return AbsentError(*unsupported(part, instead).args)


def unreachable(address: object) -> str:
    return (
        f"replay_tf.reverb opens no port and this process runs no server at {address!r}, so use "
        f"{FOR_OTHER_PROCESSES}"
    )


def no_server_at(address: object) -> InvalidArgumentError:
    return InvalidArgumentError(unreachable(address))
