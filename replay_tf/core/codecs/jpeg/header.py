"""Reads the size that a JPEG claims, so that it can be refused before a library decodes it.

A file is a series of *markers*, each 0xFF and a code. Most are followed by a segment that starts
with its own length. The size is in the first "start of frame" segment.
"""

import numpy as np

from replay_tf.core.jit.decorators import kernel, nogil_kernel, subroutine
from replay_tf.core.jit.vectors import bytes_at, load1

_MARKER = 0xFF
_START_OF_IMAGE, _END_OF_IMAGE, _START_OF_SCAN = 0xD8, 0xD9, 0xDA
_FRAME_HEADER_BYTES = 9  # They are the marker, a length, the precision, the height and the width.


@subroutine
def _two_bytes(file: np.ndarray, at: int) -> int:
    return load1(file, at) << 8 | load1(file, at + 1)


@subroutine
def _find_frame_header(file: np.ndarray) -> int:
    """Returns where the "start of frame" marker is, or -1. It skips just what libjpeg skips."""
    if len(file) < 2 or file[0] != _MARKER or file[1] != _START_OF_IMAGE:
        return -1
    at = 2
    while at + _FRAME_HEADER_BYTES <= len(file):
        code = file[at + 1]
        has_no_segment = code <= 0x01 or 0xD0 <= code <= 0xD7
        if file[at] != _MARKER or code == _MARKER or has_no_segment:
            at += 1
        elif 0xC0 <= code <= 0xCF and code not in (0xC4, 0xC8, 0xCC):  # Those three are tables.
            return at
        elif _START_OF_IMAGE <= code <= _START_OF_SCAN or _two_bytes(file, at + 2) < 2:
            return -1
        else:
            at += 2 + _two_bytes(file, at + 2)
    return -1


@kernel
def height_and_width(file: np.ndarray) -> tuple[int, int]:
    """Returns the size in a file's header, or zeros if it has no such header."""
    at = _find_frame_header(file)
    if at < 0:
        return 0, 0
    return _two_bytes(file, at + 5), _two_bytes(file, at + 7)


@kernel
def has_end(file: np.ndarray) -> bool:
    """Tells whether a file with a header has its last marker too. Cameras may pad after that."""
    for at in range(len(file) - 2, _find_frame_header(file), -1):
        if file[at] == _MARKER and file[at + 1] == _END_OF_IMAGE:
            return True
    return False


@subroutine
def channels_for(file: np.ndarray, size: int) -> int:
    """Returns the channels, 1 or 3, with which a file fills a frame of `size` bytes, or else 0."""
    height, width = height_and_width(file)
    if size == height * width:
        return 1
    return 3 if size == 3 * height * width else 0


@nogil_kernel
def all_fit(payload_refs: np.ndarray, size: int) -> bool:
    """Tells whether every payload has the header of a JPEG that fills a frame of `size` bytes."""
    for ref in payload_refs:
        if not channels_for(bytes_at(ref.address, ref.length), size):
            return False
    return True
