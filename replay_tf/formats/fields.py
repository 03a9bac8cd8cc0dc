"""Chooses which of a dataset's fields a buffer gets."""

from collections.abc import Collection
from typing import Any

from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.images import image_axis
from replay_tf.formats.reader import Reader, by_path, is_under

_ALWAYS_KEPT = "step_type", "next_step_type", "reward", "discount"


def select_fields(spec: Any, fields: Collection[str] | None) -> tuple[Any, dict[str, str]]:
    """Narrows a reader's spec to a buffer's. It also returns why each wanted leaf was skipped."""
    nest = Nest.of(spec, [])
    leaves = by_path(spec)
    if fields is not None:
        wanted = [*_checked_fields(fields, nest), *_ALWAYS_KEPT]
        leaves = {path: leaf for path, leaf in leaves.items() if is_under(path, *wanted)}
    skipped = {path: leaf for path, leaf in leaves.items() if isinstance(leaf, str)}
    kept = {path: leaf for path, leaf in leaves.items() if path not in skipped}
    return _pruned(nest, kept), skipped


def without_images(reader: Reader) -> tuple[Nest, list[ArraySpec]]:
    """Returns the structure and the specs of what `where` sees: each leaf that is no image."""
    kept = {
        path: spec
        for path, spec in by_path(reader.spec).items()
        if isinstance(spec, ArraySpec) and image_axis(spec, path in reader.images) is None
    }
    specs: list[ArraySpec] = []
    return Nest.of(_pruned(Nest.of(reader.spec, []), kept), specs), specs


def _checked_fields(fields: Collection[str], nest: Nest) -> Collection[str]:
    names = [fields] if isinstance(fields, str) else fields
    is_list = isinstance(names, list | tuple | set | frozenset)
    if not is_list or not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"fields must be a list of paths; got {fields!r}")
    known = [part.path for part in nest.descendants()[1:]]
    for name in names:
        if name not in known:
            same_ending = [path for path in known if path.endswith(f"/{name}")]
            raise InvalidArgumentError(
                f"fields names {name!r}, which the dataset lacks; "
                f"did you mean {nearest(name, same_ending or known)!r}?"
            )
    return names


def _pruned(nest: Nest, kept: dict[str, Any]) -> Any:
    """Rebuilds the nest with only the `kept` leaves.

    A dict loses the keys of what is dropped. In other containers () takes its place, so that the
    remaining leaves keep their paths.
    """
    if _is_dropped(nest, kept):
        return ()
    if nest.is_leaf:
        return kept[nest.path]
    parts = {key: _pruned(child, kept) for key, child in nest.children.items()}
    if issubclass(nest.container, dict):
        keys = nest.pack(nest.paths())  # Packing restores the dataset's order of the keys.
        return nest.container(
            (key, parts[key]) for key in keys if not _is_dropped(nest.children[key], kept)
        )
    return getattr(nest.container, "_make", nest.container)(parts.values())


def _is_dropped(nest: Nest, kept: dict[str, Any]) -> bool:
    """Returns whether the nest has leaves, and none of them is kept."""
    return bool(nest.paths()) and kept.keys().isdisjoint(nest.paths())
