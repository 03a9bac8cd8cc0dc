"""Checks an environment's values, and arranges them as the leaves of steps."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from replay_tf.collect.types import Preprocessor
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec.arrays import blank, conformed
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.trajectories import Trajectory
from replay_tf.core.steps.rows import FIRST, LAST, MID

Leaves = list[np.ndarray]  # One field's value in several steps. Each leaf is [count, ...].


class StepFormat:
    """A converter from the values of `count` environments to the leaves of as many steps.

    Attributes:
        constants: The leaves in which every step has one step type or discount, by field and
            value. They are made once, since every step needs them.
    """

    def __init__(
        self, layout: Layout, count: int, user: str, **preprocessors: Preprocessor | None
    ) -> None:
        """Checks the spec and the preprocessors, which are named by their fields."""
        layout.require(user, *(field for field in Trajectory._fields if field != "policy_info"))
        self.count = count
        self.history = layout.history
        self.nests = layout.nest.children
        self._layout = layout
        self._preprocessors = preprocessors
        self._leaves = {field: layout.under(field) for field in self.nests}
        for field, leaves in self._leaves.items():
            if leaves and field not in Trajectory._fields:
                raise InvalidArgumentError(
                    f"{user} has no values for data_spec's field {field!r}; move it into "
                    "'policy_info', and pass that to step"
                )
        for field, given in preprocessors.items():
            if given is not None and not callable(given):
                raise InvalidArgumentError(f"preprocess_{field} must be a function; got {given!r}")
        step_types = FIRST, MID, LAST
        values = {"step_type": step_types, "next_step_type": step_types, "discount": (0, 1)}
        self.constants = {
            field: {value: self.filled(field, value) for value in values[field]} for field in values
        }
        # A boundary step has zeros in its other fields, and so FIRST as its next step type.
        self._boundary = {field: self.zeros(field) for field in self.nests}
        self._boundary.update(
            step_type=self.constants["step_type"][LAST], discount=self.constants["discount"][1]
        )

    def leaves(self, **fields: Leaves) -> Leaves:
        """Returns the leaves of whole steps. Fields that are left out are a boundary step's."""
        return [leaf for field, own in self._boundary.items() for leaf in fields.get(field, own)]

    def zeros(self, field: str) -> Leaves:
        specs = (leaf.spec for leaf in self._leaves[field])
        return [blank((self.count, *spec.shape), spec.dtype) for spec in specs]

    def filled(self, field: str, numbers: int | np.ndarray) -> Leaves:
        """Returns a field's leaves, with each step's one number in all of that step's places."""
        arrays = self.zeros(field)
        for array in arrays:
            array.T[...] = numbers
        return arrays

    def preprocessed(self, field: str, value: object) -> object:
        """Returns one environment's observation or reward, as the user's function changes it."""
        preprocess = self._preprocessors[field]
        return preprocess(value) if preprocess else value

    def checked(self, field: str, value: object, count: int | None = None) -> Leaves:
        """Returns a value's leaves as the spec wants them. They may be the caller's own arrays."""
        count = count or self.count
        arrays = self.nests[field].flatten(value)
        for number, (leaf, array) in enumerate(zip(self._leaves[field], arrays)):
            shape = (count, *leaf.spec.shape)
            if leaf.spec.is_string or not (
                type(array) is np.ndarray
                and array.dtype is leaf.spec.dtype
                and array.shape == shape
            ):
                array = conformed(leaf.path, leaf.spec, array, count, leaf.is_image)
                self._layout.check_lengths(leaf, array)
                arrays[number] = array.reshape(shape)
        return arrays

    def policy_info(self, value: object) -> Leaves:
        """Returns the checked leaves of `policy_info=`, which is given just if the spec has one."""
        if value is None:
            if self._leaves.get("policy_info"):
                raise InvalidStepError(
                    "data_spec has the field 'policy_info', so step needs policy_info=; pass it, "
                    "or take the field out of the spec"
                )
            return []
        if "policy_info" not in self.nests:
            raise InvalidStepError("policy_info= was given, but data_spec has no such field")
        return self.checked("policy_info", value)


class VectorFormat(StepFormat):
    """A `StepFormat` that can take a vector's batches apart, as the preprocessors need."""

    def observations(self, batch: object, space: object) -> Leaves:
        if self._preprocessors["observation"] is None:
            return self.checked("observation", batch)
        members = self.unbatched("observations", batch, space)
        return self.batched("observation", members, range(self.count))

    def rewards(self, batch: Any, environments: np.ndarray) -> Leaves:
        """Returns the rewards' leaves. Only those of `environments` need be right."""
        if self._preprocessors["reward"] is None:
            return self.checked("reward", batch)
        self.check_count("rewards", batch)
        return self.batched("reward", batch, environments)

    def flags(self, name: str, value: object) -> np.ndarray:
        """Returns a bool for each environment, from bools or from zeros and ones."""
        flags = np.asarray(value)
        kind = flags.dtype.kind
        are_flags = kind == "b" or (kind in "iuf" and ((flags == 0) | (flags == 1)).all())
        if flags.shape != (self.count,) or not are_flags:
            raise InvalidStepError(
                f"{name} must be a bool for each of {self.count} environment(s); got {value!r:.80}"
            )
        return flags.astype(bool, copy=False)

    def check_count(self, name: str, values: object) -> None:
        count = operator.length_hint(values, 0)
        if count != self.count:
            raise InvalidStepError(f"{name} must be for {self.count} environment(s); got {count}")

    def unbatched(self, name: str, batch: object, space: object) -> list:
        try:
            members = _split(space, batch)
        except (TypeError, LookupError, ValueError) as error:
            raise InvalidStepError(f"{name} must be a batch of {space}: {error!r}") from None
        self.check_count(name, members)
        return members

    def batched(self, field: str, values: list, environments: Iterable[int]) -> Leaves:
        """Returns the preprocessed values of some environments, with zeros for the others."""
        arrays = self.zeros(field)
        for number in environments:
            own = self.checked(field, self.preprocessed(field, values[number]), count=1)
            for array, leaf in zip(arrays, own):
                array[number] = leaf[0]
        return arrays


def are_same(old: Iterable[np.ndarray], new: Iterable[np.ndarray]) -> bool:
    """Compares leaves by their bits, so that a NaN is its own equal."""
    return all(
        np.array_equal(one, other) if one.dtype.hasobject else one.tobytes() == other.tobytes()
        for one, other in zip(old, new)
    )


def _split(space: object, batch: Any) -> list:
    """Returns each environment's member of `space`, which may be Gym's as well as Gymnasium's."""
    parts = getattr(space, "spaces", None)
    if isinstance(parts, Mapping):
        columns = [_split(part, batch[key]) for key, part in parts.items()]
        return [dict(zip(parts, row)) for row in zip(*columns, strict=True)]
    if isinstance(parts, tuple) and type(space).__name__ != "OneOf":
        columns = [_split(part, own) for part, own in zip(parts, batch, strict=True)]
        return list(zip(*columns, strict=True))
    return list(batch)
