"""Tells a buffer with a directory where TensorFlow saves and restores its checkpoints.

`PythonState` is not told. A registered saver is, after all Python state has been saved or restored.
"""

import os
import threading
import weakref

import numpy as np
import tensorflow as tf
from tensorflow.python.saved_model import registration

from replay_tf.core.interfaces import StoredSource

_SAVER = "replay_tf.path"  # Checkpoints store this name.


class PathListener(tf.Module):
    """A child of a buffer that saves nothing, and passes on the checkpoint's path."""

    def __init__(self, core: StoredSource) -> None:
        super().__init__(name="path_listener")
        self._core = weakref.ref(core)  # In graph mode, TensorFlow keeps a listener for good.
        # The thread that captured the buffer last. A session saves on a thread of its own.
        self.saving_thread = threading.current_thread()

    def __reduce__(self) -> tuple:
        return PathListener, (self._core(),)

    def note_save(self, saver_prefix: bytes, thread: threading.Thread) -> None:
        """Takes the prefix that TensorFlow gives a saver, which ends in the saver's name."""
        if core := self._core():
            core.note_save(os.fsdecode(saver_prefix).removesuffix(f"-{_SAVER}"), thread)

    def note_restore(self, prefix: bytes) -> None:
        """Takes the prefix of the checkpoint that has just been restored."""
        if core := self._core():
            core.note_restore(os.fsdecode(prefix))


def _save(trackables: dict[str, PathListener], file_prefix: tf.Tensor) -> list[tf.Tensor]:
    if not tf.is_symbolic_tensor(file_prefix):
        for listener in trackables.values():
            listener.note_save(file_prefix.numpy(), threading.current_thread())
        return []

    def note_in_session(fed_prefix: bytes) -> np.bool_:
        for listener in trackables.values():
            listener.note_save(fed_prefix, listener.saving_thread)
        return np.True_

    # In graph mode the path is fed later, and an op runs only if some part of the save needs it.
    is_noted = tf.numpy_function(note_in_session, [file_prefix], tf.bool)
    saved = tf.raw_ops.SaveV2(
        prefix=file_prefix, tensor_names=[_SAVER], shape_and_slices=[""], tensors=[is_noted]
    )
    with tf.control_dependencies([saved]):
        return [tf.identity(file_prefix)]


def _restore(trackables: dict[str, PathListener], merged_prefix: tf.Tensor) -> None:
    # In graph mode the path is fed later, and TensorFlow would run no op that we made here.
    if not tf.is_symbolic_tensor(merged_prefix):
        for listener in trackables.values():
            listener.note_restore(merged_prefix.numpy())


registration.register_checkpoint_saver(
    package="replay_tf",
    name="path",
    predicate=lambda trackable: isinstance(trackable, PathListener),
    save_fn=_save,
    restore_fn=_restore,
)
