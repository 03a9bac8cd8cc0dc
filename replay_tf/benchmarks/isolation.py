"""Runs a function in a fresh process and, for servers, in a network of its own."""

import functools
import json
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replay_tf.core.errors import ReplayError

_TIME_LIMIT_SECONDS = 3600
_CALL_FILE, _RESULT_FILE = "call.pickle", "result.json"


@functools.cache
def loopback_prefix() -> list[str] | None:
    """Returns what to put before a command so that it sees only loopback, if that is possible."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        try:
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
        except OSError:
            break
    return None


def isolated(
    function: Callable, *arguments: Any, loopback_only: bool = False, **environment: str
) -> Any:
    """Calls a function in a fresh process. Its arguments are pickled, and its result is JSON."""
    prefix = loopback_prefix() if loopback_only else []
    if prefix is None:
        raise ReplayError("this needs a loopback-only network namespace: Linux, unshare and ip")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        Path(folder, _CALL_FILE).write_bytes(pickle.dumps(functools.partial(function, *arguments)))
        status = subprocess.run(
            [*prefix, sys.executable, "-m", __name__, folder],
            stdout=log,
            stderr=log,
            env={"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, **environment},
            timeout=_TIME_LIMIT_SECONDS,
        ).returncode
        if status:
            log.seek(0)
            tail = log.read().decode(errors="replace")[-4000:]
            raise ReplayError(f"{function.__name__} ended with status {status}:\n{tail}")
        return json.loads(Path(folder, _RESULT_FILE).read_text())


if __name__ == "__main__":
    call = pickle.loads(Path(sys.argv[1], _CALL_FILE).read_bytes())
    Path(sys.argv[1], _RESULT_FILE).write_text(json.dumps(call()))
