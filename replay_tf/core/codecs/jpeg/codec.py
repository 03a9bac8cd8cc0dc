"""The public choice of lossy compression."""

from __future__ import annotations

import dataclasses

from replay_tf.core import limits


@dataclasses.dataclass(frozen=True)
class Jpeg:
    """A lossy codec, which stores uint8 images as JPEGs. Pass it as `codec=`.

    It suits cameras and videos, whose frames then take about a quarter of the memory, and take
    about fifteen times as long to sample. Every grey or RGB frame of uint8 comes back as its JPEG
    decodes, so give a mask or a map of labels another dtype. All other leaves stay exact, and are
    compressed as with "auto". Where only text can be given, write "jpeg:90".

    Attributes:
        quality: From 1 to 100, on libjpeg's scale.

    Raises:
        InvalidArgumentError: The quality is out of range.

    Example:
        >>> spec = replay_tf.ArraySpec((64, 64, 3), np.uint8)
        >>> buffer = replay_tf.ReplayBuffer(spec, 100, codec=replay_tf.Jpeg(quality=90))
        >>> keys = buffer.add_batch(np.full((64, 64, 3), [200, 120, 40], np.uint8))
        >>> images, info = buffer.get(keys)
        >>> bool(np.abs(images - np.array([200, 120, 40])).max() <= 2)
        True
    """

    quality: int = 90

    def __post_init__(self) -> None:
        quality = limits.whole_number("Jpeg's quality", self.quality, 1, 100)
        object.__setattr__(self, "quality", quality)
