"""Chooses the Keras that TF-Agents needs. Imports no TensorFlow."""

import importlib.util
import os
import sys


def prefer_keras_2() -> None:
    """TF-Agents cannot use Keras 3. Once TensorFlow has been imported, it is too late for this."""
    if "tensorflow" not in sys.modules and importlib.util.find_spec("tf_keras"):
        os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")
