"""Frames whose payloads are JPEG files: a dataset's own, or those that `Jpeg(quality)` writes.

Pillow encodes them and TensorFlow decodes them. Only the size in a header is read here.

A JPEG is a payload like any other, and its codec is compiled: `decoder.py` runs TensorFlow's op on
the thread that builds the frame. So stacks, mixtures and NumPy's `sample` need no special case.
Where TensorFlow's C interface is not found, Python calls the same op.

One arrives in either of two ways (`staged.py`):

- A dataset's reader gives `Buffer.extend` a `JpegFiles` in place of pixels. Each is staged as a
  `StagedFile`, whose digest is that of the file.
- With `codec=Jpeg(quality)`, pixels are staged as a `StagedImage`, which Pillow encodes if it is
  new. Its digest is that of the pixels, and after a restore that of the file.

A JPEG is the one payload that is not decoded before it is stored or restored, since that would take
hours for a large dataset. So its decoder may fail. That marks the sample's payload ref, and
`BatchPlan.raise_failure` words the error.

TFDS and Pillow round differently, so `stored.py` has two codecs. Each has a seed of its own for
digests, as lossy images have, so that no exact frame is ever taken for one of them.

A fork waits for the frames that are being decoded (`threads/fork_guard.py`), or its child could
find one of TensorFlow's locks held for good.
"""
