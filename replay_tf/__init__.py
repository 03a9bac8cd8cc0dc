"""A deduplicated, compressed experience replay buffer for TensorFlow and TF-Agents.

The names listed here are the whole public interface. Each loads on first use, so that a process
which only writes steps never imports TensorFlow.
"""

import importlib
import importlib.util
import sys
import types
from typing import TYPE_CHECKING, Any

from replay_tf.core.support import providers as _providers
from replay_tf.version import __version__ as __version__

if TYPE_CHECKING:
    from replay_tf.actors.hub import ActorHub as ActorHub
    from replay_tf.actors.ray.buffer import RayReplayBuffer as RayReplayBuffer
    from replay_tf.actors.writers import StreamRestarted as StreamRestarted
    from replay_tf.actors.writers import Writer as Writer
    from replay_tf.agents.importer import import_checkpoint as import_checkpoint
    from replay_tf.agents.learner import Observer as Observer
    from replay_tf.agents.learner import learner_arguments as learner_arguments
    from replay_tf.agents.py_hashed import PyHashedReplayBuffer as PyHashedReplayBuffer
    from replay_tf.agents.tf_hashed import TFHashedReplayBuffer as TFHashedReplayBuffer
    from replay_tf.collect.collector import Collector as Collector
    from replay_tf.collect.gymnasium_writer import GymnasiumWriter as GymnasiumWriter
    from replay_tf.collect.gymnasium_writer import gymnasium_spec as gymnasium_spec
    from replay_tf.collect.vector_writer import VectorWriter as VectorWriter
    from replay_tf.core.errors import ClosedError as ClosedError
    from replay_tf.core.errors import DatasetError as DatasetError
    from replay_tf.core.errors import InvalidArgumentError as InvalidArgumentError
    from replay_tf.core.errors import InvalidStepError as InvalidStepError
    from replay_tf.core.errors import NotEnoughDataError as NotEnoughDataError
    from replay_tf.core.errors import ReplayError as ReplayError
    from replay_tf.core.errors import ReplayTimeoutError as ReplayTimeoutError
    from replay_tf.core.errors import SnapshotError as SnapshotError
    from replay_tf.core.errors import StorageError as StorageError
    from replay_tf.core.limiter import RateLimiter as RateLimiter
    from replay_tf.core.sampling.samplers import Prioritized as Prioritized
    from replay_tf.core.sampling.samplers import Uniform as Uniform
    from replay_tf.core.sampling.views.base import SampleInfo as SampleInfo
    from replay_tf.core.sampling.views.base import View as View
    from replay_tf.core.sampling.views.episode import Episode as Episode
    from replay_tf.core.sampling.views.episode import EpisodeBatch as EpisodeBatch
    from replay_tf.core.sampling.views.hindsight import Hindsight as Hindsight
    from replay_tf.core.sampling.views.monte_carlo import MonteCarlo as MonteCarlo
    from replay_tf.core.sampling.views.monte_carlo import MonteCarloBatch as MonteCarloBatch
    from replay_tf.core.sampling.views.n_step import NStep as NStep
    from replay_tf.core.sampling.views.sequence import Sequence as Sequence
    from replay_tf.core.sampling.views.sequence import SequenceBatch as SequenceBatch
    from replay_tf.core.sampling.views.windows import Step as Step
    from replay_tf.core.sampling.views.windows import Window as Window
    from replay_tf.core.spec.arrays import ArraySpec as ArraySpec
    from replay_tf.core.spec.trajectories import PolicyStep as PolicyStep
    from replay_tf.core.spec.trajectories import TimeStep as TimeStep
    from replay_tf.core.spec.trajectories import Trajectory as Trajectory
    from replay_tf.core.spec.trajectories import Transition as Transition
    from replay_tf.core.stats import Stats as Stats
    from replay_tf.formats.exporting import export_dataset as export_dataset
    from replay_tf.formats.loading import load_dataset as load_dataset
    from replay_tf.tf.frame_buffer import FrameBuffer as FrameBuffer
    from replay_tf.tf.mixture import Mixture as Mixture
    from replay_tf.tf.replay_buffer import ReplayBuffer as ReplayBuffer
    from replay_tf.tf.summaries import write_summaries as write_summaries

_NAMES_IN = {
    "actors.hub": "ActorHub",
    "actors.ray.buffer": "RayReplayBuffer",
    "actors.writers": "StreamRestarted Writer",
    "agents.importer": "import_checkpoint",
    "agents.learner": "Observer learner_arguments",
    "agents.py_hashed": "PyHashedReplayBuffer",
    "agents.tf_hashed": "TFHashedReplayBuffer",
    "collect.collector": "Collector",
    "collect.gymnasium_writer": "GymnasiumWriter gymnasium_spec",
    "collect.vector_writer": "VectorWriter",
    "core.errors": "ClosedError DatasetError InvalidArgumentError InvalidStepError "
    "NotEnoughDataError ReplayError ReplayTimeoutError SnapshotError StorageError",
    "core.limiter": "RateLimiter",
    "core.sampling.samplers": "Prioritized Uniform",
    "core.sampling.views.base": "SampleInfo View",
    "core.sampling.views.episode": "Episode EpisodeBatch",
    "core.sampling.views.hindsight": "Hindsight",
    "core.sampling.views.monte_carlo": "MonteCarlo MonteCarloBatch",
    "core.sampling.views.n_step": "NStep",
    "core.sampling.views.sequence": "Sequence SequenceBatch",
    "core.sampling.views.windows": "Step Window",
    "core.spec.arrays": "ArraySpec",
    "core.spec.trajectories": "PolicyStep TimeStep Trajectory Transition",
    "core.stats": "Stats",
    "formats.exporting": "export_dataset",
    "formats.loading": "load_dataset",
    "tf.frame_buffer": "FrameBuffer",
    "tf.mixture": "Mixture",
    "tf.replay_buffer": "ReplayBuffer",
    "tf.summaries": "write_summaries",
}
_MODULE_OF = {name: module for module, names in _NAMES_IN.items() for name in names.split()}

# The names that need a package which may be absent. Using one then raises a helpful ImportError.
_PACKAGE_FOR = {
    name: package
    for start, package in (("agents", "tf_agents"), ("actors.ray", "ray"))
    for name, module in _MODULE_OF.items()
    if module.startswith(start)
}

__all__ = [name for name in _MODULE_OF if name not in _PACKAGE_FOR]

_providers.modules["urls"] = "replay_tf.tf.gfile"
_providers.modules["time step loops"] = "replay_tf.agents.time_step_loop"
_providers.modules["types of tf_agents"] = "replay_tf.agents.types"


def _load(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULE_OF[name]}"), name)


# Older pickles look for public classes in these modules.
for _old in (f"{__name__}.core.{name}" for name in ("contents", "samplers", "specs", "views")):
    vars(sys.modules.setdefault(_old, types.ModuleType(_old)))["__getattr__"] = _load


def __getattr__(name: str) -> Any:
    globals()[name] = value = _load(name)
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
