"""Flattens and packs nests of dicts, lists, tuples, namedtuples and records, as `tf.nest` does.

A *record* is an instance of a dataclass or of an attrs class. A leaf's *path* is the keys that
lead to it, joined by slashes.
"""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.tf_agents_import import import_tf_agents

_LEAF, _DICT, _LIST, _TUPLE, _NAMED, _RECORD = "leaf", "dict", "list", "tuple", "named", "record"
_PLAIN_CONTAINERS: dict[str, type] = {_DICT: dict, _LIST: list, _TUPLE: tuple}
_TF_AGENTS_TYPES = ("PolicyStep", "TimeStep", "Trajectory", "Transition")


class Nest:
    """The structure of a nest, without its leaves."""

    def __init__(
        self,
        kind: str,
        path: str,
        container: Any = None,
        children: Iterable[tuple[Any, "Nest"]] = (),
        key_order: Iterable | None = None,
    ) -> None:
        self.kind = kind
        self.path = path
        self.container = container  # The class that `pack` makes.
        self.children = dict(children)  # In the order of the leaves, so a dict's are sorted.
        self.is_leaf = kind == _LEAF
        self._key_order = list(key_order or self.children)  # The order that a dict was given in.
        # None stands for a leaf here, which saves `flatten` and `pack` a call for each.
        self._branches = [None if child.is_leaf else child for child in self.children.values()]

    @classmethod
    def of(
        cls, value: Any, leaves: list, path: str = "", depth: int = 0, most: int = limits.MAX_LEAVES
    ) -> "Nest":
        """Returns the structure of `value`, and appends its leaves, up to `most`, to `leaves`."""
        value = getattr(value, "__wrapped__", value)  # tf.Module wraps the containers it holds.
        kind, items = _kind_and_items(value)
        if kind == _LEAF:
            leaves.append(value)
            if len(leaves) > most:
                raise InvalidArgumentError(
                    f"data_spec has more than {limits.MAX_LEAVES:,} leaves, which is the limit"
                )
            return cls(_LEAF, path)
        if depth >= limits.MAX_NESTING:
            raise InvalidArgumentError(
                f"data_spec is nested more than {limits.MAX_NESTING} deep, which is the limit"
            )
        if not any(all(isinstance(key, key_type) for key in items) for key_type in (str, int)):
            raise InvalidArgumentError(
                f"the keys of {named(path)} must be all strings or all integers; got {list(items)}"
            )
        children = [
            (key, cls.of(items[key], leaves, _joined(path, key), depth + 1, most))
            for key in (sorted(items) if kind == _DICT else items)
        ]
        container = type(value)
        if container is not collections.OrderedDict:
            container = _PLAIN_CONTAINERS.get(kind, container)
        return cls(kind, path, container, children, key_order=items)

    def paths(self) -> list[str]:
        return [part.path for part in self.descendants() if part.is_leaf]

    def descendants(self) -> list["Nest"]:
        """Returns this nest and every nest and leaf inside it, parents first."""
        return [self, *(part for child in self.children.values() for part in child.descendants())]

    def routes(self) -> list[tuple]:
        """Returns the keys that lead to each leaf. A path is ambiguous if a key has a slash."""
        if self.is_leaf:
            return [()]
        return [(key, *rest) for key, child in self.children.items() for rest in child.routes()]

    def for_datasets(self) -> "Nest":
        """Returns the same structure in containers that tf.data can carry.

        tf.data would stack a list into one tensor, so a list becomes a tuple. A record that it
        cannot rebuild becomes a namedtuple.
        """
        kind, container = self.kind, self.container
        if kind == _LIST:
            kind, container = _TUPLE, tuple
        elif kind == _RECORD and not _is_known_to_tensorflow(container):
            kind = _NAMED
            container = _namedtuple(container.__module__, container.__name__, tuple(self.children))
        children = [(key, child.for_datasets()) for key, child in self.children.items()]
        return Nest(kind, self.path, container, children, self._key_order)

    def flatten(self, value: Any) -> list:
        """Returns the leaves of `value`, and raises unless it has this structure."""
        if self.is_leaf:
            return [value]
        if not (self.kind == _NAMED and type(value) is self.container):
            value = self._children_of(value)
        leaves = []
        for branch, part in zip(self._branches, value):
            if branch is None:
                leaves.append(part)
            else:
                leaves += branch.flatten(part)
        return leaves

    def flatten_series(self, value: Any) -> list:
        """Flattens `value`, but refuses a list of steps, which could pass for one step's fields."""
        if type(value) in {list, tuple} - {self.container} and value and self.children:
            _, first_items = _kind_and_items(value[0])
            if len(first_items) == len(self.children):
                raise InvalidStepError(
                    f"got a {type(value).__name__} of steps, but expected one whose leaves have a "
                    "time axis, as from tf.nest.map_structure(lambda *x: np.stack(x), *steps)"
                )
        return self.flatten(value)

    def pack(self, leaves: Iterable) -> Any:
        return self._pack(iter(leaves))

    def to_dict(self, leaves: Iterator) -> Any:
        """Returns the structure as JSON, with these leaves in it. `rebuilt` reads that."""
        if self.is_leaf:
            return {"leaf": next(leaves)}
        children = {key: child.to_dict(leaves) for key, child in self.children.items()}
        return {
            "kind": self.kind,
            "type": [self.container.__module__.partition(".")[0], self.container.__name__],
            "children": [[key, children[key]] for key in self._key_order],
        }

    def _pack(self, leaves: Iterator) -> Any:
        if self.is_leaf:
            return next(leaves)
        parts = [next(leaves) if node is None else node._pack(leaves) for node in self._branches]
        if self.kind == _NAMED:
            return self.container(*parts)
        if self.kind in (_LIST, _TUPLE):
            return self.container(parts)
        by_key = dict(zip(self.children, parts))
        if self.kind == _RECORD:
            if hasattr(self.container, "__attrs_attrs__"):  # Its arguments have no private names.
                by_key = {key.lstrip("_"): part for key, part in by_key.items()}
            return self.container(**by_key)
        return self.container((key, by_key[key]) for key in self._key_order)

    def _children_of(self, value: Any) -> Iterable:
        """Returns the children of `value` in our order. Its container may differ from ours."""
        by_position = self.kind in (_LIST, _TUPLE)
        if by_position and type(value) is self.container and len(value) == len(self._branches):
            return value
        if self.kind == _NAMED and getattr(value, "_fields", None) == self.container._fields:
            return value
        kind, items = _kind_and_items(value)
        if value is None and not self.children:
            return ()
        if kind == _LEAF:
            raise InvalidStepError(
                f"{named(self.path)} must have the fields {list(self.children)}; "
                f"got {type(value).__name__}"
            )
        is_positional = kind in (_LIST, _TUPLE) or (by_position and kind == _NAMED)
        if is_positional and self.kind != _DICT and len(items) == len(self.children):
            return items.values()
        if items.keys() != self.children.keys():
            missing = [_joined(self.path, key) for key in self.children if key not in items]
            extra = [_joined(self.path, key) for key in items if key not in self.children]
            faults = [
                f"{word} {keys}" for word, keys in (("missing", missing), ("extra", extra)) if keys
            ]
            raise InvalidStepError(
                f"{named(self.path)} has {' and '.join(faults)}: "
                f"expected the fields {list(self.children)}, got {list(items)}"
            )
        return [items[key] for key in self.children]


def rebuilt(
    description: Any, read_leaf: Callable[[Any], Any], depth: int = 0, *, known: bool = True
) -> Any:
    """Returns the nest that `Nest.to_dict` described. No name in it is ever imported.

    Other classes come back as namedtuples. With `known`, TF-Agents' step types come back as
    themselves, which loads TF-Agents.
    """
    if "leaf" in description:
        return read_leaf(description["leaf"])
    if depth >= limits.MAX_NESTING:
        raise ValueError(f"the spec is nested more than {limits.MAX_NESTING} deep")
    items = {
        key: rebuilt(child, read_leaf, depth + 1, known=known)
        for key, child in description["children"]
    }
    kind = description["kind"]
    package, name = map(str, description["type"])
    if kind == _DICT:
        return collections.OrderedDict(items) if name == "OrderedDict" else items
    if kind in (_LIST, _TUPLE):
        return _PLAIN_CONTAINERS[kind](items.values())
    container = known_type(package, name) if known else None
    if container is None or getattr(container, "_fields", None) != tuple(items):
        container = _namedtuple(package, name, tuple(items))
    return container(*items.values())


def known_type(package: str, name: str) -> type | None:
    """Returns the class if it is one of TF-Agents' step types, and TF-Agents can be imported.

    The names may come from a snapshot, so they must never choose what is imported.
    """
    if package != "tf_agents" or name not in _TF_AGENTS_TYPES:
        return None
    try:
        return getattr(import_tf_agents().trajectories, name)
    except ImportError:
        return None


def named(path: str) -> str:
    """Returns the words by which an error message refers to a part of a step."""
    return f"field '{path}'" if path else "the step"


@functools.lru_cache(maxsize=256)
def _namedtuple(package: str, name: str, fields: tuple[str, ...]) -> type:
    """Returns a namedtuple class that stands in for one that we cannot import or use."""
    # The module is kept so that saving again does not forget where the type came from.
    make: Callable[..., Any] = collections.namedtuple
    kind = make(name, fields, rename=True, module=package)
    for field, renamed in zip(fields, kind._fields):
        # `namedtuple` has renamed a record's private fields, so they get their names back.
        if re.fullmatch(r"_[^\W_]\w*", str(field)) and not hasattr(kind, field):
            setattr(kind, field, getattr(kind, renamed))
            kind._fields = tuple(field if name == renamed else name for name in kind._fields)
    # Pickle would otherwise look for the class in that module, and not find it.
    kind.__reduce__ = lambda self: (_instance, (package, name, fields, tuple(self)))
    return kind


def _instance(package: str, name: str, fields: tuple[str, ...], parts: tuple) -> Any:
    return _namedtuple(package, name, fields)(*parts)


def _is_known_to_tensorflow(record: type) -> bool:
    """Tells whether TensorFlow can rebuild a record: by position, or by `__tf_unflatten__`."""
    fields = getattr(record, "__attrs_attrs__", None)
    if fields is None:
        return hasattr(record, "__tf_flatten__")
    return not any(field.kw_only for field in fields)


def _joined(path: str, key: Any) -> str:
    return f"{path}/{key}" if path else str(key)


def _kind_and_items(value: Any) -> tuple[str, Mapping]:
    """Returns what kind of container a value is, and its children by their keys."""
    if isinstance(value, Mapping):
        return _DICT, value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return _NAMED, dict(zip(value._fields, value))
    if isinstance(value, list | tuple):
        return _LIST if isinstance(value, list) else _TUPLE, dict(enumerate(value))
    is_spec_or_array = hasattr(value, "shape") and hasattr(value, "dtype")
    if is_spec_or_array or isinstance(value, type):
        return _LEAF, {}
    is_dataclass = dataclasses.is_dataclass(value)
    fields = dataclasses.fields(value) if is_dataclass else getattr(value, "__attrs_attrs__", None)
    if fields is None:
        return _LEAF, {}
    return _RECORD, {field.name: getattr(value, field.name) for field in fields}
