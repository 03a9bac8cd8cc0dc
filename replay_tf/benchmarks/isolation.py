"""Runs a function in a fresh process and, for servers, in a network of its own."""

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from replay_tf.core.errors import ReplayError

_TIME_LIMIT_SECONDS = 3600


@functools.cache
def loopback_prefix() -> list[str] | None:
    """What to put before a command so that it sees only a loopback interface, if that can be."""
    for flags in ("-n", "-rn"):
        prefix = ["unshare", flags, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        try:
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
        except OSError:
            break
    return None


def command_for(function: Callable, result: Path, *arguments: Any) -> list[str]:
    name = f"{function.__module__}:{function.__name__}"
    return [sys.executable, "-m", __name__, name, str(result), json.dumps(arguments)]


def isolated(
    function: Callable, *arguments: Any, loopback_only: bool = False, **environment: str
) -> Any:
    """Arguments and result travel as JSON."""
    prefix = loopback_prefix() if loopback_only else []
    if prefix is None:
        raise ReplayError("this needs a loopback-only network namespace: Linux, unshare and ip")
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        result = Path(folder, "result.json")
        status = subprocess.run(
            [*prefix, *command_for(function, result, *arguments)],
            stdout=log,
            stderr=log,
            env={"TF_CPP_MIN_LOG_LEVEL": "3", **os.environ, **environment},
            timeout=_TIME_LIMIT_SECONDS,
        ).returncode
        if status:
            log.seek(0)
            tail = log.read().decode(errors="replace")[-4000:]
            raise ReplayError(f"{function.__name__} ended with status {status}:\n{tail}")
        return json.loads(result.read_text())


def _main(name: str, result: str, arguments: str) -> None:
    module, function = name.split(":")
    value = getattr(importlib.import_module(module), function)(*json.loads(arguments))
    Path(result).write_text(json.dumps(value))


if __name__ == "__main__":
    _main(*sys.argv[1:])
