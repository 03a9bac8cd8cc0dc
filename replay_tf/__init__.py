"""A deduplicated, compressed experience replay buffer for TensorFlow and TF-Agents.

The names listed here are the whole public interface. Each loads on first use, so that a process
which only writes steps never imports TensorFlow.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from replay_tf.core.support import known_types as _known_types

if TYPE_CHECKING:
    from replay_tf.actors.hub import ActorHub as ActorHub
    from replay_tf.actors.ray.buffer import RayReplayBuffer as RayReplayBuffer
    from replay_tf.agents.importer import import_checkpoint as import_checkpoint
    from replay_tf.agents.learner import Observer as Observer
    from replay_tf.agents.learner import learner_arguments as learner_arguments
    from replay_tf.agents.py_hashed import PyHashedReplayBuffer as PyHashedReplayBuffer
    from replay_tf.agents.tf_hashed import TFHashedReplayBuffer as TFHashedReplayBuffer
    from replay_tf.collect.collector import Collector as Collector
    from replay_tf.collect.gymnasium_writer import GymnasiumWriter as GymnasiumWriter
    from replay_tf.collect.gymnasium_writer import gymnasium_spec as gymnasium_spec
    from replay_tf.core.errors import ClosedError as ClosedError
    from replay_tf.core.errors import InvalidArgumentError as InvalidArgumentError
    from replay_tf.core.errors import InvalidStepError as InvalidStepError
    from replay_tf.core.errors import NotEnoughDataError as NotEnoughDataError
    from replay_tf.core.errors import ReplayError as ReplayError
    from replay_tf.core.errors import ReplayTimeoutError as ReplayTimeoutError
    from replay_tf.core.errors import SnapshotError as SnapshotError
    from replay_tf.core.limiter import RateLimiter as RateLimiter
    from replay_tf.core.sampling.samplers import Prioritized as Prioritized
    from replay_tf.core.sampling.samplers import Uniform as Uniform
    from replay_tf.core.sampling.views import Episode as Episode
    from replay_tf.core.sampling.views import MonteCarlo as MonteCarlo
    from replay_tf.core.sampling.views import NStep as NStep
    from replay_tf.core.sampling.views import SampleInfo as SampleInfo
    from replay_tf.core.sampling.views import Step as Step
    from replay_tf.core.sampling.views import Window as Window
    from replay_tf.core.spec.arrays import ArraySpec as ArraySpec
    from replay_tf.tf.frame_buffer import FrameBuffer as FrameBuffer
    from replay_tf.tf.replay_buffer import ReplayBuffer as ReplayBuffer
    from replay_tf.tf.summaries import write_summaries as write_summaries

_MODULE_OF = {
    "ActorHub": "actors.hub",
    "ArraySpec": "core.spec.arrays",
    "ClosedError": "core.errors",
    "Collector": "collect.collector",
    "Episode": "core.sampling.views",
    "FrameBuffer": "tf.frame_buffer",
    "GymnasiumWriter": "collect.gymnasium_writer",
    "InvalidArgumentError": "core.errors",
    "InvalidStepError": "core.errors",
    "MonteCarlo": "core.sampling.views",
    "NStep": "core.sampling.views",
    "NotEnoughDataError": "core.errors",
    "Observer": "agents.learner",
    "Prioritized": "core.sampling.samplers",
    "PyHashedReplayBuffer": "agents.py_hashed",
    "RateLimiter": "core.limiter",
    "RayReplayBuffer": "actors.ray.buffer",
    "ReplayBuffer": "tf.replay_buffer",
    "ReplayError": "core.errors",
    "ReplayTimeoutError": "core.errors",
    "SampleInfo": "core.sampling.views",
    "SnapshotError": "core.errors",
    "Step": "core.sampling.views",
    "TFHashedReplayBuffer": "agents.tf_hashed",
    "Uniform": "core.sampling.samplers",
    "Window": "core.sampling.views",
    "gymnasium_spec": "collect.gymnasium_writer",
    "import_checkpoint": "agents.importer",
    "learner_arguments": "agents.learner",
    "write_summaries": "tf.summaries",
}

# The names that need a package which may be absent. Using one then raises a helpful ImportError.
_PACKAGE_FOR = {
    name: package
    for start, package in (("agents", "tf_agents"), ("actors.ray", "ray"))
    for name, module in _MODULE_OF.items()
    if module.startswith(start)
}

__all__ = [name for name in _MODULE_OF if name not in _PACKAGE_FOR]

_known_types.register(
    "tf_agents", lambda: importlib.import_module(f"{__name__}.agents.types").BY_NAME
)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    """Without the names that cannot load, since `inspect` and `help` fetch every one."""
    usable = (name for name, package in _PACKAGE_FOR.items() if _is_installed(package))
    return sorted({*globals(), *__all__, *usable})


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):  # An import hook refuses it, or a stub has its name.
        return False
