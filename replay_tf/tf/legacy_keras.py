"""Offers the benchmarks the choice of Keras 2. It imports no TensorFlow."""

from replay_tf.core.tf_agents_import import prefer_keras_2 as prefer_keras_2
