"""Tells colour images from stacks of grey frames, which have the same shapes.

A *plane* is a slice that may be either. Grey frames move through a stack, so a grey plane soon
turns up again in another channel, which a colour plane does not. A wrong answer costs memory and
time, but every step still comes back exactly as it was given.

The question comes up for an inferred stack axis whose length is a multiple of 3. It is answered at
each add, leaf by leaf:

- A plane that was lately in another channel has the leaf stored as planes for 256 more steps. Such
  signs add up, to at most 4,096 steps.
- Once none of those steps is left, an image of three different planes makes the leaf colour. But a
  leaf that is not yet colour stays planes if they differ as if things had moved.
- Images with equal planes, such as padding, leave the answer as it was. At first that is planes.

One buffer can so hold steps of both kinds. `rows.py` says how their rows differ, and `rebuild_all`
sees from each step's payload refs which it is. `codecs/encoder.py` closes the dictionary of the
kind that a leaf has left. Each actor has a detector of its own, and none is saved.
"""

from typing import NamedTuple

import numpy as np

from replay_tf.core import memory
from replay_tf.core.jit.decorators import kernel, record, subroutine
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.storage import COLOURS

# Where a plane was last seen. Half of its digest picks the record, and the other gives the tag.
_RECENT_PLANE = record(tag="i4", leaf="i2", channel="i2")
_FEWEST_RECENT, _MOST_RECENT = 1 << 14, 1 << 22
# Each sign of grey has a leaf taken for grey for so many more steps. Shuffled steps give few signs.
_GREY_STEPS_PER_SIGN, _MOST_GREY_STEPS = 256, 4096
_MOST_IN_MOTION = 0.25  # The fraction of its bytes in which a frame may differ from the one before.


class Planes(NamedTuple):
    """One leaf of some staged steps, divided into planes."""

    leaf: int  # Its number among the layout's frame leaves.
    data: np.ndarray  # The bytes of its planes, end to end.
    digests: np.ndarray  # int64 [step, frame, 2], for the frames of all leaves.
    frames: np.ndarray  # Which of each step's frames are this leaf's planes.


class ColourDetector:
    """Decides at each add which of the leaves that may be colour are. It is not thread-safe."""

    def __init__(self, layout: Layout, streams: int) -> None:
        planes = streams * sum(leaf.count for leaf in layout.frame_leaves if leaf.detects_colour)
        room = min(max(2 * planes, _FEWEST_RECENT), _MOST_RECENT) if planes else 1
        self._recent = memory.lazy_zeros(memory.power_of_two(room), _RECENT_PLANE)
        # For each frame leaf: for how many more steps it counts as grey, and the latest answer.
        self._grey_steps = np.zeros(len(layout.frame_leaves), np.int64)
        self._is_colour = [False] * len(layout.frame_leaves)

    def is_colour(self, planes: Planes) -> bool:
        """Looks at a leaf's new steps, and tells whether to store them as colour images.

        An image with equal planes, such as padding, could be either, and leaves the answer as it
        was. At first that is grey.
        """
        leaf = planes.leaf
        image = _look_for_grey(planes.digests, planes.frames, leaf, self._recent, self._grey_steps)
        if self._grey_steps[leaf]:
            self._is_colour[leaf] = False
        elif image >= 0 and not self._is_colour[leaf]:
            count = len(planes.digests) * len(planes.frames) // COLOURS
            if _looks_like_motion(planes.data.reshape(count, COLOURS, -1)[image]):
                self._grey_steps[leaf] = _GREY_STEPS_PER_SIGN
            else:
                self._is_colour[leaf] = True
        return self._is_colour[leaf]


def _looks_like_motion(image: np.ndarray) -> bool:
    """Tells whether an image's planes differ in few places, and by as much one way as the other.

    That is so where things have moved, and not where they are coloured. It needs no earlier step.
    """
    for change in np.diff(image.astype(np.int16), axis=0):
        is_local = np.count_nonzero(change) <= _MOST_IN_MOTION * len(change)
        if not is_local or 2 * abs(change.sum()) > np.abs(change).sum():
            return False
    return True


@subroutine
def _is_unique(digests: np.ndarray, first: int, channel: int) -> bool:
    """Tells whether a plane differs from the others of the image that starts at `first`."""
    for other in range(COLOURS):
        if other != channel and digests[first + other, 0] == digests[first + channel, 0]:
            return False
    return True


@kernel
def _look_for_grey(
    digests: np.ndarray, frames: np.ndarray, leaf: int, recent: np.ndarray, grey_steps: np.ndarray
) -> int:
    """Records the planes in `recent`, and raises `grey_steps` if one was in another channel.

    Returns the number of an image whose planes all differ, or -1 if there is none.
    """
    distinct_image = -1
    images = len(frames) // COLOURS
    grey_steps[leaf] = max(grey_steps[leaf] - len(digests), 0)
    for step in range(len(digests)):
        seen_in = -1  # The leaf in which a plane of this step had another channel.
        for image in range(images):
            first = frames[image * COLOURS]
            unique_planes = 0
            for channel in range(COLOURS):
                if _is_unique(digests[step], first, channel):
                    unique_planes += 1
                    seen = recent[digests[step, first + channel, 0] & (len(recent) - 1)]
                    tag = digests[step, first + channel, 1] >> 32 | 1  # An empty record has 0.
                    if seen.tag == tag and seen.channel != channel:
                        seen_in = seen.leaf
                    seen.tag, seen.leaf, seen.channel = tag, leaf, channel
            if unique_planes == COLOURS:
                distinct_image = step * images + image
        if seen_in >= 0:  # It may be another leaf, as with an observation and the next.
            grey_steps[leaf] = min(grey_steps[leaf] + _GREY_STEPS_PER_SIGN, _MOST_GREY_STEPS)
            grey_steps[seen_in] = max(grey_steps[seen_in], grey_steps[leaf])
    return distinct_image
