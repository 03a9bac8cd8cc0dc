"""Dispatches `replay-tf COMMAND` to the module of that name, which is imported only then."""

import importlib
import sys

from absl import flags

import replay_tf
from replay_tf.core.errors import nearest
from replay_tf.training.quiet import quiet_libraries

COMMANDS = {
    "train": "train a DQN agent from a gin config, or resume a run",
    "inspect": "describe and verify a run folder, a checkpoint or a saved buffer",
    "bench": "measure memory and speed beside other replay buffers",
}
_FAILED, _MISUSED, _INTERRUPTED = 1, 2, 130


def main(argv: list[str]) -> int:
    """Runs the command that `argv` names and returns its exit status."""
    if not argv or argv[0] in ("-h", "--help", "help"):
        print(_usage(), file=sys.stdout if argv else sys.stderr)
        return 0 if argv else _MISUSED
    command, *arguments = argv
    if command not in COMMANDS:
        meant = nearest(command, COMMANDS)
        return _fail(f"unknown command {command!r}; did you mean {meant!r}?", _MISUSED)
    quiet_libraries()
    try:
        return importlib.import_module(f"replay_tf.cli.{command}").main(arguments)
    except flags.Error as error:
        return _fail(f"{error} (see replay-tf {command} --help)", _MISUSED)
    except (replay_tf.ReplayError, OSError) as error:
        return _fail(str(error), _FAILED)
    except ImportError as error:
        print("replay-tf:", error, file=sys.stderr)  # As it is: it may be a recipe of commands.
        return _FAILED
    except KeyboardInterrupt:
        return _fail("interrupted", _INTERRUPTED)


def run() -> None:
    """The console script."""
    sys.exit(main(sys.argv[1:]))


def _usage() -> str:
    commands = "\n".join(f"  {name:9}{summary}" for name, summary in COMMANDS.items())
    return f"usage: replay-tf COMMAND [FLAGS]\n\n{commands}\n\nEach command takes --help."


def _fail(message: str, status: int) -> int:
    print("replay-tf:", " ".join(message.split()), file=sys.stderr)
    return status


if __name__ == "__main__":
    run()
