"""Small steps of a prioritized draw, each of which would be several calls to NumPy."""

import numpy as np

from replay_tf.core.kernels.jit import kernel


@kernel
def stratify(fractions: np.ndarray, uniforms: np.ndarray) -> None:
    """Moves each fraction into its own equal share of the range from 0 to 1, and shuffles them."""
    for number in range(len(fractions)):
        fraction = (fractions[number] + number) / len(fractions)
        other = min(int(uniforms[number] * (number + 1)), number)
        fractions[number] = fractions[other]
        fractions[other] = fraction


@kernel
def weigh(probabilities: np.ndarray, beta: float, weights: np.ndarray) -> None:
    least = 1.0
    for chance in probabilities:
        least = min(least, chance) if chance > 0 else least
    for number in range(len(weights)):
        chance = probabilities[number]
        weights[number] = (least / chance) ** beta if chance > 0 else 0
