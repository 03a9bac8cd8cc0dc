"""The import of Ray, and the results of calls to a shard."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from replay_tf.core.errors import ClosedError, ReplayError, ReplayTimeoutError

try:
    import ray
except ImportError as error:
    raise ImportError("RayReplayBuffer needs Ray: pip install ray", name="ray") from error

# Ray reports a lost actor by the cause of its death, and these share no base but `RayError`.
_DEATHS = (
    ray.exceptions.RayActorError,
    ray.exceptions.ObjectLostError,
    ray.exceptions.OutOfMemoryError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.LocalRayletDiedError,
    ray.exceptions.WorkerCrashedError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.ActorPlacementGroupRemoved,
    ray.exceptions.RuntimeEnvSetupError,
)
_Result = TypeVar("_Result")


class NotStarted(Exception):
    """The shard is dead, or Ray has restarted it and the learner has not yet refilled it."""


def require_ray() -> None:
    """Raises unless Ray is running, since nearly any use would start it on every interface."""
    if not ray.is_initialized():
        raise ClosedError("Ray is not running in this process; call ray.init() first")


def result_of(call: ray.ObjectRef, timeout: float, waited: float = 0.0) -> Any:
    """Returns a shard's answer. It raises the shard's own errors, and `NotStarted` for a death.

    It waits for what is left of `timeout`, of which so many seconds have been `waited` already.
    """
    require_ray()
    try:
        return ray.get(call, timeout=max(timeout - waited, 0))
    except ray.exceptions.GetTimeoutError:
        raise ReplayTimeoutError(f"a shard has not answered in {timeout:g} s") from None
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ReplayError | NotStarted):
            raise error.cause from None
        raise
    except _DEATHS as error:
        raise NotStarted(type(error).__name__) from error


def read_each(read: Callable[..., _Result], calls: Iterable[tuple]) -> list[_Result]:
    """Returns `read(*call)` for each call. It raises the first error only after the last read.

    Ray prints the traceback of every failed call that nobody has read.
    """
    results = []
    first_error = None
    for call in calls:
        try:
            results.append(read(*call))
        except ReplayError as error:
            first_error = first_error or error
    if first_error:
        raise first_error
    return results
