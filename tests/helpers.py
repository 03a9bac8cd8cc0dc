"""Small specs, steps and checks that many tests share. Imports no TensorFlow."""

import gc
import importlib.util
import itertools
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from replay_tf import ArraySpec
from replay_tf.core.snapshots.stream import Snapshot, loaded
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.trajectories import Trajectory
from tests.invariants import check_invariants

ROOT = Path(__file__).parents[1]
FIRST, MID, LAST = 0, 1, 2
HAS_TF_AGENTS = importlib.util.find_spec("tf_agents") is not None

INT, FLOAT = ArraySpec((), np.int32), ArraySpec((), np.float32)
STACK = ArraySpec((24, 24, 3), np.uint8)


def trajectory_spec(observation=INT):
    return Trajectory(INT, observation, INT, (), INT, FLOAT, FLOAT)


def step(observation, step_type=MID, next_step_type=MID, reward=0.0, discount=1.0, action=0):
    return Trajectory(step_type, observation, action, (), next_step_type, reward, discount)


def episode(rewards, *, first=0, terminal=True, boundary=True):
    """Steps whose observations count up from `first`."""
    last = len(rewards) - 1
    steps = [
        step(
            first + t,
            MID if t else FIRST,
            LAST if t == last else MID,
            reward,
            discount=float(not (terminal and t == last)),
        )
        for t, reward in enumerate(rewards)
    ]
    return steps + [step(first + last + 1, LAST, FIRST)] * boundary


def frame(number, shape=(24, 24)):
    """A frame that compresses like a game's: a fixed background with a sprite on it."""
    pixels = (np.arange(np.prod(shape)) // 7 % 50).astype(np.uint8)
    sprite = np.frombuffer(int(number).to_bytes(4, "little") + b"\xff\xfe", np.uint8)
    start = number * 13 % (pixels.size - len(sprite))
    pixels[start : start + len(sprite)] = sprite
    return pixels.reshape(shape)


def stack(*numbers, shape=(24, 24)):
    return np.stack([frame(number, shape) for number in numbers], axis=-1)


def sliding(t):
    return stack(t, t + 1, t + 2)


def tinted(number, shape=(24, 24)):
    """As `frame`, in colour."""
    return frame(number, shape)[..., None] + np.array([0, 70, 140], np.uint8)


def colour_sliding(t, images=2, shape=(24, 24)):
    return np.concatenate([tinted(t + at, shape) for at in range(images)], -1)


def strings(values):
    """As they are sampled. NumPy's own strings would lose trailing zeros."""
    return np.array(values, object)


def blank_like(array):
    return np.full_like(array, b"" if array.dtype == object else 0)


def filled(buffer, steps):
    for one in steps:
        buffer.add_batch(one)
    return buffer


def everything(buffer, view=None):
    return buffer.get(buffer.starts(view), view)[0]


def leaves(nest):
    found = []
    Nest.of(nest, found)
    return found


def mapped(function, *nests):
    return Nest.of(nests[0], []).pack(map(function, *map(leaves, nests)))


def stacked(nests):
    return mapped(lambda *values: np.stack(values), *nests)


def spec_like(example):
    return mapped(lambda value: ArraySpec(value.shape, value.dtype), example)


def assert_same(got, expected):
    """Bit for bit."""
    assert Nest.of(got, []).paths() == Nest.of(expected, []).paths()
    for mine, theirs in zip(map(np.asarray, leaves(got)), map(np.asarray, leaves(expected))):
        assert (mine.shape, mine.dtype) == (theirs.shape, theirs.dtype)
        if mine.dtype == object:
            assert mine.tolist() == theirs.tolist()
            assert {type(one) for one in mine.flat} <= {bytes}
        elif mine.tobytes() != theirs.tobytes():
            np.testing.assert_array_equal(mine, theirs)
            pytest.fail("equal values in different bits")


def snapshot_of(buffer):
    return b"".join(Snapshot(*buffer._core.get_state()))


def restore(buffer, data):
    loaded(buffer._core.read_state, data)()
    return buffer


def check(buffer):
    check_invariants(buffer)


def signalled_everywhere(call):
    """For a Ctrl-C at each place in `call` in turn: the function's name, and what was raised."""
    for target in itertools.count():
        places, raised = [], None

        def interrupt(frame, event, _, places=places, target=target):
            if event in ("call", "c_return"):
                places.append(frame.f_code.co_name)
                if len(places) > target:
                    signal.raise_signal(signal.SIGINT)

        gc.disable()  # Python swallows a Ctrl-C in the finalizer of another test's garbage.
        try:
            sys.setprofile(interrupt)
            call()
        except BaseException as error:
            raised = error
        finally:
            sys.setprofile(None)
            gc.enable()
        if len(places) <= target:
            assert raised is None
            return
        yield places[target], raised


def python(code, *arguments, **environment):
    """The command and the keywords that run `code` in a new process."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    return command, {"cwd": ROOT, "text": True, "env": {**os.environ, **environment}}


def run_python(code, *arguments, **environment):
    command, options = python(code, *arguments, **environment)
    done = subprocess.run(command, capture_output=True, timeout=280, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def documented_names(page):
    """The dotted names whose docstrings mkdocstrings puts on a page of the reference."""
    return re.findall(r"^::: (\S+)", page.read_text(encoding="utf-8"), re.MULTILINE)


def code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
