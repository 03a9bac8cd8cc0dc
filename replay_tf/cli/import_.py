"""usage: replay-tf import SOURCE OUT [--split=NAME] [--fields=PATH,...] [--capacity=STEPS]

Loads an RLDS, Minari or TFRecordObserver dataset, and saves it as the file OUT, which
ReplayBuffer.load and replay-tf inspect read.
"""

import sys

from absl import flags

from replay_tf.cli.escaping import escaped
from replay_tf.core import paths
from replay_tf.core.codecs.choice import AUTO
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.samplers import Prioritized, Uniform
from replay_tf.core.snapshots import files
from replay_tf.core.tf_agents_import import prefer_keras_2
from replay_tf.training.quiet import held_stderr, quiet_loggers


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("split", None, "of RLDS; by default train, or the only one", values)
    flags.DEFINE_list("fields", None, "the paths to keep, such as observation/state,action", values)
    flags.DEFINE_integer("capacity", None, "by default what the dataset holds", flag_values=values)
    flags.DEFINE_integer("max_bytes", None, "a budget for memory and files", flag_values=values)
    flags.DEFINE_integer("num_streams", None, "to share the episodes among", flag_values=values)
    flags.DEFINE_integer("history", None, "how many frames a sample stacks", flag_values=values)
    flags.DEFINE_string("directory", None, "to hold the frames meanwhile, not in memory", values)
    flags.DEFINE_string("codec", AUTO, "auto, none, zstd or snappy", values)
    flags.DEFINE_bool("prioritized", False, "give the buffer a prioritized sampler", values)


def run(values: flags.FlagValues, source: str, out: str) -> None:
    prefer_keras_2()
    with held_stderr():
        from replay_tf.formats.loading import load_dataset
        from replay_tf.formats.reader import trajectory_class

        trajectory_class()  # This loads TF-Agents now, while its notices are held back.
    quiet_loggers()
    target = paths.locate(out)
    if paths.exists(target) and not files.is_snapshot(target):
        raise InvalidArgumentError(f"{target} exists, and is not a saved buffer; name a new file")
    given = values.flag_values_dict()  # Each flag is named after an argument of `load_dataset`.
    options = {name: value for name, value in given.items() if value is not None}
    options["sampler"] = Prioritized() if options.pop("prioritized") else Uniform()
    progress = sys.stderr.isatty()
    buffer = load_dataset(source, progress=progress, **options)
    buffer.save(target, progress=progress)
    print(escaped(f"wrote {target}: {buffer.stats().summary()}"))
