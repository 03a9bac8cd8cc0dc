"""Refuses a checkpoint that holds something else in a buffer's place.

TensorFlow passes over whatever an object has no place for, and so would leave the buffer empty
without a word. It has no public way to object.
"""

import threading
from typing import Any

from replay_tf.core.errors import SnapshotError
from replay_tf.tf.bases import Module

_restoring = threading.local()  # Its `target` is the id of the module that a restore has reached.


def foreign_checkpoint(detail: str = "") -> SnapshotError:
    return SnapshotError(
        f"the checkpoint holds something else in this buffer's place{detail}. Leave the buffer out "
        "of this restore. The steps of TF-Agents' uniform and hashed buffers can be loaded with "
        "replay_tf.import_checkpoint(path, buffer)."
    )


def refuse_foreign_children(trackable: object, marker: str) -> None:
    """Makes a restore raise if the saved object has children that `trackable` lacks.

    They are allowed if the saved object also has a child or value named `marker`. It was then one
    of ours, and they belong to a subclass, which may yet make them.
    """
    vars(trackable)["_self_unconditional_deferred_dependencies"] = _UnmatchedChildren(marker)


class _UnmatchedChildren(dict):
    """The dict in which TensorFlow lists, by name, the saved children that an object lacks.

    TensorFlow calls `setdefault(name, []).append(position)` for each that has any state.
    """

    def __init__(self, marker: str) -> None:
        self._marker = marker

    def __reduce__(self) -> tuple:
        return _UnmatchedChildren, (self._marker,)

    def setdefault(self, name: str, default: object = None) -> list:
        return super().setdefault(name, _CheckedPositions(name, self._marker))


class _CheckedPositions(list):
    """A list of one child's positions in checkpoints, which raises unless its parent is ours."""

    def __init__(self, name: str, marker: str) -> None:
        self._name = name
        self._marker = marker

    def append(self, position: Any) -> None:
        for node in position.checkpoint.object_graph_proto.nodes:
            children = {child.local_name: child.node_id for child in node.children}
            names = [*children, *(value.name for value in node.attributes)]
            if children.get(self._name) == position.proto_id and self._marker in names:
                return super().append(position)
        raise foreign_checkpoint(f", with a part named {self._name!r}")


class RefusesValues(Module):
    """A module whose state is all in its children. It refuses a saved variable or `PythonState`.

    A restore reads `_update_uid`, asks for the saveables only if the saved object has values of
    its own, and then lists the children. A save lists the children first. So a request for the
    saveables that directly follows a read of `_update_uid` means that there are such values.
    """

    @property
    def _update_uid(self) -> int:
        _restoring.target = id(self)
        return self._self_update_uid

    @_update_uid.setter
    def _update_uid(self, value: int) -> None:
        self._self_update_uid = value
        _restoring.target = None

    def _trackable_children(self, *arguments: object, **keywords: object) -> dict[str, object]:
        _restoring.target = None
        return super()._trackable_children(*arguments, **keywords)

    def _gather_saveables_for_checkpoint(self) -> dict[str, object]:
        subclass_has_values = (
            type(self)._gather_saveables_for_checkpoint
            is not RefusesValues._gather_saveables_for_checkpoint
        )
        if getattr(_restoring, "target", None) == id(self) and not subclass_has_values:
            raise foreign_checkpoint()
        return super()._gather_saveables_for_checkpoint()
