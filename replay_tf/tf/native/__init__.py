"""Sampling and priority updates as TensorFlow ops whose kernels are compiled by Numba."""
