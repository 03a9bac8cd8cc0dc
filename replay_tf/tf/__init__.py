"""The TensorFlow side: the buffer as a trackable, its ops and its dataset.

In a graph, an add calls back into Python (`write_ops.py`), while samples and new priorities go
through the ops of `native/`, which need no GIL.

A few places use TensorFlow's private names. If a release drops one, this is what happens:

- `shortcuts.py` runs the sampling op and simple maps on the caller's thread, and packs elements
  without `tf.nest`. It falls back to the public way, which is slower for each batch.
- `checkpoints.py` sees a save inside `tf.function`, and lets an unpickled buffer be restored. A
  test fails.
- `JointlyRestored`, in the same file, sees which buffers a restore will reach before any gets its
  value. They would change one by one, and a test fails.
- `path_listener.py` registers a saver, which is told a checkpoint's path. The import or a test
  fails.
- `foreign_state.py` sees another object's state in a buffer's place. A test fails.

`thread_states.py`, which speeds up callbacks, uses only Python's C interface.
"""
