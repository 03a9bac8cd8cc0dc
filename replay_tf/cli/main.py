"""Dispatches `replay-tf COMMAND` to the module of that name, which is imported only then.

Each such module has `define_flags(values)` and `run(values, ...)`, whose further parameters are the
command's arguments. Its docstring is the command's help.
"""

import importlib
import inspect
import sys
import traceback

from absl import flags

import replay_tf
from replay_tf.cli.escaping import escaped, escaped_lines, escaped_logs
from replay_tf.core.errors import nearest
from replay_tf.training.quiet import quiet_libraries

COMMANDS = "train", "inspect", "import", "export", "bench"
_HELP = """\
usage: replay-tf [--version] COMMAND [FLAGS] ...

positional arguments:
  COMMAND [FLAGS]  each takes --help
    train          train a DQN agent from a gin config, or resume a run
    inspect        describe and verify a run folder, a checkpoint or a saved buffer
    import         save a dataset, such as RLDS, LeRobot or Minari, as a buffer
    export         write a run folder, a checkpoint or a saved buffer as an RLDS dataset
    bench          measure memory and speed beside other replay buffers

options:
  --version        print the version"""
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130  # These are exit statuses.


def main(argv: list[str]) -> int:
    """Runs the command that `argv` names and returns its exit status."""
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_HELP, file=sys.stdout if argv else sys.stderr)
        return 0 if argv else _MISUSED
    command, *arguments = argv
    if command == "--version":
        print("replay-tf", replay_tf.__version__)
        return 0
    if command not in COMMANDS:
        meant = nearest(command, COMMANDS)
        return _fail(f"unknown command {command!r}; did you mean {meant!r}?", _MISUSED)
    quiet_libraries()
    try:
        with escaped_logs():
            _run_command(command, arguments)
    except flags.Error as error:
        return _fail(f"{error} (see replay-tf {command} --help)", _MISUSED)
    except (replay_tf.ReplayError, OSError) as error:
        return _fail(str(error), _FAILED)
    except ImportError as error:
        # It keeps its lines, since it may be a recipe of commands.
        print("replay-tf:", escaped_lines(str(error)), file=sys.stderr)
        return _FAILED
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)
    return 0


def run() -> None:
    """Runs the console script, and escapes the traceback of an error that nothing expected."""
    try:
        sys.exit(main(sys.argv[1:]))
    except Exception:
        sys.stderr.write(escaped_lines(traceback.format_exc()))
        sys.exit(_FAILED)


def _run_command(command: str, arguments: list[str]) -> None:
    name = "import_" if command == "import" else command
    module = importlib.import_module(f"replay_tf.cli.{name}")
    values = flags.FlagValues()  # The global ones would include the flags of libraries.
    module.define_flags(values)
    if {"-h", "--help"}.intersection(arguments):
        print(module.__doc__, values.get_help(include_special_flags=False), sep="")
        return
    try:  # argparse would refuse --json=false, -name=x and --name -x.
        rest = values([command, *arguments])[1:]
    except flags.UnrecognizedFlagError as error:
        meant = nearest(error.flagname, values)
        raise flags.Error(f"unknown flag --{error.flagname}; did you mean --{meant}?") from None
    except ValueError as error:  # absl raises it for --nojson=1, for example.
        raise flags.Error(error) from None
    expected = len(inspect.signature(module.run).parameters) - 1  # `values` is no argument.
    if len(rest) != expected:
        raise flags.Error(f"expected {expected} argument(s) besides flags; got {rest}")
    module.run(values, *rest)


def _fail(message: str, status: int) -> int:
    print("replay-tf:", escaped(" ".join(message.split())), file=sys.stderr)
    return status


if __name__ == "__main__":
    run()
