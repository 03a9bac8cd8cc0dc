"""The vector code against NumPy. It is run again with every access checked."""

import numpy as np
import pytest

from replay_tf.core.kernels import stacks, weaving
from replay_tf.core.kernels.jit import kernel
from tests.helpers import run_python

SHAPES = [(2, 1), (3, 1), (4, 1), (7, 1), (9, 1), (2, 3), (3, 3), (4, 3), (3, 4), (4, 2), (2, 6)]
call = weaving.WEAVERS.caller()


@kernel
def weave_with(weaver, stack, addresses, size):
    call(weaver, (stack, addresses, size))


@pytest.mark.parametrize(("count", "piece"), SHAPES)
def test_stacks_of_any_length_are_split_and_woven_exactly(count, piece):
    random = np.random.default_rng(0)
    for pieces in (32, 33, 47, 64, 95):
        size = pieces * piece
        assert weaving.weaver(count, size, piece)
        woven = random.integers(0, 256, (2, pieces, count, piece), np.uint8)
        frames = np.zeros(woven.size, np.uint8)
        stacks.splitter(count, size, piece)(woven.reshape(-1), frames, size)
        assert frames.tobytes() == woven.swapaxes(1, 2).tobytes()
        addresses = stacks.locate_array(frames) + size * np.arange(count)
        between = np.full((3, count * size), 7, np.uint8)  # Other threads write the neighbours.
        weave_with(weaving.weaver(count, size, piece), between[1], addresses, size)
        assert between[1].tobytes() == woven[0].tobytes() and (between[::2] == 7).all()


@pytest.mark.parametrize(("count", "piece"), [(2, 31), (3, 2), (3, 13), (3, 16), (4, 16), (4, 5)])
def test_wide_pieces_are_woven_exactly(count, piece):
    woven = np.random.default_rng(0).integers(0, 256, (67, count, piece), np.uint8)
    frames, size = woven.swapaxes(0, 1).flatten(), 67 * piece
    addresses = stacks.locate_array(frames) + size * np.arange(count)
    weave_with(weaving.weaver(count, size, piece), stack := np.zeros_like(frames), addresses, size)
    assert stack.tobytes() == woven.tobytes()


def test_a_processor_without_wide_vectors_weaves_the_same():
    code = """
        from tests.core.kernels import test_weaving as tests
        for shape in ((4, 1), (4, 2), (3, 3), (2, 6)):
            tests.test_stacks_of_any_length_are_split_and_woven_exactly(*shape)
    """
    run_python(code, NUMBA_CPU_NAME="generic")


def test_no_access_leaves_the_stack_or_its_frames():
    code = """
        import numpy as np, pytest
        from tests.core.kernels import test_weaving as tests
        for shape in ((4, 1), (7, 1), (3, 3), (2, 6)):
            tests.test_stacks_of_any_length_are_split_and_woven_exactly(*shape)
        with pytest.raises(IndexError):
            tests.stacks.splitter(3, 96, 3)(np.zeros(288, np.uint8), np.zeros(287, np.uint8), 96)
    """
    run_python(code, NUMBA_BOUNDSCHECK="1")
