"""The suite on large batches of long windows, as a recurrent agent draws them."""

import replay_tf
from replay_tf.benchmarks.report import Options, Report, Table
from replay_tf.benchmarks.timing import eager_loop, in_turns, traced_loop
from replay_tf.benchmarks.trials import SPEED_STEPS, numbered_steps
from replay_tf.benchmarks.workloads import Case
from tests.endurance.measuring import buffer_holding, calling, isolated

_BATCH, _TURNS = 64, 7
_VIEW = replay_tf.Window(80)


def windows(options: Options, report: Report) -> None:
    """Times such a batch from `sample`, and from a dataset."""
    case = options.case(options.main_game, options.scaled(SPEED_STEPS))
    report.tables[f"{_BATCH} of Window(80), {case.label}"] = isolated(_trial, case)


def _trial(case: Case) -> Table:
    buffer = buffer_holding(list(numbered_steps(case)))
    dataset = buffer.as_dataset(_BATCH, _VIEW)
    timers = {
        "sample()": calling(buffer.sample, _BATCH, _VIEW),
        "dataset": eager_loop(dataset),
        "dataset, traced": traced_loop(dataset),
    }
    timings = in_turns(timers, _TURNS)
    return {
        name: {"ms": own.median / 1e3, "over the eager dataset": own.over(timings["dataset"])}
        for name, own in timings.items()
    }
