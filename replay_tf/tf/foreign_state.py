"""Refuses a checkpoint that holds something else in a buffer's place.

TensorFlow passes over whatever an object has no place for, and so would leave the buffer empty
without a word. It has no public way to object.
"""

import threading
from typing import Any

import tensorflow as tf

from replay_tf.core.errors import SnapshotError

_restoring = threading.local()


def foreign_checkpoint(detail: str = "") -> SnapshotError:
    return SnapshotError(
        f"the checkpoint holds something else in this buffer's place{detail}. Leave the buffer out "
        "of this restore. The steps of TF-Agents' uniform and hashed buffers can be loaded with "
        "replay_tf.import_checkpoint(path, buffer)."
    )


def refuse_foreign_children(trackable: Any, mark: str) -> None:
    """From now on, saved children that `trackable` lacks need a child or value `mark` beside them.

    With it they are a subclass's own, which may yet be made.
    """
    vars(trackable)["_self_unconditional_deferred_dependencies"] = _Deferred(mark)


class _Deferred(dict):
    """Where TensorFlow lists, by name, the saved children with state that an object lacks."""

    def __init__(self, mark: str) -> None:
        self._mark = mark

    def __reduce__(self) -> tuple:
        return _Deferred, (self._mark,)

    def setdefault(self, name: str, default: Any = None) -> Any:
        return super().setdefault(name, _Positions(name, self._mark))


class _Positions(list):
    def __init__(self, name: str, mark: str) -> None:
        self._name, self._mark = name, mark

    def append(self, position: Any) -> None:
        for node in position.checkpoint.object_graph_proto.nodes:
            children = {child.local_name: child.node_id for child in node.children}
            names = [*children, *(value.name for value in node.attributes)]
            if children.get(self._name) == position.proto_id and self._mark in names:
                return super().append(position)
        raise foreign_checkpoint(f", with a part named {self._name!r}")


class RefusesValues(tf.Module):
    """A module whose state is all in its children. It refuses a saved variable or `PythonState`.

    A restore reads `_update_uid`, asks for the saveables only if the saved object has values of
    its own, and then lists the children. A save lists the children first.
    """

    @property
    def _update_uid(self) -> int:
        _restoring.target = id(self)
        return self._self_update_uid

    @_update_uid.setter
    def _update_uid(self, value: int) -> None:
        self._self_update_uid, _restoring.target = value, None

    def _trackable_children(self, *arguments: Any, **keywords: Any) -> Any:
        _restoring.target = None
        return super()._trackable_children(*arguments, **keywords)

    def _gather_saveables_for_checkpoint(self) -> Any:
        has_values = (
            type(self)._gather_saveables_for_checkpoint
            is not RefusesValues._gather_saveables_for_checkpoint
        )
        if getattr(_restoring, "target", None) == id(self) and not has_values:
            raise foreign_checkpoint()
        return super()._gather_saveables_for_checkpoint()
