"""The names of the buffers that are compared, and which of them can run here."""

from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.report import Options, Report

OURS = "replay_tf"
OURS_PREFETCHED = "replay_tf, prefetch(3)"
OURS_16_STREAMS = "replay_tf, 16 streams"
TF_HASHED = "TFHashedReplayBuffer"
TF_UNIFORM = "TFUniformReplayBuffer"
PY_HASHED = "PyHashedReplayBuffer"
PY_UNIFORM = "PyUniformReplayBuffer"
REVERB = "Reverb"
STAND_IN = "replay_tf as Reverb"
CPPRB = "cpprb"
MEMCPY = "memcpy"


def available(names: list[str], options: Options, report: Report) -> list[str]:
    return [name for name in names if _can_run(name, options, report)]


def _can_run(name: str, options: Options, report: Report) -> bool:
    if options.quick and name not in (OURS, TF_HASHED, TF_UNIFORM):
        return False
    if name == REVERB:
        if not options.reverb or loopback_prefix() is None:
            report.note(
                "Skipped Reverb, which listens on every interface. It runs with --reverb, and only "
                "where a loopback-only network namespace can be made."
            )
            return False
        report.note("Reverb listens on every interface; it ran in a loopback-only namespace.")
        return report.has("reverb", name) and report.has("tf_agents", name)
    return name == OURS or report.has("cpprb" if name == CPPRB else "tf_agents", name)
