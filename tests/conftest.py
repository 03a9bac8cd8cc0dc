import gc
import importlib.util
import os
import signal

import pytest

from replay_tf.benchmarks.recordings import Recording
from replay_tf.benchmarks.workloads import Workload
from tests.helpers import HAS_TF_AGENTS
from tests.screens import play_in_colour
from tests.seeding import seed_by_name

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
if HAS_TF_AGENTS and importlib.util.find_spec("tf_keras"):
    os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

# A shell's background job ignores Ctrl-C, and so would the processes that the tests interrupt.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

collect_ignore = [] if HAS_TF_AGENTS else ["agents"]


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk through all of TensorFlow.


def pytest_itemcollected(item):
    if item.path.parent.name == "agents":
        item.add_marker(pytest.mark.tf_agents)
    if item.get_closest_marker("tf_agents") and not HAS_TF_AGENTS:
        item.add_marker(pytest.mark.skip(reason="TF-Agents is not installed"))


@pytest.fixture(autouse=True)
def seeded(request):
    seed_by_name(request.node.nodeid)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    """A folder for real emulator frames, which are recorded as the tests need them."""
    return tmp_path_factory.mktemp("recordings")


@pytest.fixture(scope="session")
def colour_screens():
    """6,400 real frames of 105x80x3."""
    return play_in_colour("enduro", 6400)


@pytest.fixture(scope="session")
def seaquest(recordings):
    """1,200 real steps."""
    list(Recording("seaquest", recordings).extend(1200))
    return list(Workload("seaquest", recordings).steps(1200))
