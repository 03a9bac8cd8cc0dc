"""Makes a test draw the same numbers in every run, also where its code gives no seed."""

import random

import numpy as np


def seed_by_name(name):
    """Seeds Python's and NumPy's global generators, and each NumPy generator made without a seed.

    NumPy takes the entropy of those from `randbits`, so this reaches buffers and environments.
    Keras seeds its initial weights from Python's generator.
    """
    assert hasattr(np.random.bit_generator, "randbits"), "NumPy gets its entropy elsewhere now"
    entropy = random.Random(name)
    np.random.bit_generator.randbits = entropy.getrandbits
    np.random.seed(entropy.getrandbits(32))
    random.seed(entropy.getrandbits(32))
