"""Imports TF-Agents, or explains how to make that possible."""

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
from types import ModuleType

# tf-keras would bring `tensorflow` of its own version, over the user's or beside `tensorflow-cpu`.
_RECIPE = """\
    pip install tensorboard tensorflow-probability==0.23.0 gin-config gym==0.23.0 pillow
    pip install --no-deps tf-agents==0.19.0 "tf-keras=={release}.*"
and set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."""


def prefer_keras_2() -> None:
    """Chooses Keras 2, which TF-Agents needs. This has no effect once TensorFlow is imported."""
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")


def import_tf_agents() -> ModuleType:
    """Returns the `tf_agents` package, or raises an `ImportError` that says what to install."""
    if importlib.util.find_spec("tf_agents") is None:
        raise ImportError(
            "This needs TF-Agents, which is not installed; ReplayBuffer works without it. "
            + _advice(),
            name="tf_agents",
        )
    prefer_keras_2()
    try:
        import tf_agents
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"TF-Agents is installed but fails to import ({error}). {_advice()}", name="tf_agents"
        ) from error
    return tf_agents


def _advice() -> str:
    release = _tensorflow_release()
    if release == "2.15":
        return "With TensorFlow 2.15, pip install tf-agents==0.19.0"
    return f"With TensorFlow {release}, run\n{_RECIPE.format(release=release)}"


def _tensorflow_release() -> str:
    """Returns a release such as 2.19, without the seconds that importing TensorFlow takes."""
    for distribution in ("tensorflow", "tensorflow-cpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return ".".join(importlib.metadata.version(distribution).split(".")[:2])
    return "X.Y"
