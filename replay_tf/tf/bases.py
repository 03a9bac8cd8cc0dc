"""The TensorFlow classes that ours extend. Type checkers read `bases.pyi` in place of this."""

import tensorflow as tf

Module = tf.Module
PythonState = tf.train.experimental.PythonState
