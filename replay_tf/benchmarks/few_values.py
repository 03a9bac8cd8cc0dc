"""The suite on images with few distinct values: bytes scaled to floats, and paletted frames."""

import numpy as np

from replay_tf.benchmarks import colour, comparison, side_by_side, traced_trials
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.roster import OURS, TF_UNIFORM, available
from replay_tf.benchmarks.side_by_side import OVER_PNG, RESIDENT
from replay_tf.benchmarks.simulators import PALETTED
from replay_tf.benchmarks.traced_trials import ALONE, Row, lead
from replay_tf.benchmarks.trials import BATCHES
from replay_tf.benchmarks.workloads import SCALINGS, Workload

_MOST_PEER_BYTES = 2 << 30  # The peer holds every float uncompressed.


def few_values(options: Options, report: Report) -> None:
    """Scaled floats beside the same frames as bytes, and paletted frames beside PNG."""
    game, steps = options.main_game, options.scaled(comparison.SHORT_STEPS)
    options.record(game, steps)
    _scaled_floats(game, game, steps, options, report)
    if source := _colour_source(options, report):
        _scaled_floats(*source, options, report)
    _paletted(options, report)


def _colour_source(options: Options, report: Report) -> tuple[str, str, int] | None:
    """The label, name and steps of the first clip of bytes, or else of the first simulator."""
    for clip in options.clips:
        if Workload(clip.path).example().observation.dtype == np.uint8:
            return clip.label, clip.path, clip.frames
    return next(colour.simulated(options, report), None)


def _scaled_floats(label: str, name: str, steps: int, options: Options, report: Report) -> None:
    as_bytes = side_by_side.memory(OURS, [name], options, steps)["resident"]
    for scaling in SCALINGS:
        title = label + scaling
        resident = side_by_side.memory(OURS, [name + scaling], options, steps)["resident"]
        memory = {RESIDENT: resident, "as bytes": as_bytes, "over bytes": resident / as_bytes}
        speed = _speed(name + scaling, steps, options, report)
        report.row("Scaled float32 images", title, {"steps": steps, **memory, **speed})
        report.at_most(f"{title}: memory over that of bytes", memory["over bytes"], 1.1)
        for batch in BATCHES if speed else ():
            target = f"{title}: traced {batch}x2, speed over {TF_UNIFORM}"
            report.at_least(target, float(speed[lead(batch)]), 1.5)


def _paletted(options: Options, report: Report) -> None:
    steps = colour.most_steps(options)
    if not colour.is_recorded(PALETTED, steps, options, report):
        return
    found = side_by_side.memory(OURS, [PALETTED], options, steps)
    memory = side_by_side.memory_row(found, PALETTED, options, steps)
    speed = _speed(PALETTED, steps, options, report)
    report.row("Paletted frames", PALETTED, {"steps": steps, **memory, **speed})
    report.at_most(f"paletted frames: {OVER_PNG}", memory[OVER_PNG], 1.2)


def _speed(name: str, steps: int, options: Options, report: Report) -> Row:
    """The figures of traced reading alone, or none if the peer is not installed."""
    if not available([TF_UNIFORM], options, report):
        return {}
    step_bytes = Workload.in_folder(name, options.folder).example().observation.nbytes
    steps = min(steps, options.scaled(comparison.SPEED_STEPS), _MOST_PEER_BYTES // step_bytes)
    repeats = side_by_side.repeats(options)
    return isolated(traced_trials.speed, name, options.folder, steps, repeats, [ALONE])[ALONE]
