"""Gives an export its images as files: a stored JPEG as it is, and any other as a PNG."""

from collections.abc import Iterable

import numpy as np
import tensorflow as tf

from replay_tf.core.codecs.jpeg.files import stored_files
from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.spec.layout import Layout, Leaf

COMPRESSION_LEVEL = 1  # Of zlib and PNG. Higher ones take several times as long, to save little.


def find_jpeg_leaves(layout: Layout, selections: Iterable[Selection]) -> dict[Leaf, bool]:
    """Returns the leaves that hold JPEGs, and whether the first of each is decoded like Pillow.

    A dataset has one way to decode a leaf, so its JPEGs of the other kind must become PNGs.
    """
    like_pillow: dict[Leaf, bool] = {}
    candidates = list(filter(_is_one_image, layout.compressed))
    for selection in selections if candidates else ():
        for leaf in candidates:
            if first := next(filter(None, _stored_jpegs(selection, leaf)), None):
                _, like_pillow[leaf] = first
        candidates = [leaf for leaf in candidates if leaf not in like_pillow]
        if not candidates:
            break
    return like_pillow


def take_jpegs(selection: Selection, leaf: Leaf, like_pillow: bool) -> np.ndarray:
    """Returns the leaf's JPEG for each selected step that has one of this kind, and else None.

    In the selection those become padding, so that building it does not decode them.
    """
    jpegs = _stored_jpegs(selection, leaf)
    files = np.array([one[0] if one and one[1] == like_pillow else None for one in jpegs], object)
    _payload_refs(selection, leaf)[files.astype(bool)] = 0
    return files


def fill_with_pngs(files: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Returns what `take_jpegs` gave, with a PNG of the step's image in place of each None."""
    is_missing = ~files.astype(bool)
    if is_missing.any():
        files[is_missing] = encode_pngs(images[is_missing])
    return files


def encode_pngs(images: np.ndarray) -> np.ndarray:
    """Returns a file for each image of [step, height, width], with or without channels."""
    with_channels = images.reshape(*images.shape[:3], -1)
    return tf.io.encode_png(with_channels, COMPRESSION_LEVEL).numpy()


def _is_one_image(leaf: Leaf) -> bool:
    """Tells whether a step's leaf is a grey or an RGB image. With history, it is a stack."""
    shape = leaf.spec.shape
    has_image_shape = len(shape) >= 2 and shape[2:] in ((), (1,), (3,))
    return has_image_shape and leaf.spec.dtype == np.uint8 and not leaf.history


def _stored_jpegs(selection: Selection, leaf: Leaf) -> list[tuple[bytes, bool] | None]:
    """Returns `(file, like_pillow)` for each step whose leaf is one JPEG, and else None."""
    refs = _payload_refs(selection, leaf)
    jpegs = stored_files(selection.frames._replace(payload_refs=refs[:, 0]), leaf.spec.shape)
    # The channels of an image may each be a grey frame of its own.
    is_one_frame = (refs["address"][:, 1:] == JOINED).all(axis=1)
    return [jpeg if is_whole else None for jpeg, is_whole in zip(jpegs, is_one_frame)]


def _payload_refs(selection: Selection, leaf: Leaf) -> np.ndarray:
    """Returns a view of the leaf's payload refs, as [step, slot]."""
    return selection.payload_refs[:, 0, leaf.first_slot : leaf.first_slot + leaf.count]
