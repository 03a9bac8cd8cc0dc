"""Tells colour images from stacks of grey frames, which have the same shapes.

Grey frames move through a stack, so a plane soon turns up in another channel. A colour's does not.
A wrong verdict costs memory and time, but no step comes back any different.
"""

from typing import Any

import numpy as np

from replay_tf.core import memory
from replay_tf.core.jit.decorators import kernel, record, subroutine
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.storage import COLOURS

_SIGHTING = record(tag="i4", leaf="i2", channel="i2")  # Where a plane was last seen.
_FEWEST_SIGHTINGS, _MOST_SIGHTINGS = 1 << 14, 1 << 22
# Each sign of grey keeps a leaf in planes for so many more steps, since shuffled steps give few.
_CREDIT, _MOST_CREDIT = 256, 4096
_MOST_IN_MOTION = 0.25  # The share of its bytes in which a frame may differ from the one before.


class ColourDetector:
    """For the leaves whose content decides. Not thread-safe."""

    def __init__(self, layout: Layout, streams: int) -> None:
        planes = streams * sum(leaf.count for leaf in layout.frame_leaves if leaf.is_judged)
        room = min(max(2 * planes, _FEWEST_SIGHTINGS), _MOST_SIGHTINGS) if planes else 1
        self._sightings = memory.lazy_zeros(memory.power_of_two(room), _SIGHTING)
        self._credits = np.zeros(len(layout.frame_leaves), np.int64)
        self._depths = [leaf.count for leaf in layout.frame_leaves]
        self._verdicts = [False] * len(layout.frame_leaves)

    def is_colour(self, leaf: int, digests: np.ndarray, first: int, planes: np.ndarray) -> bool:
        """For one of the frame leaves, whose planes have the digests[stream, first:].

        Images with equal planes, such as padding, could be either, and change no verdict.
        """
        depth = self._depths[leaf]
        telling = _weigh(digests, first, depth, leaf, self._sightings, self._credits)
        if self._credits[leaf]:
            self._verdicts[leaf] = False
        elif telling >= 0 and not self._verdicts[leaf]:
            images = planes.reshape(len(digests) * depth // COLOURS, COLOURS, -1)
            if _looks_like_motion(images[telling]):
                self._credits[leaf] = _CREDIT
            else:
                self._verdicts[leaf] = True
        return self._verdicts[leaf]


def _looks_like_motion(planes: np.ndarray) -> bool:
    """Whether the planes differ in few places, and by as much one way as the other.

    That is so where things have moved, and not where they are coloured. It needs no earlier step.
    """
    for change in np.diff(planes.astype(np.int16), axis=0):
        is_local = np.count_nonzero(change) <= _MOST_IN_MOTION * len(change)
        if not is_local or 2 * abs(change.sum()) > np.abs(change).sum():
            return False
    return True


@subroutine
def _is_alone(digests: Any, first: int, channel: int) -> bool:
    """Whether no other plane of the image at `first` is the same."""
    equals = 0
    for other in range(first, first + COLOURS):
        equals += digests[other, 0] == digests[first + channel, 0]
    return equals == 1


@kernel
def _weigh(
    digests: np.ndarray,
    start: int,
    depth: int,
    leaf: int,
    sightings: np.ndarray,
    credits: np.ndarray,
) -> int:
    """Updates the credits. Returns the number of an image whose planes all differ, or -1."""
    telling = -1
    credits[leaf] = max(credits[leaf] - len(digests), 0)
    for stream in range(len(digests)):
        own, partner = digests[stream], -1
        for first in range(start, start + depth, COLOURS):
            alone = 0
            for channel in range(COLOURS):
                if _is_alone(own, first, channel):
                    alone += 1
                    seen = sightings[own[first + channel, 0] & (len(sightings) - 1)]
                    tag = own[first + channel, 1] >> 32 | 1  # An empty place has 0.
                    if seen.tag == tag and seen.channel != channel:
                        partner = seen.leaf
                    seen.tag, seen.leaf, seen.channel = tag, leaf, channel
            if alone == COLOURS:
                telling = (stream * depth + first - start) // COLOURS
        if partner >= 0:  # It may be another leaf, as with an observation and the next.
            credits[leaf] = min(credits[leaf] + _CREDIT, _MOST_CREDIT)
            credits[partner] = max(credits[partner], credits[leaf])
    return telling
