"""Imports TF-Agents, or explains how to make that possible."""

import importlib
import importlib.util
import os
import sys

_RECIPE = """\
    pip install tf-keras tensorboard tensorflow-probability==0.23.0 gin-config gym==0.23.0 pillow
    pip install --no-deps tf-agents==0.19.0
and set TF_USE_LEGACY_KERAS=1 before TensorFlow is imported."""


def import_tf_agents() -> None:
    if importlib.util.find_spec("tf_agents") is None:
        raise ImportError(
            "This needs TF-Agents, which is not installed; ReplayBuffer works without it. "
            f"With TensorFlow 2.15, pip install tf-agents==0.19.0. With a newer one:\n{_RECIPE}",
            name="tf_agents",
        )
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")  # TF-Agents cannot use Keras 3.
    try:
        importlib.import_module("tf_agents")
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"TF-Agents is installed but fails to import ({error}). "
            f"With TensorFlow 2.16 or later, run\n{_RECIPE}",
            name="tf_agents",
        ) from error
