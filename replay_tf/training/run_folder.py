"""Prepares a run's folder, which holds its checkpoints, its summaries and the name of its game."""

import json

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.tf import checkpoint_paths

CHECKPOINTS = "checkpoints"
SUMMARIES = "summaries"
_MAX_RECORD_BYTES = 1 << 16


def claim(root: str, game: str) -> None:
    """Makes `root` the folder of a run of `game`, unless it has saved a run of another."""
    if reason := checkpoint_paths.why_unsafe(root):
        raise InvalidArgumentError(f"{reason}; choose another --root_dir, or rename the folder")
    record = paths.join(root, "run.json")
    try:
        if paths.exists(paths.join(root, CHECKPOINTS, "checkpoint")) and paths.exists(record):
            _check_game(record, game)
        for folder in (CHECKPOINTS, SUMMARIES):
            paths.make_folder(paths.join(root, folder))
        paths.write(record, [json.dumps({"game": game}).encode()])
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write to the folder {root}: {error.strerror or error}; "
            "choose another --root_dir"
        ) from None


def _check_game(record: str, game: str) -> None:
    try:
        played = json.loads(paths.read_bytes(record, _MAX_RECORD_BYTES))["game"]
    except (ValueError, KeyError, TypeError):
        raise InvalidArgumentError(f"{record} is damaged; delete it to resume anyway") from None
    if played != game:
        raise InvalidArgumentError(
            f"the run in {paths.parent(record)} plays {played!r}, not {game!r}; resume it with "
            f"--gin_param=environment.game={played}, or choose another --root_dir"
        )
