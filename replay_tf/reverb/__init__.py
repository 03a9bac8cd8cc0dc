"""Stands in for the part of Reverb that TF-Agents calls, within one process.

Nothing here loads TensorFlow before a name is used, so `install` can be a program's first line.
"""

import functools
import importlib.machinery
import sys
import types
from typing import Any

import lazy_loader

from replay_tf.core.errors import ReplayError
from replay_tf.reverb.errors import absent
from replay_tf.reverb.placeholders import PLACEHOLDERS

_NAMES_IN = {
    "checkpointers": "CheckpointerBase DefaultCheckpointer TempDirCheckpointer "
    "default_checkpointer",
    "client": "Client",
    "dataset": "TrajectoryDataset",
    "errors": "DeadlineExceededError ReverbError",
    "history": "TrajectoryColumn",
    "rate_limiters": "MinSize Queue RateLimiter SampleToInsertRatio Stack",
    "samples": "ReplaySample SampleInfo",
    "selectors": "Fifo Lifo MaxHeap MinHeap Prioritized Uniform",
    "server": "Server",
    "table": "Table TableInfo",
    "tf_client": "TFClient",
    "writer": "TrajectoryWriter",
}
_import_name, _, _ = lazy_loader.attach(
    __name__, submod_attrs={file: names.split() for file, names in _NAMES_IN.items()}
)

# Reverb's modules, parents first, with the names that we have of each.
_MODULES = {
    "reverb": "Client DeadlineExceededError ReplaySample ReverbError SampleInfo Server TFClient "
    "Table TrajectoryColumn TrajectoryDataset TrajectoryWriter",
    "reverb.platform": "",
    "reverb.platform.default": "",
    **dict.fromkeys(
        [
            "reverb.checkpointers",
            "reverb.platform.checkpointers_lib",
            "reverb.platform.default.checkpointers",
        ],
        _NAMES_IN["checkpointers"],
    ),
    **dict.fromkeys(["reverb.item_selectors", "reverb.selectors"], _NAMES_IN["selectors"]),
    **{
        f"reverb.{own}": _NAMES_IN[own]
        for own in ("client", "errors", "rate_limiters", "tf_client")
    },
    "reverb.replay_sample": _NAMES_IN["samples"],
    "reverb.reverb_types": "TableInfo",
    "reverb.server": "Server Table",
    "reverb.trajectory_dataset": "TrajectoryDataset",
    "reverb.trajectory_writer": "TrajectoryColumn TrajectoryWriter",
    **{
        f"reverb.{name}": ""
        for name in "pattern_dataset pybind structured structured_writer timestep_dataset".split()
    },
}


def install() -> None:
    """From now on `import reverb` finds this, also inside TF-Agents."""
    if sys.modules.get("reverb") not in (None, _modules["reverb"]):
        raise ReplayError(
            "Reverb itself has already been imported; call replay_tf.reverb.install() before any "
            "`import reverb`"
        )
    sys.modules.update(_modules)


def _load(module: types.ModuleType, name: str) -> Any:
    if name in PLACEHOLDERS:
        return PLACEHOLDERS[name]
    if name not in module.__all__:
        raise absent(f"{module.__name__}.{name}", "one of the names in the manual's API page")
    vars(module)[name] = _import_name(name)
    return vars(module)[name]


def _new_modules() -> dict[str, types.ModuleType]:
    modules: dict[str, Any] = {}
    for path, names in _MODULES.items():
        module = modules[path] = types.ModuleType(path, __doc__)
        vars(module).update(
            __spec__=importlib.machinery.ModuleSpec(path, None, is_package=True),
            __path__=[],
            __all__=names.split(),
            __getattr__=functools.partial(_load, module),
        )
        parent, _, name = path.rpartition(".")
        if parent:
            setattr(modules[parent], name, module)
    return modules


_modules = _new_modules()


def __getattr__(name: str) -> Any:
    """So that `from replay_tf import reverb` works too."""
    return getattr(_modules["reverb"], name)
