"""Chooses which of a dataset's fields a buffer gets."""

from collections.abc import Mapping
from typing import Any

from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.reader import by_path, is_under

_ALWAYS_KEPT = "step_type", "next_step_type", "reward", "discount"


def chosen(spec: Any, fields: Any) -> tuple[Any, dict[str, str]]:
    """The buffer's spec, and why each wanted leaf that it lacks was skipped."""
    nest, leaves = Nest.of(spec, []), by_path(spec)
    if fields is not None:
        names = [*_checked(fields, nest), *_ALWAYS_KEPT]
        leaves = {
            path: leaf
            for path, leaf in leaves.items()
            if any(is_under(path, name) for name in names)
        }
    skipped = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, str)}
    return _pruned(nest, {path: leaves[path] for path in leaves.keys() - skipped}), skipped


def _checked(fields: Any, nest: Nest) -> list[str]:
    names = [fields] if isinstance(fields, str) else fields
    is_list = isinstance(names, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"fields must be a list of paths; got {fields!r}")
    known = [part.path for part in nest.descendants()[1:]]
    for name in names:
        if name not in known:
            inner = [path for path in known if path.endswith(f"/{name}")]
            raise InvalidArgumentError(
                f"fields names {name!r}, which the dataset lacks; "
                f"did you mean {nearest(name, inner or known)!r}?"
            )
    return list(names)


def _pruned(nest: Nest, kept: Mapping[str, Any]) -> Any:
    """A dict loses the keys of what has gone. Elsewhere () holds its place, so paths stay."""
    if _is_gone(nest, kept):
        return ()
    if nest.is_leaf:
        return kept[nest.path]
    parts = {key: _pruned(child, kept) for key, child in nest.children.items()}
    if issubclass(nest.container, dict):
        keys = nest.pack(nest.paths())  # In the order that they were given.
        return nest.container(
            (key, parts[key]) for key in keys if not _is_gone(nest.children[key], kept)
        )
    return getattr(nest.container, "_make", nest.container)(parts.values())


def _is_gone(nest: Nest, kept: Mapping[str, Any]) -> bool:
    paths = nest.paths()
    return bool(paths) and kept.keys().isdisjoint(paths)
