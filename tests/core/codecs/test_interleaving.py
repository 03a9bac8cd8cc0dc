"""The vector code against NumPy. It is run again with every access checked."""

import numpy as np
import pytest

from replay_tf.core.codecs import interleaving, stacks
from replay_tf.core.jit.decorators import kernel
from replay_tf.core.jit.structs import locate_array
from tests.helpers import run_python

SHAPES = [(2, 1), (3, 1), (4, 1), (7, 1), (9, 1), (2, 3), (3, 3), (4, 3), (3, 4), (4, 2), (2, 6)]
call = interleaving.INTERLEAVERS.caller()


@kernel
def interleave_with(interleaver, stack, addresses, size):
    call(interleaver, (stack, addresses, size))


@pytest.mark.parametrize(("depth", "piece"), SHAPES)
def test_stacks_of_any_length_are_split_and_interleaved_exactly(depth, piece):
    random = np.random.default_rng(0)
    for pieces in (32, 33, 47, 64, 95):
        size = pieces * piece
        assert interleaving.interleaver(depth, size, piece)
        interleaved = random.integers(0, 256, (2, pieces, depth, piece), np.uint8)
        frames = np.zeros(interleaved.size, np.uint8)
        stacks.splitter(depth, size, piece)(interleaved.reshape(-1), frames, size)
        assert frames.tobytes() == interleaved.swapaxes(1, 2).tobytes()
        addresses = locate_array(frames) + size * np.arange(depth)
        between = np.full((3, depth * size), 7, np.uint8)  # Other threads write the neighbours.
        interleave_with(interleaving.interleaver(depth, size, piece), between[1], addresses, size)
        assert between[1].tobytes() == interleaved[0].tobytes() and (between[::2] == 7).all()


@pytest.mark.parametrize(("depth", "piece"), [(2, 31), (3, 2), (3, 13), (3, 16), (4, 16), (4, 5)])
def test_wide_pieces_are_interleaved_exactly(depth, piece):
    interleaved = np.random.default_rng(0).integers(0, 256, (67, depth, piece), np.uint8)
    frames, size = interleaved.swapaxes(0, 1).flatten(), 67 * piece
    addresses = locate_array(frames) + size * np.arange(depth)
    stack = np.zeros_like(frames)
    interleave_with(interleaving.interleaver(depth, size, piece), stack, addresses, size)
    assert stack.tobytes() == interleaved.tobytes()


def test_a_processor_without_wide_vectors_interleaves_the_same():
    code = """
        from tests.core.codecs import test_interleaving as tests
        for shape in ((4, 1), (4, 2), (3, 3), (2, 6)):
            tests.test_stacks_of_any_length_are_split_and_interleaved_exactly(*shape)
    """
    run_python(code, NUMBA_CPU_NAME="generic")


def test_no_access_leaves_the_stack_or_its_frames():
    code = """
        import numpy as np, pytest
        from tests.core.codecs import test_interleaving as tests
        for shape in ((4, 1), (7, 1), (3, 3), (2, 6)):
            tests.test_stacks_of_any_length_are_split_and_interleaved_exactly(*shape)
        with pytest.raises(IndexError):
            tests.stacks.splitter(3, 96, 3)(np.zeros(288, np.uint8), np.zeros(287, np.uint8), 96)
    """
    run_python(code, NUMBA_BOUNDSCHECK="1")
