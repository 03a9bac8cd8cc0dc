"""Decodes the image files in a LeRobot dataset's rows with Pillow, as LeRobot does."""

import functools
import io
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from replay_tf.core.codecs.jpeg.files import JpegFiles, is_jpeg
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.formats.reader import Values

_FORMATS = "PNG", "JPEG", "TIFF"  # Depth maps are TIFF.


def image_files(rows: list[dict]) -> list[bytes]:
    """Returns the file in each row of a column of images. Their paths are never followed."""
    files = [row["bytes"] if row else b"" for row in rows]
    if not all(files):
        raise ValueError("a row does not hold its image")
    return files


def image_spec(file: bytes) -> ArraySpec:
    """Returns the spec of an image, as (height, width, channels), from its header."""
    return _spec_of(_open(file))


def images_of(files: list[bytes], spec: ArraySpec) -> Values:
    """Returns the images in these files, which must all have this spec. JPEGs stay encoded."""
    if spec.dtype == np.uint8 and spec.shape[-1] in (1, 3) and all(map(is_jpeg, files)):
        return JpegFiles(np.array(files, object), spec.shape, like_pillow=True)
    with ThreadPoolExecutor(os.cpu_count(), "replay_tf-images") as pool:
        return np.stack(list(pool.map(functools.partial(_decode, spec), files)))


def _decode(spec: ArraySpec, file: bytes) -> np.ndarray:
    image = _open(file)
    if _spec_of(image) != spec:
        raise ValueError(f"an image is {_spec_of(image)}, but the first was {spec}")
    image.verify()  # Decoding does not look at a PNG's checksums. This uses the image up.
    return np.asarray(_open(file), spec.dtype).reshape(spec.shape)


def _open(file: bytes) -> Image.Image:
    return Image.open(io.BytesIO(file), formats=_FORMATS)


def _spec_of(image: Image.Image) -> ArraySpec:
    pixel = np.asarray(Image.new(image.mode, (1, 1)))
    return ArraySpec((image.height, image.width, pixel.size), pixel.dtype)
