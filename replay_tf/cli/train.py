"""usage: replay-tf train --config=NAME_OR_PATH --root_dir=DIR [--steps=N] [--gin_param=...]

Trains a DQN agent, or resumes the run in DIR. Ctrl-C and SIGTERM save it, and exit with 0.
A second signal stops it at once. The steps of the warm-up count towards --steps.

DIR gets the last two checkpoints, and TensorBoard summaries. A resume restores the networks, the
optimizer, every schedule, the recent scores and the buffer. Only the game that was under way is not
taken up again. A run whose latest checkpoint, or list of checkpoints, is damaged is refused.

DIR and the config may be URLs, such as gs://bucket/run. TensorFlow takes a checkpoint's path for a
pattern, so a DIR with [ or a backslash is refused. So is one with * or ?, unless it
is local and fits no other folder.

A config file must be UTF-8, apart from its comments. In --gin_param a single word needs no quotes.
"""

import contextlib
import importlib
import signal
import statistics
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from replay_tf.cli.escaping import escaped
from replay_tf.core import paths
from replay_tf.core.stats import room_taken
from replay_tf.core.tf_agents_import import prefer_keras_2
from replay_tf.training import run_folder
from replay_tf.training.actor_pools import connected_to_ray
from replay_tf.training.config_files import load_settings, shipped_configs
from replay_tf.training.environments import canonical_name
from replay_tf.training.quiet import held_stderr, quiet_loggers

if TYPE_CHECKING:
    from replay_tf.training.run import Outcome


def define_flags(values: flags.FlagValues) -> None:
    names = ", ".join(shipped_configs())
    flags.DEFINE_string("config", None, f"a gin file, or one of {names}", values, required=True)
    flags.DEFINE_string("root_dir", None, "the run's folder", values, required=True)
    flags.DEFINE_string("steps", None, "the run's total of environment steps", values)
    flags.DEFINE_multi_string("gin_param", [], "a binding, such as environment.game=qbert", values)


def run(values: flags.FlagValues) -> None:
    steps = [] if values.steps is None else [f"train.steps = {values.steps.replace(',', '')}"]
    prefer_keras_2()
    with held_stderr():  # A path with a scheme is enough to load TensorFlow.
        settings = load_settings(values.config, [*values.gin_param, *steps])
        root = paths.resolved(paths.locate(values.root_dir))
        run_folder.claim(root, canonical_name(settings.environment.game))
        importlib.import_module("replay_tf.agents")  # It says how to install TF-Agents if need be.
        from replay_tf.training.run import Run
    quiet_loggers()
    with connected_to_ray(settings.actors):
        training = Run(settings, root)
        with training.buffer, _stopping_on_signals() as stop:
            outcome = training.train(stop)
    print(_report(outcome, root, stop.is_set()))


@contextlib.contextmanager
def _stopping_on_signals() -> Iterator[threading.Event]:
    """Yields an event that the first SIGINT or SIGTERM sets. A second signal acts as usual."""
    stop = threading.Event()
    usual_handlers = contextlib.ExitStack()  # Closing it puts them back.

    def handle(*_: object) -> None:
        usual_handlers.close()
        stop.set()

    with usual_handlers:
        for number in (signal.SIGINT, signal.SIGTERM):
            usual = signal.signal(number, handle)
            usual_handlers.callback(signal.signal, number, usual or signal.SIG_DFL)
        yield stop


def _report(outcome: "Outcome", root: str, was_stopped: bool) -> str:
    stats = outcome.stats
    resumed = f", resumed at {outcome.resumed_at:,}" if outcome.resumed_at else ""
    lines = {
        "steps": f"{outcome.steps:,}{resumed}, with {outcome.updates:,} updates",
        "stored steps": f"{stats.steps:,}",
        "unique frames": f"{stats.unique_frames:,}",
        "memory": room_taken(stats.bytes_used, stats.bytes_on_disk, stats.bytes_uncompressed),
        "rates": f"{outcome.steps_per_second:,.0f} steps/s, {outcome.updates_per_second:,.0f} "
        f"updates/s; the learner waited for batches {outcome.wait_share:.1%} of the time",
    }
    for name, scores in (
        ("score", outcome.recent_scores),
        ("evaluation", outcome.evaluation_scores),
    ):
        if scores:
            mean = statistics.fmean(scores)
            lines[name] = f"mean {mean:.1f}, max {max(scores):g} over {len(scores)} episode(s)"
    lines["saved in"] = f"{root}; stopped early, run again to resume" if was_stopped else root
    return "\n".join(f"{name:15}{escaped(text)}" for name, text in lines.items())
