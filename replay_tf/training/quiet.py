"""Keeps the start-up chatter of TensorFlow and gym off the terminal."""

import contextlib
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator

from replay_tf.core.errors import ReplayError

_STDERR = 2


def quiet_libraries() -> None:
    """Lowers the libraries' log levels. Call it before they load; the user's settings win."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if not sys.warnoptions:
        warnings.filterwarnings(
            "ignore", module=r"(tensorflow|tensorflow_probability|tf_agents|keras|tf_keras|gym)\b"
        )


@contextlib.contextmanager
def held_stderr() -> Iterator[None]:
    """Drops what the block writes to stderr, from C++ too, unless the block fails.

    Our own errors and an ImportError explain themselves, so they do not count as failing. Wrap
    imports in this: TensorFlow and gym print some notices whatever the log level.
    """
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        terminal = os.dup(_STDERR)
        os.dup2(held.fileno(), _STDERR)
        failed = False
        try:
            yield
        except Exception as error:
            failed = not isinstance(error, ImportError | ReplayError)
            raise
        finally:
            sys.stderr.flush()
            os.dup2(terminal, _STDERR)
            os.close(terminal)
            if failed:
                held.seek(0)
                sys.stderr.write(held.read().decode(errors="replace"))


def quiet_loggers() -> None:
    """Lowers the Python loggers of TensorFlow and TF-Agents. Call it after they load."""
    for name in ("absl", "tensorflow"):
        logging.getLogger(name).setLevel(logging.ERROR)
