"""Gives a palette's values their codes, so that near values have near codes.

Differences of codes are small only in that order, and a code can never change. So where values are
evenly spaced, as scaled bytes are, codes are left free for those that have yet to be seen. Codes
wrap around, as their differences do, so it does not matter which value gets code 0.
"""

import math
from collections.abc import Callable

import numpy as np

from replay_tf.core.codecs.palettes.palette import CODES

SortKey = Callable[[np.ndarray], np.ndarray]  # It gives a float for each value, from its bits.

_LARGEST = 1e30  # Infinities count as this, so that all gaps are finite.
_HUES = 8
_GREYS_SATURATION = 0.1
_WIDEST_SINGLE_STEP = 1.5  # It is a multiple of the smallest gap. Rounding makes steps unequal.


def number_keys(dtype: np.dtype, values: np.ndarray) -> np.ndarray:
    """Orders numbers of this dtype by size. A NaN counts as 0."""
    with np.errstate(invalid="ignore"):  # Some NaNs signal.
        numbers = values.view(dtype).astype(np.float64)
    return np.nan_to_num(numbers).clip(-_LARGEST, _LARGEST)


def colour_keys(values: np.ndarray) -> np.ndarray:
    """Orders by hue, with the greys first, and then by luma: a surface has shades of one hue."""
    colours = values.view(np.uint8).reshape(len(values), -1)[:, :3].astype(np.float64)
    red, green, blue = colours.T
    luma = (2 * red + 5 * green + blue) / 8
    turns = np.arctan2(green - blue, red - (green + blue) / 2) / (2 * np.pi)
    hue = np.rint(turns * _HUES) % _HUES
    saturation = np.ptp(colours, axis=1) / (colours.max(axis=1) + 1)
    return np.where(saturation < _GREYS_SATURATION, -1, hue) * 256 + luma


class CodeOrder:
    """Assigns the codes of one table, first to some distinct values. `codes` has them by value."""

    def __init__(self, values: np.ndarray, sort_key: SortKey) -> None:
        self._sort_key = sort_key
        self._dtype = values.dtype
        values = values[sort_key(values).argsort(kind="stable")]
        gaps = np.diff(sort_key(values))
        self._step = _even_step(gaps)
        codes = np.append(0, _steps_in(gaps, self._step).cumsum()).astype(np.int64)
        self.codes: dict[int, int] = dict(zip(values.tolist(), codes.tolist()))
        self.misplaced = 0  # How many values came too late for the code that suited them.

    @property
    def values(self) -> np.ndarray:
        """The values that have codes, in the order of `codes`."""
        return np.array(list(self.codes), self._dtype)

    def has_room_for(self, values: np.ndarray) -> bool:
        return len(self.codes.keys() | values.tolist()) <= CODES

    def add(self, values: np.ndarray) -> None:
        """Gives codes to those of the values that have none. There must be room for them."""
        for value, key in zip(values.tolist(), self._sort_key(values).tolist()):
            if value not in self.codes:
                wanted = self._suitable_code(key)
                code = self._nearest_free_code(wanted)
                self.codes[value] = code
                if code != wanted:
                    self.misplaced += 1

    def _suitable_code(self, key: float) -> int:
        """Returns the code that suits a sort key, by counting steps from the nearest value's."""
        gaps = key - self._sort_key(self.values)
        nearest = np.abs(gaps).argmin()
        steps = min(max(float(gaps[nearest]) / self._step, -CODES), CODES)
        return (list(self.codes.values())[nearest] + round(steps)) % CODES

    def _nearest_free_code(self, wanted: int) -> int:
        free = set(range(CODES)).difference(self.codes.values())
        return min(free, key=lambda code: min((code - wanted) % CODES, (wanted - code) % CODES))


def _even_step(gaps: np.ndarray) -> float:
    """Returns the step of which the gaps are about multiples, or infinity if codes are too few."""
    positive = gaps[gaps > 0]
    if not len(positive):
        return math.inf
    step = float(positive[positive < positive.min() * _WIDEST_SINGLE_STEP].mean())
    return step if _steps_in(gaps, step).sum() < CODES else math.inf


def _steps_in(gaps: np.ndarray, step: float) -> np.ndarray:
    """Returns how many steps each gap is. That is at least 1, as values need distinct codes."""
    return np.rint(np.minimum(gaps, CODES * step) / step).clip(min=1)
