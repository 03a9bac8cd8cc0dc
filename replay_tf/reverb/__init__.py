"""Stands in for the part of Reverb that TF-Agents calls, within one machine.

Nothing here loads TensorFlow before a name is used, so `install` can be a program's first line.
The modules whose names start with an underscore are not public.
"""

import functools
import importlib.machinery
import sys
import types

import lazy_loader

from replay_tf.core.errors import ReplayError
from replay_tf.reverb._unsupported import PLACEHOLDERS, AbsentError, lacks

# Our modules, with the public names that each defines.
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
    __name__, submod_attrs={module: names.split() for module, names in _NAMES_IN.items()}
)

# Reverb's modules, parents first, with the names that we have of each.
_REVERB_MODULES = {
    "reverb": "Client DeadlineExceededError ReplaySample ReverbError SampleInfo Server TFClient "
    "Table TrajectoryColumn TrajectoryDataset TrajectoryWriter",
    "reverb.checkpointers": _NAMES_IN["checkpointers"],
    "reverb.client": "Client",
    "reverb.errors": _NAMES_IN["errors"],
    "reverb.item_selectors": _NAMES_IN["selectors"],
    "reverb.pattern_dataset": "",
    "reverb.platform": "",
    "reverb.platform.checkpointers_lib": _NAMES_IN["checkpointers"],
    "reverb.platform.default": "",
    "reverb.platform.default.checkpointers": _NAMES_IN["checkpointers"],
    "reverb.pybind": "",
    "reverb.rate_limiters": _NAMES_IN["rate_limiters"],
    "reverb.replay_sample": _NAMES_IN["samples"],
    "reverb.reverb_types": "TableInfo",
    "reverb.selectors": _NAMES_IN["selectors"],
    "reverb.server": "Server Table",
    "reverb.structured": "",
    "reverb.structured_writer": "",
    "reverb.tf_client": "TFClient",
    "reverb.timestep_dataset": "",
    "reverb.trajectory_dataset": "TrajectoryDataset",
    "reverb.trajectory_writer": "TrajectoryColumn TrajectoryWriter",
}


def install() -> None:
    """Makes `import reverb` find this stand-in from now on, also inside TF-Agents.

    Reverb itself need not be installed. A second call does nothing.

    Raises:
        ReplayError: Reverb itself has already been imported.
    """
    if sys.modules.get("reverb") not in (None, _stand_ins["reverb"]):
        raise ReplayError(
            "Reverb itself has already been imported; call replay_tf.reverb.install() before any "
            "`import reverb`"
        )
    sys.modules.update(_stand_ins)


def _load(module: types.ModuleType, name: str) -> object:
    """Serves as the `__getattr__` of a module that stands in for one of Reverb's."""
    if name in PLACEHOLDERS:
        return PLACEHOLDERS[name]
    if name not in module.__all__:
        raise AbsentError(
            lacks(f"{module.__name__}.{name}", "one of the names in the manual's API page")
        )
    vars(module)[name] = _import_name(name)
    return vars(module)[name]


def _make_stand_ins() -> dict[str, types.ModuleType]:
    modules: dict[str, types.ModuleType] = {}
    for path, names in _REVERB_MODULES.items():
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


_stand_ins = _make_stand_ins()
# This makes `from replay_tf import reverb` as good as `import reverb`.
__getattr__ = functools.partial(getattr, _stand_ins["reverb"])
