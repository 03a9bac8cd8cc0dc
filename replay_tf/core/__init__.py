"""The buffer itself: NumPy and compiled kernels, with no TensorFlow import."""
