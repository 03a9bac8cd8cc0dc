"""usage: replay-tf export PATH OUT [--name=NAME] [--directory=DIR]

Writes the buffer in a run folder, a checkpoint or a saved file to the new folder OUT, as an RLDS
dataset that tensorflow_datasets reads.
"""

import sys

from absl import flags

from replay_tf.cli.escaping import escaped
from replay_tf.core.paths import locate
from replay_tf.inspection.sources import open_shards
from replay_tf.training.quiet import held_stderr, quiet_loggers


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("name", None, "which buffer, if a checkpoint holds several", values)
    flags.DEFINE_string("directory", None, "the buffer's, if it has moved elsewhere", values)


def run(values: flags.FlagValues, path: str, out: str) -> None:
    with held_stderr():
        from replay_tf.formats.exporting import export_shards
    quiet_loggers()
    target = locate(out)
    _, shards = open_shards(locate(path), values.name, values.directory)
    episodes, steps = export_shards(shards, target, progress=sys.stderr.isatty())
    print(escaped(f"wrote {target}: {steps:,} steps in {episodes:,} episodes"))
