"""The suite on a buffer whose game changes from time to time."""

import dataclasses
from collections.abc import Iterator
from statistics import fmean

from replay_tf import Trajectory
from replay_tf.benchmarks.peers import OURS
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.tables import RESIDENT
from replay_tf.benchmarks.trials import measure_memory
from replay_tf.benchmarks.workloads import Case, Workload

_STEPS_A_GAME = 50_000


@dataclasses.dataclass(frozen=True)
class _GamesInTurn(Workload):
    """A workload that plays an equal share of its steps from each game."""

    games: tuple[Workload, ...] = ()

    def steps(self, count: int) -> Iterator[Trajectory]:
        for game in self.games:
            yield from game.steps(max(count // len(self.games), 1))


def switch(options: Options, report: Report) -> None:
    """Compares the memory of one buffer for all the games with that of a buffer for each."""
    steps = options.scaled(_STEPS_A_GAME)
    cases = [options.case(game, steps) for game in options.games]
    in_turn = _GamesInTurn("all games", games=tuple(case.workload for case in cases))
    together = measure_memory(OURS, Case(in_turn.name, in_turn, steps * len(cases))).resident
    apart = fmean(measure_memory(OURS, case).resident for case in cases)
    figures = {"in one buffer": together, "apart": apart}
    report.row(f"The game switched every {steps:,} steps", RESIDENT, figures)
    report.at_most("switching games: memory over apart", together / apart, 1.3)
