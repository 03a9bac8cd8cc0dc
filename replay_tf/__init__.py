"""A deduplicated, compressed experience replay buffer for TensorFlow and TF-Agents.

The names in `replay_tf` and in `replay_tf.reverb` are the whole public interface. Each loads on
first use, so that a process which only writes steps never imports TensorFlow.

Where Ray or TF-Agents is absent, `dir(replay_tf)` leaves out the names that need it. Using one of
them, even in `hasattr`, raises an `ImportError` that says what to install.

`replay_tf.__version__` is the version as a string, which `replay-tf --version` prints.
"""

import importlib.util

import lazy_loader

from replay_tf.version import __version__ as __version__

# `__init__.pyi` lists them.
_load, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)

# These names need a package that may be absent. Using one then raises advice on what to install.
_PACKAGE_FOR = {
    "Observer": "tf_agents",
    "PyHashedReplayBuffer": "tf_agents",
    "RayReplayBuffer": "ray",
    "TFHashedReplayBuffer": "tf_agents",
    "import_checkpoint": "tf_agents",
    "learner_arguments": "tf_agents",
}

__all__ = [name for name in _NAMES if name not in _PACKAGE_FOR]


def __getattr__(name: str) -> object:
    """Loads a public name at its first use."""
    globals()[name] = _load(name)
    return globals()[name]


def __dir__() -> list[str]:
    """Lists only the names that can load, since `inspect` and `help` fetch every one."""
    usable = [name for name, package in _PACKAGE_FOR.items() if _is_installed(package)]
    return sorted({*globals(), *__all__, *usable})


def _is_installed(package: str) -> bool:
    try:
        return importlib.util.find_spec(package) is not None
    except (ImportError, ValueError):  # An import hook refuses it, or a stub has its name.
        return False
