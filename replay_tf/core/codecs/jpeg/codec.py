"""The public choice of lossy compression."""

from __future__ import annotations

import dataclasses

from replay_tf.core import limits


@dataclasses.dataclass(frozen=True)
class Jpeg:
    """A lossy codec, which stores uint8 images as JPEGs. Pass it as `codec=`.

    It suits cameras and videos, whose frames then take about a quarter of the memory, and take
    about fifteen times as long to sample. Games and other simple images take less with "auto". It
    is the only lossy codec, and never a default. Where only text can be given, write "jpeg:90".

    Every grey or RGB frame of uint8 comes back as its JPEG decodes, so give a mask or a map of
    labels another dtype. A frame whose JPEG would be no smaller is kept raw. All other leaves, and
    images with a side under 8 pixels, stay exact and are compressed as with "auto". A stored JPEG
    is never encoded again, by a save, a restore or an export.

    A dataset's own JPEGs need no such codec, since by default they are stored as they are.
    TensorFlow's own op decodes both kinds, on up to 64 cores and without the GIL. That has two
    consequences:

    - The first JPEG that a buffer gets, by an add or a load, starts TensorFlow's pool of threads.
      To size that pool, call `tf.config.threading.set_intra_op_parallelism_threads` earlier.
    - If you fork while another thread is running TensorFlow's own ops, the child may hang when it
      decodes a JPEG. Forking while another thread only calls `sample` for NumPy arrays is safe.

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
