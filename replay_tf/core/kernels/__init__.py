"""Compiled kernels. They trust their arguments: the classes one level up do the checking."""
