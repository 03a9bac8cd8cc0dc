"""Finds the functions of TensorFlow's C interface. Only a call loads TensorFlow."""

import ctypes
import functools
from pathlib import Path

# Where the wheels for Linux, macOS and Windows have the interface. TensorFlow has loaded them.
_LIBRARIES = (
    "libtensorflow_framework.so.2",
    "libtensorflow_cc.so.2",
    "libtensorflow_framework.2.dylib",
    "libtensorflow_cc.2.dylib",
    "python/_pywrap_tensorflow_common.dll",
)


def library_with(function: str) -> ctypes.PyDLL | None:
    """Returns the library of TensorFlow that exports a function, or None if none does."""
    return next((library for library in _libraries() if hasattr(library, function)), None)


@functools.cache
def _libraries() -> list[ctypes.PyDLL]:
    import tensorflow as tf

    paths = (Path(tf.sysconfig.get_lib(), name) for name in _LIBRARIES)
    return [ctypes.PyDLL(str(path)) for path in paths if path.exists()]
