"""Reads the pickle that TF-Agents' `FrameBuffer` writes, and runs nothing that it names."""

import io
import pickle
from typing import Any

import numpy as np

from replay_tf.core.errors import SnapshotError
from replay_tf.core.spec.arrays import numeric_spec


class _Recorded:
    """Stands in for a NumPy dtype or array, whose own unpickling trusts its input too far."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


_ADMITTED = {
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy.core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "_reconstruct"),
}


# The pure-Python unpickler: the compiled one sizes a table by an index that the file chooses.
class _Unpickler(pickle._Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _ADMITTED:
            raise SnapshotError(
                f"the checkpoint's frames name {module}.{name}; only NumPy arrays are admitted"
            )
        return lambda *arguments: _Recorded(*arguments)  # New each time: a pickle can alter it.


def read_frames(data: bytes) -> dict[int, np.ndarray]:
    """Each frame by its hash."""
    try:
        table = _Unpickler(io.BytesIO(data)).load()
        return {int(key): _array(frame) for key, (frame, _) in table.items()}
    except SnapshotError:
        raise
    except Exception as error:  # Unpickling damaged data can raise nearly anything.
        raise SnapshotError(f"the checkpoint's frames are damaged: {error!r:.200}") from error


def _array(recorded: _Recorded) -> np.ndarray:
    _, shape, dtype, is_fortran, data = recorded.state
    spec = numeric_spec(shape, str(dtype.arguments[0]))
    array = np.frombuffer(data, spec.dtype.newbyteorder(dtype.state[1]))
    return array.reshape(spec.shape, order="F" if is_fortran else "C")
