import json
import struct

import ml_dtypes
import numpy as np
import pytest

from replay_tf import ReplayError
from replay_tf.actors import messages

DTYPES = [*"? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split(), ml_dtypes.bfloat16]


def any_bits(random, shape, dtype):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    values = random.integers(2 if dtype == "?" else 256, size=size, dtype=np.uint8)
    return values.view(dtype).reshape(shape)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0, 5), (3, 5)])
def test_every_dtype_crosses_bit_for_bit(shape):
    random, header = np.random.default_rng(0), {"é": [1, None, 2.5, True, 1 << 70]}
    arrays = [any_bits(random, shape, dtype).T for dtype in DTYPES]
    got_header, got = messages.decode(messages.encode(header, arrays))
    assert got_header == header and len(got) == len(arrays)
    for one, array in zip(got, arrays):
        assert (one.shape, one.dtype, one.tobytes()) == (array.shape, array.dtype, array.tobytes())
        assert one.flags.aligned and not one.flags.writeable


def test_strings_and_the_other_byte_order_cross():
    strings = np.array([[b"", b"a\0"], [b"\xff" * 17, "é"]], object)
    arrays = [strings, np.array("go"), np.empty((0, 2), object), np.array([1, 2], ">i4")]
    _, got = messages.decode(messages.encode(None, arrays))
    assert got[0].tolist() == [[b"", b"a\0"], [b"\xff" * 17, "é".encode()]]
    assert got[1].tolist() == b"go" and got[2].shape == (0, 2) and got[3].tolist() == [1, 2]


@pytest.mark.parametrize(
    "spec, body",
    [
        ([[1 << 30, 1 << 30], "float32"], b""),
        ([[1 << 30], "string"], b""),
        ([[2], "string"], struct.pack("<2Q", 1 << 63, 1 << 63)),
        ([[-1], "uint8"], bytes(16)),
        ([[1], "datetime64[s]"], bytes(16)),
        ([[1], "bool"], b"\2" * 16),
        ([[1], "uint8"], bytes(32)),
        (7, b""),
    ],
)
def test_false_claims_are_refused(spec, body):
    text = json.dumps([None, [spec]]).encode().ljust(124)
    with pytest.raises(ReplayError, match="malformed message"):
        messages.decode(struct.pack("<I", len(text)) + text + body)


def test_a_message_that_is_cut_short_is_refused():
    message = messages.encode("header", [np.arange(5), np.array([b"ab", b"c"], object)])
    for size in range(len(message)):
        with pytest.raises(ReplayError, match="malformed message"):
            messages.decode(message[:size])
