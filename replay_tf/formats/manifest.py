"""The file beside an exported dataset that says what RLDS cannot: how to rebuild the spec."""

import json
from typing import NamedTuple

from replay_tf.core import paths
from replay_tf.core.spec.layout import Layout
from replay_tf.formats.errors import fault
from replay_tf.formats.reader import read_json

MANIFEST_FILE = "replay_tf.json"
FLAGS = "is_first", "is_last", "is_terminal"
_VERSION = 1


class Manifest(NamedTuple):
    layout: Layout
    keys: dict[str, str]  # For the path of each leaf that is not empty, its key in a record.
    continued: list[int]  # The records that go on with an episode too large for one.

    def write(self, folder: str) -> None:
        content = {"version": _VERSION, **self._asdict(), "layout": self.layout.to_dict()}
        paths.write(paths.join(folder, MANIFEST_FILE), [json.dumps(content).encode()])

    @classmethod
    def read(cls, folder: str) -> "Manifest":
        content = read_json(paths.join(folder, MANIFEST_FILE))
        if content["version"] != _VERSION:
            raise fault(paths.join(folder, MANIFEST_FILE), "a later version of replay_tf wrote it")
        layout = Layout.from_dict(content["layout"], known=True)
        layout.require("a dataset", "step_type")
        return cls(layout, content["keys"], content["continued"])
