"""The folder of a run: what it plays, its checkpoints and its summaries. Imports no TensorFlow."""

import json
from pathlib import Path

from replay_tf.core.errors import InvalidArgumentError

CHECKPOINTS, SUMMARIES = "checkpoints", "summaries"
_RECORD = "run.json"


def claim(root: Path, game: str) -> None:
    """Makes `root` the folder of a run of `game`, unless it has saved a run of another."""
    if "[" in str(root):
        raise InvalidArgumentError(
            f"TensorFlow cannot read checkpoints back from {root}, which has a '[' in it; "
            "choose another --root_dir"
        )
    record = root / _RECORD
    try:
        if (root / CHECKPOINTS / "checkpoint").exists() and record.exists():
            _check_game(record, game)
        for folder in (CHECKPOINTS, SUMMARIES):
            (root / folder).mkdir(parents=True, exist_ok=True)
        unfinished = record.with_suffix(".tmp")
        unfinished.write_text(json.dumps({"game": game}), encoding="utf-8")
        unfinished.replace(record)
    except OSError as error:
        raise InvalidArgumentError(
            f"cannot write to the folder {root}: {error.strerror}; choose another --root_dir"
        ) from None


def _check_game(record: Path, game: str) -> None:
    try:
        played = json.loads(record.read_text(encoding="utf-8"))["game"]
    except (ValueError, KeyError, TypeError):
        raise InvalidArgumentError(f"{record} is damaged; delete it to resume anyway") from None
    if played != game:
        raise InvalidArgumentError(
            f"the run in {record.parent} plays {played!r}, not {game!r}; resume it with "
            f"--gin_param=environment.game={played}, or choose another --root_dir"
        )
