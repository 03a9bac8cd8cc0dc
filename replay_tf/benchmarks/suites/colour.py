"""The suites on colour frames, from simulators and the user's clips, and on float images."""

from collections.abc import Iterator

import numpy as np

from replay_tf import ReplayError
from replay_tf.benchmarks import tables
from replay_tf.benchmarks.peers import OURS, TF_UNIFORM, available
from replay_tf.benchmarks.recordings import Recording
from replay_tf.benchmarks.report import Options, Report, Row
from replay_tf.benchmarks.simulators import PALETTED, SIMULATORS, WALKER
from replay_tf.benchmarks.suites.atari import SHORT_STEPS
from replay_tf.benchmarks.tables import COLOUR_MEMORY, COLOUR_SPEED, OVER_PNG, RESIDENT
from replay_tf.benchmarks.trials import (
    BATCHES,
    SPEED_STEPS,
    TRACED,
    measure_memory,
    measure_speed,
    reading,
)
from replay_tf.benchmarks.workloads import SCALINGS, Case

TRACED_TARGETS = {32: 1.0, 256: 1.0}  # Our least speed over TFUniformReplayBuffer's, by batch size.
_MOST_PEER_BYTES = 2 << 30  # The peer holds every float uncompressed.


def colour(options: Options, report: Report) -> None:
    """Measures memory beside PNG, and speed beside an uncompressed buffer."""
    names = available([OURS, TF_UNIFORM], options, report)
    cases = colour_cases(options, report)
    if not cases:
        return
    for case in cases:
        row = tables.memory_row(measure_memory(OURS, case), case)
        report.row(COLOUR_MEMORY, case.label, {"steps": case.steps, **row})
        if row[OVER_PNG] is None:
            report.note(f"PNG cannot hold the frames of {case.label}, so its means leave that out.")
        report.row(COLOUR_SPEED, case.label, tables.speed_row(measure_speed(names, case, options)))
    means = report.add_means(COLOUR_MEMORY) | report.add_means(COLOUR_SPEED)
    if OVER_PNG in means:
        report.at_most(f"colour: {OVER_PNG}", means[OVER_PNG], 1.0)
    if TF_UNIFORM in names:
        for batch, least in TRACED_TARGETS.items():
            target = f"colour: traced {batch}x2, speed over {TF_UNIFORM}"
            column = tables.over_uniform(reading(TRACED, batch))
            worst = min(report.tables[COLOUR_SPEED][case.label][column] for case in cases)
            report.at_least(target, means[column], least)
            report.at_least(f"{target}, worst workload", worst, 0.4)


def few_values(options: Options, report: Report) -> None:
    """Puts scaled floats beside the same frames as bytes, and paletted frames beside PNG."""
    _scaled_floats(options.case(options.main_game, options.scaled(SHORT_STEPS)), options, report)
    clips = (
        clip for clip in options.clips if clip.workload.example().observation.dtype == np.uint8
    )
    in_colour = next(clips, None) or next(_simulated_cases(options, report), None)
    if in_colour:
        _scaled_floats(in_colour, options, report)
    paletted = _simulated_case(PALETTED, options, report)
    if paletted:
        row = tables.memory_row(measure_memory(OURS, paletted), paletted)
        row |= _traced_row(paletted, options, report)
        report.row("Paletted frames", PALETTED, {"steps": paletted.steps, **row})
        report.at_most(f"paletted frames: {OVER_PNG}", row[OVER_PNG], 1.2)


def _scaled_floats(of_bytes: Case, options: Options, report: Report) -> None:
    as_bytes = measure_memory(OURS, of_bytes).resident
    for case in map(of_bytes.as_floats, SCALINGS):
        resident = measure_memory(OURS, case).resident
        memory = {RESIDENT: resident, "as bytes": as_bytes, "over bytes": resident / as_bytes}
        speed = _traced_row(case, options, report)
        report.row("Scaled float32 images", case.label, {"steps": case.steps, **memory, **speed})
        report.at_most(f"{case.label}: memory over that of bytes", memory["over bytes"], 1.1)
        if speed:
            for batch in BATCHES:
                target = f"{case.label}: traced {batch}x2, speed over {TF_UNIFORM}"
                report.at_least(target, speed[tables.over_uniform(f"{batch}x2")], 1.5)


def _traced_row(case: Case, options: Options, report: Report) -> Row:
    """Returns the figures of traced reading, or none if the peer is not installed."""
    if not available([TF_UNIFORM], options, report):
        return {}
    step_bytes = case.workload.example().observation.nbytes
    steps = min(case.steps, options.scaled(SPEED_STEPS), _MOST_PEER_BYTES // step_bytes)
    speeds = measure_speed([OURS, TF_UNIFORM], case._replace(steps=steps), options, [TRACED])
    return tables.mode_row(speeds, TRACED)


def colour_cases(options: Options, report: Report) -> list[Case]:
    """Returns the simulators that can run here, and the clips, each with a label of its own."""
    labels = [*SIMULATORS, *(clip.label for clip in options.clips)]
    clips = [
        clip if labels.count(clip.label) == 1 else clip._replace(label=f"{clip.label} ({number})")
        for number, clip in enumerate(options.clips, 1)
    ]
    return [*_simulated_cases(options, report), *clips]


def _simulated_cases(options: Options, report: Report) -> Iterator[Case]:
    """Yields each simulator that can run here, but for the paletted one."""
    for name in SIMULATORS:
        case = None if name == PALETTED else _simulated_case(name, options, report)
        if case:
            yield from (case, case.channel_first()) if name == WALKER else (case,)


def _simulated_case(name: str, options: Options, report: Report) -> Case | None:
    """Records a simulator if need be. If that cannot be done, a note says why."""
    is_cached = Recording(name, options.folder).has(options.colour_steps)
    if not is_cached and not report.has(SIMULATORS[name].package, name):
        return None
    try:
        return options.case(name, options.colour_steps)
    except ReplayError as error:
        cause = str(error).strip().splitlines()[-1]
        report.note(f"Skipped {name}, which did not run; is its renderer installed? {cause}")
        return None
