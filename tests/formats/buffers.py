"""Makes buffers that are hard to export."""

import collections

import numpy as np

from replay_tf import ArraySpec, Jpeg, ReplayBuffer
from tests.formats.parts import picture
from tests.helpers import FIRST, MID, episode, filled, mapped, step, strings, trajectory_spec

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64"
DTYPES += " complex64 complex128"
TEXTS = [b"", b"a\0\0", b"\xff\xfe", "\u00e9".encode(), b"\0"]
Pair = collections.namedtuple("Pair", "left right")


def every_dtype():
    """Returns a buffer of random bits, whose float arrays begin with a signalling NaN and -0.0."""
    sizes = {"scalar": (), "small": (3,), "large": (24, 24), "empty": (2, 0)}
    observation = {
        name: {size: ArraySpec(shape, name) for size, shape in sizes.items()}
        for name in DTYPES.split()
    }
    observation["pictures"] = [ArraySpec((24, 24, depth), np.uint8) for depth in (1, 3, 4)]
    observation["text"] = Pair(ArraySpec((), bytes), (ArraySpec((2, 2), bytes), ()))
    observation["a/b"] = collections.OrderedDict(z={3: ArraySpec((400,), "f4")}, a={})
    random = np.random.default_rng(0)

    def value(spec):
        if spec.is_string:
            return strings(TEXTS)[random.integers(len(TEXTS), size=(1, *spec.shape))]
        if spec.dtype == bool:
            return random.random((1, *spec.shape)) < 0.5
        array = np.frombuffer(bytearray(random.bytes(spec.nbytes)), spec.dtype)
        if "float" in spec.dtype.name and array.size > 1:
            array[:2] = np.inf, -0.0
            array.view(np.uint8)[0] |= 1
        return array.reshape(1, *spec.shape)

    buffer = ReplayBuffer(trajectory_spec(observation), 9)
    steps = (one._replace(observation=mapped(value, observation)) for one in episode([1, 2]))
    return filled(buffer, steps)


def stretches(**options):
    """Returns episodes that are half evicted, terminal, truncated, cut, resumed and unfinished."""
    spec = trajectory_spec(ArraySpec((24, 24), np.uint8))
    spec = spec._replace(policy_info={"instruction": ArraySpec((), bytes)})
    buffer = ReplayBuffer(spec, 14, **options)
    steps = episode([1, 2, 3, 4]) + episode([5, 6], first=10)
    steps += episode([7], first=20, terminal=False) + [step(30, FIRST), step(31), None]
    for one in [*steps, step(32, MID), step(33), step(40, FIRST), step(41)]:
        if one is None:
            buffer.cut()
        else:
            info = {"instruction": f"go {one.observation // 10}"}
            observation = picture(one.observation, (24, 24))
            buffer.add_batch(one._replace(observation=observation, policy_info=info))
    return buffer


def jpegs():
    """Returns a buffer with each shape of leaf that JPEGs can hold, and some that they cannot.

    The second step is noise, whose grey images stay exact, since their JPEGs would be larger.
    """
    shapes = {"colour": (64, 48, 3), "grey": (64, 48), "one": (64, 48, 1), "pair": (2, 64, 48, 3)}
    shapes |= {"stack": (64, 48, 4), "planes": (3, 64, 48)}
    spec = {name: ArraySpec(shape, np.uint8) for name, shape in shapes.items()}
    buffer = ReplayBuffer(trajectory_spec(spec), 9, codec=Jpeg(quality=100))
    for one in episode([1, 2]) + episode([3], first=10):
        divisor = 1 if one.observation == 1 else 32
        seen = {name: picture(one.observation, shape) // divisor for name, shape in shapes.items()}
        buffer.add_batch(one._replace(observation=seen))
    return buffer
