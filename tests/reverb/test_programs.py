import importlib.machinery
import json
import os
import sys

import pytest

from replay_tf import reverb
from replay_tf.benchmarks.isolation import isolated, loopback_prefix
from tests.helpers import ROOT
from tests.reverb import programs
from tests.reverb.parts import check_invariants

SEEDS = list(range(int(os.environ.get("REPLAY_TF_PROGRAMS", 60))))


@pytest.mark.parametrize("seed", range(40))
def test_a_random_program_matches_tables_made_of_lists(seed):
    programs.transcript(reverb, seed, check=check_invariants)


def test_the_lists_notice_a_wrong_table(monkeypatch):
    monkeypatch.setattr(reverb.selectors.Lifo, "kind", reverb.selectors.Fifo.kind)
    with pytest.raises(AssertionError, match="should not have given"):
        for seed in range(10):
            programs.transcript(reverb, seed)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_random_programs_match_reverb_itself():
    """`make test-reverb` installs it, out of the other tests' sight."""
    if not os.environ.get("REPLAY_TF_REQUIRE_REVERB"):
        if not importlib.machinery.PathFinder.find_spec("reverb") or loopback_prefix() is None:
            pytest.skip("needs Reverb, which is started only in a loopback-only network namespace")
    path = os.pathsep.join([str(ROOT), *sys.path])
    theirs = isolated(programs.real_transcripts, SEEDS, loopback_only=True, PYTHONPATH=path)
    assert sum(map(bool, theirs)) > len(SEEDS) / 3
    for seed, expected in zip(SEEDS, theirs, strict=True):
        assert json.loads(json.dumps(programs.transcript(reverb, seed))) == expected, seed
