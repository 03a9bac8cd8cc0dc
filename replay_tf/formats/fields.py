"""Chooses which of a dataset's fields a buffer gets, under which paths and at which size."""

import functools
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, nearest
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.nests import Nest
from replay_tf.formats.columns import Source
from replay_tf.formats.images import Size, as_pixels, image_axis, resize_images, resized_spec
from replay_tf.formats.reader import Reader, by_path, is_under

Fields = Collection[str] | Mapping[str, str]

_STEP_TYPES = "step_type", "next_step_type"
_ALWAYS_KEPT = *_STEP_TYPES, "reward", "discount"
_IMAGE_MODES = "encoded", "decoded"
_MAX_SIDE = 1 << 14


class ChosenLeaves(NamedTuple):
    """The leaves that a buffer gets from a dataset.

    Attributes:
        spec: The buffer's spec.
        sources: Where each of its leaves comes from, by the leaf's path in the buffer.
        skipped: The reason, by the dataset's path, for leaving out each leaf that was wanted.
        has_images: Whether any of the leaves is an image.
    """

    spec: Any
    sources: dict[str, Source]
    skipped: dict[str, str]
    has_images: bool


class FieldChoice:
    """The arguments of `load_dataset` that shape a step, checked as far as they can be alone."""

    def __init__(self, fields: Fields | None, resize: Sequence[int] | None, images: str) -> None:
        if images not in _IMAGE_MODES:
            raise InvalidArgumentError(f"images must be one of {_IMAGE_MODES}; got {images!r}")
        self.size = None if resize is None else _checked_size(resize)
        self._old_by_new = None if fields is None else _checked_fields(fields)
        self._decodes = images == "decoded"

    @property
    def wants_everything(self) -> bool:
        return self._old_by_new is None

    def apply(self, reader: Reader) -> ChosenLeaves:
        """Returns the leaves to load, given the spec that the reader has now."""
        nest = Nest.of(reader.spec, [])
        specs = by_path(reader.spec)
        if self._old_by_new is None:
            wanted = [path for path in specs if path not in reader.optional]
            renamed: dict[str, str] = {}
            in_place = wanted
        else:
            _check_known(self._old_by_new.values(), nest)
            renamed = {new: old for new, old in self._old_by_new.items() if new != old}
            kept = [old for new, old in self._old_by_new.items() if new == old]
            kept += [one for one in _ALWAYS_KEPT if not any(is_under(new, one) for new in renamed)]
            in_place = [path for path in specs if is_under(path, *kept)]
            wanted = [path for path in specs if is_under(path, *kept, *renamed.values())]
        skipped = {path: specs[path] for path in wanted if isinstance(specs[path], str)}

        # This nest has the buffer's structure, and as each leaf a path in the dataset.
        old_paths = _pruned(nest, set(in_place) - skipped.keys())
        parts = {part.path: part for part in nest.descendants()}
        for new, old in renamed.items():
            loadable = set(parts[old].paths()) - skipped.keys()
            if loadable:
                old_paths = _inserted(old_paths, new.split("/"), _pruned(parts[old], loadable), new)

        sources = {}
        new_specs = []
        has_images = False
        for new, old in by_path(old_paths).items():
            axis = image_axis(specs[old], old in reader.images)
            has_images |= axis is not None
            sources[new], new_spec = self._source(old, specs[old], axis)
            new_specs.append(new_spec)
        return ChosenLeaves(Nest.of(old_paths, []).pack(new_specs), sources, skipped, has_images)

    def _source(self, path: str, spec: ArraySpec, axis: int | None) -> tuple[Source, ArraySpec]:
        """Returns how a leaf is read, and its spec then. An image has its height at `axis`."""
        if axis is not None and self.size and resized_spec(spec, axis, self.size) != spec:
            resize = functools.partial(resize_images, axis=axis, size=self.size)
            return Source(path, spec, resize), resized_spec(spec, axis, self.size)
        return Source(path, spec, as_pixels if self._decodes else None), spec


def without_images(reader: Reader) -> tuple[Nest, list[Source]]:
    """Returns the structure and the leaves of what `where` sees, which is all but the images."""
    sources = {
        path: Source(path, spec, functools.partial(np.asarray, dtype=spec.dtype))
        for path, spec in by_path(reader.spec).items()
        if isinstance(spec, ArraySpec) and image_axis(spec, path in reader.images) is None
    }
    paths: list[str] = []
    nest = Nest.of(_pruned(Nest.of(reader.spec, []), set(sources)), paths)
    return nest, [sources[path] for path in paths]


def _checked_size(resize: Sequence[int]) -> Size:
    if np.ndim(resize) != 1 or len(resize) != 2:
        raise InvalidArgumentError(f"resize must be (height, width); got {resize!r}")
    height, width = (limits.whole_number("each size in resize", n, 1, _MAX_SIDE) for n in resize)
    return height, width


def _checked_fields(fields: Fields) -> dict[str, str]:
    """Returns `fields` as a dict from each path in the buffer to its path in the dataset."""
    names = [fields] if isinstance(fields, str) else fields
    paths = [*names, *names.values()] if isinstance(names, Mapping) else names
    if not isinstance(paths, Collection) or not all(isinstance(path, str) for path in paths):
        raise InvalidArgumentError(
            f"fields must be a list of paths, or a dict from new path to old; got {fields!r}"
        )
    old_by_new = dict(names) if isinstance(names, Mapping) else {name: name for name in names}
    renamed = [new for new, old in old_by_new.items() if new != old]
    for new in renamed:
        if "" in new.split("/") or is_under(new, *_STEP_TYPES):
            raise InvalidArgumentError(f"fields cannot give {old_by_new[new]!r} the path {new!r}")
    for new, other in itertools.product(renamed, old_by_new):
        if new != other and (is_under(new, other) or is_under(other, new)):
            raise InvalidArgumentError(
                f"fields has both {new!r} and {other!r}, but no new path may lie inside another"
            )
    return old_by_new


def _check_known(names: Collection[str], nest: Nest) -> None:
    known = [part.path for part in nest.descendants()[1:]]
    for name in names:
        if name not in known:
            same_ending = [path for path in known if path.endswith(f"/{name}")]
            group = name.rpartition("/")[0]
            same_group = [path for path in known if path.startswith(f"{group}/")]
            raise InvalidArgumentError(
                f"fields names {name!r}, which the dataset lacks; "
                f"did you mean {nearest(name, same_ending or same_group or known)!r}?"
            )


def _pruned(nest: Nest, kept: set[str]) -> Any:
    """Rebuilds the nest with only the `kept` leaves, each of which is its own path.

    A dict loses the keys of what is dropped. In other containers () takes its place, so that the
    remaining leaves keep their paths.
    """
    if _is_dropped(nest, kept):
        return ()
    if nest.is_leaf:
        return nest.path
    parts = {key: _pruned(child, kept) for key, child in nest.children.items()}
    if issubclass(nest.container, dict):
        keys = nest.pack(nest.paths())  # Packing restores the dataset's order of the keys.
        return nest.container(
            (key, parts[key]) for key in keys if not _is_dropped(nest.children[key], kept)
        )
    return getattr(nest.container, "_make", nest.container)(parts.values())


def _is_dropped(nest: Nest, kept: set[str]) -> bool:
    """Returns whether the nest has leaves, and none of them is kept."""
    return bool(nest.paths()) and kept.isdisjoint(nest.paths())


def _inserted(node: Any, keys: list[str], part: Any, path: str) -> Any:
    """Returns `node` with `part` at the end of these keys, in new dicts where it has none."""
    if not keys:
        return part
    key, *rest = keys
    if key in getattr(node, "_fields", ()):
        return node._replace(**{key: _inserted(getattr(node, key), rest, part, path)})
    if node == ():
        node = {}
    if not isinstance(node, dict):
        choices = f", only {list(node._fields)}" if hasattr(node, "_fields") else ""
        raise InvalidArgumentError(
            f"fields has the new path {path!r}, but a step has no place for {key!r}{choices}"
        )
    node[key] = _inserted(node.get(key, ()), rest, part, path)
    return node
