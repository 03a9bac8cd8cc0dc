"""Reads the objects in a TensorFlow checkpoint without rebuilding them."""

import collections
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import trackable_object_graph_pb2

from replay_tf.core import paths
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.paths import PathLike
from replay_tf.core.snapshots.saving import Reader
from replay_tf.tf import checkpoint_paths
from replay_tf.tf.checkpoints import ATTRIBUTE, SEGMENTS, SegmentReader

_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
_READ_ERRORS = (tf.errors.OpError, RuntimeError, ValueError, IndexError)


class Node:
    """One object in a checkpoint's graph of saved objects."""

    def __init__(self, checkpoint: "CheckpointFile", number: int) -> None:
        self._checkpoint = checkpoint
        self.number = number
        self._proto = checkpoint.graph.nodes[number]

    @functools.cached_property
    def children(self) -> dict[str, "Node"]:
        return {
            child.local_name: Node(self._checkpoint, child.node_id)
            for child in self._proto.children
        }

    @property
    def has_value(self) -> bool:
        return bool(self._proto.attributes)

    def at(self, *names: str) -> "Node | None":
        """Returns the descendant that these names lead to, if there is one."""
        node: Node | None = self
        for name in names:
            node = node and node.children.get(name)
        return node

    def value(self, *names: str) -> Any:
        """Returns the saved value of a descendant, as an array or as bytes."""
        node = self.at(*names)
        if node is None or not node.has_value:
            raise SnapshotError(f"the checkpoint has no value for {'/'.join(names)}")
        return self._checkpoint.read(node._proto.attributes[0].checkpoint_key)

    def walk(self) -> Iterator[tuple[str, "Node"]]:
        """Yields this object and each below it once, with its shortest path."""
        queue = collections.deque([("", self)])
        seen = {self.number}
        while queue:
            path, node = queue.popleft()
            yield path, node
            for name, child in node.children.items():
                if child.number not in seen:
                    seen.add(child.number)
                    queue.append((f"{path}/{name}".lstrip("/"), child))


class CheckpointFile:
    """A checkpoint, opened by its prefix, by one of its files, or as the latest in a folder."""

    def __init__(self, path: PathLike) -> None:
        given = paths.locate(path)
        try:
            self._open(given)
        except (OSError, RuntimeError, TypeError, ValueError, tf.errors.OpError):
            if fault := checkpoint_paths.why_unreadable(given):
                raise InvalidArgumentError(f"{fault}; move or rename it") from None
            raise

    def _open(self, given: str) -> None:
        prefix = _checkpoint_prefix(given)
        if prefix is None:
            raise FileNotFoundError(f"there is no checkpoint at {given}")
        self.prefix = prefix
        self.graph = trackable_object_graph_pb2.TrackableObjectGraph()
        try:
            # tf.train.load_checkpoint takes a prefix on ram:// for a folder.
            self._reader = tf.compat.v1.train.NewCheckpointReader(prefix)
        except _READ_ERRORS as error:
            raise SnapshotError(f"the checkpoint {prefix} is damaged: {error}") from None
        self.graph.ParseFromString(self.read(_GRAPH_KEY))

    def read(self, key: str) -> Any:
        try:
            return self._reader.get_tensor(key)
        except _READ_ERRORS as error:
            raise SnapshotError(
                f"the checkpoint {self.prefix} is damaged or incomplete at {key}: {error}"
            ) from None

    def find(self, is_wanted: Callable[[Node], bool], what: str, name: str | None) -> Node:
        """Returns the only wanted object, or that whose path is `name`. Errors call it `what`."""
        found = {path: node for path, node in Node(self, 0).walk() if is_wanted(node)}
        if not found:
            raise SnapshotError(f"the checkpoint {self.prefix} holds no {what}")
        if name is None and len(found) == 1:
            return next(iter(found.values()))
        if name not in found:
            raise InvalidArgumentError(
                f"the checkpoint {self.prefix} holds a {what} under each of {list(found)}; "
                "choose one by its name" + ("" if name is None else f", not {name!r}")
            )
        return found[name]

    def load_snapshot(self, reader: Reader, name: str | None = None) -> Any:
        """Returns what `reader` makes of the snapshot of one of our buffers."""
        node = self.find(lambda node: ATTRIBUTE in node.children, "replay_tf buffer", name)
        segments = SegmentReader(reader)
        for number in range(SEGMENTS):
            segments.read(number, node.value(ATTRIBUTE, str(number)))
        return segments.result()


def _checkpoint_prefix(given: str) -> str | None:
    if paths.is_folder(given):
        if latest := tf.train.latest_checkpoint(given):
            return latest
        indexes = [
            paths.join(given, name) for name in paths.names_in(given) if name.endswith(".index")
        ]
        # Where a file system keeps no times, ckpt-10 still comes after ckpt-9.
        indexes.sort(key=lambda index: (paths.modified_time(index), len(index), index))
        return indexes[-1].removesuffix(".index") if indexes else None
    for prefix in (given, os.path.splitext(given)[0]):
        if paths.is_file(f"{prefix}.index"):
            return prefix
    return None
