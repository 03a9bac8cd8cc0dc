"""TF-Agents' own tests, from its installed package, with our classes in the place of theirs."""

import importlib
import unittest

import pytest
import tensorflow as tf
from absl import flags
from tf_agents.replay_buffers import py_hashed_replay_buffer, tf_uniform_replay_buffer

import replay_tf
from tests.helpers import run_python

# These read the original's private state. test_drop_ins.py covers what they test.
PRIVATE = ("testClear", "testClearAllVariables", "testNumFrames")
# These ask an empty buffer for steps, which we refuse to make up.
MADE_UP = "testEmptyBuffer"


def cases(suite):
    for item in suite:
        yield from cases(item) if isinstance(item, unittest.TestSuite) else [item]


def is_about_our_classes(name):
    method = name.partition(" ")[0].rpartition(".")[2]
    if "py_replay_buffers_test" in name:
        is_hashed = "WithHashing" in method or "FrameBuffer" in method
        return is_hashed and not method.startswith(MADE_UP)
    return not method.startswith(PRIVATE) and method != "test_session"


def run_upstream(module, mode):
    """Runs a module's tests in a process of its own, because that replaces TF-Agents' classes."""
    if mode == "graph":
        tf.compat.v1.disable_eager_execution()
    flags.FLAGS.mark_as_parsed()
    py_hashed_replay_buffer.PyHashedReplayBuffer = replay_tf.PyHashedReplayBuffer
    py_hashed_replay_buffer.FrameBuffer = replay_tf.FrameBuffer
    tf_uniform_replay_buffer.TFUniformReplayBuffer = replay_tf.TFHashedReplayBuffer
    # Python 3.12 dropped this alias, which the tests use.
    unittest.TestCase.assertRaisesRegexp = unittest.TestCase.assertRaisesRegex
    found = unittest.defaultTestLoader.loadTestsFromModule(importlib.import_module(module))
    chosen = [case for case in cases(found) if is_about_our_classes(case.id())]
    result = unittest.TextTestRunner().run(unittest.TestSuite(chosen))
    assert result.wasSuccessful()
    print(result.testsRun - len(result.skipped))


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_tests_in_the_wheel_pass(mode):
    code = """
        import sys
        from tests.agents.test_upstream import run_upstream
        for name in ("py_replay_buffers_test", "tf_uniform_replay_buffer_test"):
            run_upstream(f"tf_agents.replay_buffers.{name}", sys.argv[1])
    """
    hashed, uniform = map(int, run_python(code, mode).split())
    assert hashed >= 6 and uniform >= 31
