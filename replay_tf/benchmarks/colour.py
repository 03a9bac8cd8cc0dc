"""The suite on colour frames: from simulators, and from the user's own clips."""

from collections.abc import Iterator
from pathlib import Path

from replay_tf.benchmarks import side_by_side
from replay_tf.benchmarks.recordings import Recording
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import OURS, TF_UNIFORM, available
from replay_tf.benchmarks.side_by_side import OVER_PNG, add_means, over_uniform, titles
from replay_tf.benchmarks.simulators import PALETTED, SIMULATORS, WALKER
from replay_tf.benchmarks.trials import TRACED
from replay_tf.benchmarks.workloads import CHANNEL_FIRST
from replay_tf.core.errors import ReplayError

COLOUR = "Colour"
TRACED_TARGETS = {32: 1.0, 256: 1.0}  # Our speed over TFUniformReplayBuffer's, by batch size.
_STEPS, _QUICK_STEPS = 10_000, 5_000


def colour(options: Options, report: Report) -> None:
    """Memory beside PNG, and speed beside an uncompressed buffer."""
    peers = available([OURS, TF_UNIFORM], options, report)
    memory_table, speed_table = titles(COLOUR)
    for label, name, steps in list(runnable(options, report)):
        found = side_by_side.memory(OURS, [name], options, steps)
        row = side_by_side.memory_row(found, name, options, steps)
        report.row(memory_table, label, {"steps": steps, **row})
        if row[OVER_PNG] is None:
            report.note(f"PNG cannot hold the frames of {label}, so its means leave that out.")
        times = side_by_side.speed(peers, name, options, steps)
        report.row(speed_table, label, side_by_side.speed_row(times))
    if memory_table not in report.tables:
        return
    rows = list(report.tables[speed_table].values())
    means = add_means(report, memory_table) | add_means(report, speed_table)
    if OVER_PNG in means:
        report.at_most(f"colour: {OVER_PNG}", means[OVER_PNG], 1.0)
    if TF_UNIFORM in peers:
        for batch, bound in TRACED_TARGETS.items():
            name = f"colour: traced {batch}x2, speed over {TF_UNIFORM}"
            column = over_uniform(batch, TRACED)
            report.at_least(name, means[column], bound)
            report.at_least(f"{name}, worst workload", min(row[column] for row in rows), 0.4)


def most_steps(options: Options) -> int:
    return options.scaled(_QUICK_STEPS if options.quick else _STEPS)


def runnable(options: Options, report: Report) -> Iterator[tuple[str, str, int]]:
    """The label, name and steps of each that can run here."""
    yield from simulated(options, report)
    labels = [*SIMULATORS, *(clip.label for clip in options.clips)]
    for number, clip in enumerate(options.clips, 1):
        label = clip.label if labels.count(clip.label) == 1 else f"{clip.label} ({number})"
        yield label, clip.path, clip.frames


def simulated(options: Options, report: Report) -> Iterator[tuple[str, str, int]]:
    """The label, name and steps of each simulator that can run here, but for the paletted one."""
    steps = most_steps(options)
    for name in SIMULATORS:
        if name != PALETTED and is_recorded(name, steps, options, report):
            layouts = (name, name + CHANNEL_FIRST) if name == WALKER else (name,)
            yield from ((layout, layout, steps) for layout in layouts)


def is_recorded(name: str, steps: int, options: Options, report: Report) -> bool:
    """Records a simulator if need be. If that cannot be done, a note says why."""
    if Recording(name, Path(options.folder)).has(steps):
        return True
    if not report.has(SIMULATORS[name].package, name):
        return False
    try:
        options.record(name, steps)
    except ReplayError as error:
        cause = str(error).strip().splitlines()[-1]
        report.note(f"Skipped {name}, which did not run; is its renderer installed? {cause}")
        return False
    return True
