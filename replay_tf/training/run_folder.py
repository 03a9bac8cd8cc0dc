"""The folder of a run: what it plays, its checkpoints and its summaries. Imports no TensorFlow."""

import json

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.paths import Location
from replay_tf.tf import checkpoint_paths

CHECKPOINTS, SUMMARIES = "checkpoints", "summaries"
_RECORD = "run.json"
_MAX_RECORD_BYTES = 1 << 16


def claim(root: Location, game: str) -> None:
    """Makes `root` the folder of a run of `game`, unless it has saved a run of another."""
    if fault := checkpoint_paths.why_unsafe(root):
        raise InvalidArgumentError(f"{fault}; choose another --root_dir, or rename the folder")
    record = root / _RECORD
    try:
        if (root / CHECKPOINTS / "checkpoint").exists() and record.exists():
            _check_game(record, game)
        for folder in (CHECKPOINTS, SUMMARIES):
            (root / folder).make_folder()
        record.write([json.dumps({"game": game}).encode()])
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write to the folder {root}: {error.strerror or error}; "
            "choose another --root_dir"
        ) from None


def _check_game(record: Location, game: str) -> None:
    try:
        played = json.loads(record.read_bytes(_MAX_RECORD_BYTES))["game"]
    except (ValueError, KeyError, TypeError):
        raise InvalidArgumentError(f"{record} is damaged; delete it to resume anyway") from None
    if played != game:
        raise InvalidArgumentError(
            f"the run in {record.parent} plays {played!r}, not {game!r}; resume it with "
            f"--gin_param=environment.game={played}, or choose another --root_dir"
        )
