import os
import sys

import pytest

from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from tests.actors.ray import learner_scenarios, scenarios, writer_scenarios
from tests.helpers import ROOT

pytestmark = [pytest.mark.long, pytest.mark.timeout(600), pytest.mark.xdist_group("ray")]
SCENARIOS = [
    *writer_scenarios.SCENARIOS,
    *learner_scenarios.SCENARIOS,
    *scenarios.SCENARIOS,  # The last of these removes a node.
]


@pytest.fixture(scope="module")
def failures():
    if not os.environ.get("REPLAY_TF_REQUIRE_RAY"):
        if sys.version_info < (3, 11):
            pytest.skip("the version of Ray that the tests can confine needs Python 3.11")
        if loopback_prefix() is None:
            pytest.skip("Ray is started only in a loopback-only network namespace")
    # Ray lowers its workers' priority, and beside other tests they would starve.
    environment = {"PYTHONPATH": str(ROOT), "RAY_worker_niceness": "0"}
    return isolated(scenarios.run_all, SCENARIOS, loopback_only=True, **environment)


@pytest.mark.parametrize("name", [scenario.__name__ for scenario in SCENARIOS])
def test_on_a_two_node_cluster(name, failures):
    assert failures[name] is None, failures[name]
