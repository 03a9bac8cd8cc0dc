"""A deduplicated, compressed experience replay buffer for TensorFlow and TF-Agents.

The names listed here are the whole public interface. Each loads on first use, so that a process
which only writes steps never imports TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from replay_tf.core.errors import ClosedError as ClosedError
    from replay_tf.core.errors import InvalidArgumentError as InvalidArgumentError
    from replay_tf.core.errors import InvalidStepError as InvalidStepError
    from replay_tf.core.errors import NotEnoughDataError as NotEnoughDataError
    from replay_tf.core.errors import ReplayError as ReplayError
    from replay_tf.core.errors import ReplayTimeoutError as ReplayTimeoutError
    from replay_tf.core.errors import SnapshotError as SnapshotError

_MODULE_OF = {
    "ClosedError": "core.errors",
    "InvalidArgumentError": "core.errors",
    "InvalidStepError": "core.errors",
    "NotEnoughDataError": "core.errors",
    "ReplayError": "core.errors",
    "ReplayTimeoutError": "core.errors",
    "SnapshotError": "core.errors",
}

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_MODULE_OF})
