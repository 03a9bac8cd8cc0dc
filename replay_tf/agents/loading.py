"""Imports TF-Agents, or explains how to make that possible."""

import contextlib
import importlib
import importlib.metadata
import importlib.util

from replay_tf.tf.legacy_keras import prefer_keras_2

# tf-keras would bring `tensorflow` of its own version, over the user's or beside `tensorflow-cpu`.
_RECIPE = """\
    pip install tensorboard tensorflow-probability==0.23.0 gin-config gym==0.23.0 pillow
    pip install --no-deps tf-agents==0.19.0 "tf-keras=={release}.*"
and set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."""


def import_tf_agents() -> None:
    if importlib.util.find_spec("tf_agents") is None:
        raise ImportError(
            "This needs TF-Agents, which is not installed; ReplayBuffer works without it. "
            + _advice(),
            name="tf_agents",
        )
    prefer_keras_2()
    try:
        importlib.import_module("tf_agents")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"TF-Agents is installed but fails to import ({error}). {_advice()}", name="tf_agents"
        ) from error


def _advice() -> str:
    release = _tensorflow_release()
    if release == "2.15":
        return "With TensorFlow 2.15, pip install tf-agents==0.19.0"
    return f"With TensorFlow {release}, run\n{_RECIPE.format(release=release)}"


def _tensorflow_release() -> str:
    """Such as 2.19, found without the seconds that importing TensorFlow takes."""
    for distribution in ("tensorflow", "tensorflow-cpu"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            return ".".join(importlib.metadata.version(distribution).split(".")[:2])
    return "X.Y"
