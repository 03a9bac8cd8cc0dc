"""Splits a stack into its frames, and interleaves frames into a stack.

A stack holds `depth` frames of `size` bytes each, and takes a *piece* from each of them in turn.
A piece is as many bytes as lie together: one number when the stack axis is last, and the whole
frame when it is first. Where every few frames are joined into one colour image, the same bytes are
a shallower stack of larger frames, in larger pieces.

`interleaving.py` has vector code for the usual shapes. The loops here serve the others.
"""

import functools
from collections.abc import Callable

import numpy as np

from replay_tf.core.codecs import interleaving
from replay_tf.core.jit import vectors
from replay_tf.core.jit.decorators import inline_subroutine, nogil_kernel, subroutine
from replay_tf.core.jit.vectors import LINE, bytes_at

_call_interleaver = interleaving.INTERLEAVERS.caller()


def splitter(depth: int, size: int, piece: int) -> Callable[[np.ndarray, np.ndarray, int], None]:
    """Returns `split(stacks, frames, size)`, which copies every stack's frames out, end to end."""
    if interleaving.vectors_suit(depth, size, piece):
        return interleaving.splitter(depth, piece)
    return functools.partial(_split, depth, piece)


@nogil_kernel
def _split(depth: int, piece: int, stacks: np.ndarray, frames: np.ndarray, size: int) -> None:
    for start in range(0, len(stacks), depth * size):
        for frame in range(depth):
            to, at = start + frame * size, start + frame * piece
            _copy_pieces(frames, to, piece, stacks, at, depth * piece, piece, size // piece)


@inline_subroutine
def interleave(
    address: int,
    frames: np.ndarray,
    depth: int,
    size: int,
    piece: int,
    interleaver: int,
    is_streamed: bool,
) -> None:
    """Writes a stack to `address`, from the frames at the addresses in `frames`.

    `interleaver` is what `interleaving.interleaver` gave for such a stack.
    """
    stack = bytes_at(address, depth * size)
    if depth == 1:
        piece = size
    if is_streamed and piece == size:
        for number in range(depth):
            _copy_past_cache(address + number * size, bytes_at(frames[number], size))
    elif interleaver:
        _call_interleaver(interleaver, (stack, frames, size))
    else:
        for number in range(depth):
            frame = bytes_at(frames[number], size)
            _copy_pieces(
                stack, number * piece, depth * piece, frame, 0, piece, piece, size // piece
            )


@subroutine
def _copy_pieces(
    target: np.ndarray,
    to: int,
    to_step: int,
    source: np.ndarray,
    at: int,
    at_step: int,
    piece: int,
    count: int,
) -> None:
    """Copies evenly spaced pieces. The usual sizes have loops of their own, without a `memcpy`."""
    if piece == 1:
        for index in range(count):
            vectors.copy1(target, to + index * to_step, source, at + index * at_step)
    elif piece == 2:
        for index in range(count):
            vectors.copy2(target, to + index * to_step, source, at + index * at_step)
    elif piece == 4:
        for index in range(count):
            vectors.copy4(target, to + index * to_step, source, at + index * at_step)
    elif piece == 8:
        for index in range(count):
            vectors.copy8(target, to + index * to_step, source, at + index * at_step)
    else:
        for index in range(count):
            vectors.copy_bytes(target, to + index * to_step, source, at + index * at_step, piece)


@subroutine
def _copy_past_cache(address: int, source: np.ndarray) -> None:
    """Copies bytes to an address. Only the partial cache lines at either end are cached."""
    target = bytes_at(address, len(source))
    head = min(-address % LINE, len(source))
    tail = len(source) - (len(source) - head) % LINE
    vectors.copy_bytes(target, 0, source, 0, head)
    for at in range(head, tail, LINE):
        vectors.copy_line_past_cache(target, at, source, at)
    vectors.copy_bytes(target, tail, source, tail, len(source) - tail)
