"""usage: replay-tf import SOURCE OUT [--split=SPLIT] [--where=CONDITION] [--fields=PATH,...]

Converts an RLDS, LeRobot, Minari, D4RL, robomimic or TFRecordObserver dataset to the file OUT,
which ReplayBuffer.load and replay-tf inspect read. The dataset may be larger than memory: until
OUT is written, the frames lie in a temporary folder beside it.

That takes twice the size of OUT on disk. If OUT is a URL, the folder is in the system's temporary
one. It is removed after an error, Ctrl-C or SIGTERM too. OUT replaces no file but a saved buffer.

Repeat --where for several conditions, which must all hold. An episode is kept if:

  'policy_info/success==true'  any step has that value; <, <=, > and >= work alike
  'policy_info/task~drawer'    any step's text contains that, in upper or lower case
  'policy_info/task!='         no step has that value, which here is the empty text
  'policy_info/task!~cup'      no step's text contains that
  'sum(reward)>0'              that summary passes; the others are min, max, mean, first and last
  'length>=20'                 it has so many steps

The step that holds an episode's final observation counts too, except for an action or a reward that
is all zeros there.
"""

import contextlib
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from absl import flags

from replay_tf.cli.conditions import make_filter
from replay_tf.cli.escaping import escaped
from replay_tf.core import paths
from replay_tf.core.codecs.choice import AUTO
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.sampling.samplers import Prioritized, Uniform
from replay_tf.core.snapshots import files
from replay_tf.core.tf_agents_import import prefer_keras_2
from replay_tf.training.quiet import held_stderr, quiet_loggers

_WHERE_HELP = (
    "keep the episodes that meet it, such as 'policy_info/success==1', 'sum(reward)>0', "
    "'length>=20' or, for text that contains a word, 'policy_info/task~drawer'"
)
_FIELDS_HELP = "the paths to keep, such as observation/state,action; NEW=OLD renames one"
_IMAGES_HELP = "keep JPEGs as they are, or store their pixels, which is larger but faster to sample"
_CODEC_HELP = "auto, none, zstd, snappy, or the lossy jpeg:QUALITY, such as jpeg:90"


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("split", None, "such as val or 'train[:80%]'; by default train", values)
    flags.DEFINE_multi_string("where", None, _WHERE_HELP, values)
    flags.DEFINE_list("fields", None, _FIELDS_HELP, values)
    flags.DEFINE_string("resize", None, "the images' HEIGHTxWIDTH, such as 224x224", values)
    flags.DEFINE_enum("images", "encoded", ["encoded", "decoded"], _IMAGES_HELP, values)
    flags.DEFINE_string("codec", AUTO, _CODEC_HELP, values)
    flags.DEFINE_integer("capacity", None, "by default what the dataset holds", flag_values=values)
    flags.DEFINE_integer("max_bytes", None, "a budget for memory and files", flag_values=values)
    flags.DEFINE_integer("num_streams", None, "to share the episodes among", flag_values=values)
    flags.DEFINE_integer("history", None, "how many frames a sample stacks", flag_values=values)
    flags.DEFINE_string("directory", None, "for the temporary folder, if not beside OUT", values)
    flags.DEFINE_bool("prioritized", False, "give the buffer a prioritized sampler", values)


def run(values: flags.FlagValues, source: str, out: str) -> None:
    arguments = _arguments(values)
    prefer_keras_2()
    with held_stderr():
        from replay_tf.formats.loading import load_dataset
        from replay_tf.formats.reader import trajectory_class

        trajectory_class()  # This loads TF-Agents now, while its notices are held back.
    quiet_loggers()
    target = paths.locate(out)
    if paths.exists(target) and not files.is_snapshot(target):
        raise InvalidArgumentError(f"{target} exists, and is not a saved buffer; name a new file")
    progress = sys.stderr.isatty()
    parent = _parent_of_temporary(arguments.pop("directory", None), target)
    with (
        _interrupted_by_sigterm(),
        tempfile.TemporaryDirectory(prefix="replay_tf-import-", dir=parent) as directory,
        load_dataset(source, progress=progress, directory=directory, **arguments) as buffer,
    ):
        buffer.save(target, progress=progress)
        print(escaped(f"wrote {target}: {buffer.stats().summary()}"))


def _arguments(values: flags.FlagValues) -> dict[str, Any]:
    """Returns the arguments of `load_dataset`, after which the flags are named."""
    parsers: dict[str, Any] = {"where": make_filter, "fields": _fields, "resize": _size}
    arguments = {
        name: parsers[name](value) if name in parsers else value
        for name, value in values.flag_values_dict().items()
        if value is not None
    }
    arguments["sampler"] = Prioritized() if arguments.pop("prioritized") else Uniform()
    return arguments


def _fields(entries: list[str]) -> dict[str, str]:
    """Returns the dict from new path to old for entries that are each PATH or NEW=OLD."""
    old_by_new: dict[str, str] = {}
    for entry in entries:
        new, has_old, old = map(str.strip, entry.partition("="))
        old = old if has_old else new
        if old_by_new.setdefault(new, old) != old:
            raise flags.Error(f"--fields gives two fields the path {new!r}")
    return old_by_new


def _size(text: str) -> tuple[int, int]:
    size = re.fullmatch(r"\s*(\d+)\s*[x,]\s*(\d+)\s*", text)
    if not size:
        raise flags.Error(f"--resize must be HEIGHTxWIDTH, such as 224x224; got {text!r}")
    return int(size[1]), int(size[2])


def _parent_of_temporary(directory: str | None, target: str) -> Path | None:
    """Returns where the frames go meanwhile. The system's own place, None, may be in memory."""
    if directory is not None:
        parent = paths.local_path(directory)
        parent.mkdir(parents=True, exist_ok=True)
        return parent
    if paths.is_url(target):
        return None
    return next(folder for folder in Path(paths.resolved(target)).parents if folder.is_dir())


@contextlib.contextmanager
def _interrupted_by_sigterm() -> Iterator[None]:
    """Makes SIGTERM act as Ctrl-C does, so that a job which is ended leaves no folder behind."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
