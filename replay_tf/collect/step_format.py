"""What the Gymnasium writers share: from an environment's values to the leaves of steps."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec.arrays import blank, conformed
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.trajectories import Trajectory

Preprocessor = Callable[[Any], Any]


def check_preprocessors(observation: Any, reward: Any) -> None:
    for name, given in (("observation", observation), ("reward", reward)):
        if given is not None and not callable(given):
            raise InvalidArgumentError(f"preprocess_{name} must be a function; got {given!r}")


def are_same(old: Iterable[np.ndarray], new: Iterable[np.ndarray]) -> bool:
    """Compares leaves by their bits, so that a NaN is its own equal."""
    return all(
        np.array_equal(one, other) if one.dtype.hasobject else one.tobytes() == other.tobytes()
        for one, other in zip(old, new)
    )


class StepFormat:
    """For `count` steps at a time. A field's value here is a list of leaves, each [count, ...]."""

    def __init__(self, layout: Layout, count: int, user: str) -> None:
        layout.require(user, *(field for field in Trajectory._fields if field != "policy_info"))
        self.count, self.history = count, layout.history
        self._layout, self._nests = layout, layout.nest.children
        self.observed = self._nests["observation"]
        self._leaves = {field: layout.under(field) for field in self._nests}
        self._blank = {field: self.zeros(field) for field in self._nests}
        for field, leaves in self._leaves.items():
            if leaves and field not in Trajectory._fields:
                raise InvalidArgumentError(
                    f"{user} has no values for data_spec's field {field!r}; move it into "
                    "'policy_info', and pass that to step"
                )

    def zeros(self, field: str) -> list[np.ndarray]:
        specs = (leaf.spec for leaf in self._leaves[field])
        return [blank((self.count, *spec.shape), spec.dtype) for spec in specs]

    def flat(self, field: str, value: Any) -> list:
        """Left for the add to check."""
        return self._nests[field].flatten(value)

    def checked(self, field: str, value: Any, count: int | None = None) -> list[np.ndarray]:
        """They may be the caller's own arrays."""
        count, arrays = count or self.count, self.flat(field, value)
        for number, (leaf, one) in enumerate(zip(self._leaves[field], arrays)):
            shape = (count, *leaf.spec.shape)
            if leaf.spec.is_string or not (
                type(one) is np.ndarray and one.dtype is leaf.spec.dtype and one.shape == shape
            ):
                one = conformed(leaf.path, leaf.spec, one, count, leaf.is_image)
                self._layout.check_lengths(leaf, one)
                arrays[number] = one.reshape(shape)
        return arrays

    def spread(self, field: str, numbers: Any) -> list[np.ndarray]:
        """Each step's one number, in every place of the field."""
        arrays = self.zeros(field)
        for array in arrays:
            array.T[...] = numbers
        return arrays

    def policy_info(self, value: Any) -> dict[str, list[np.ndarray]]:
        """As an argument for `leaves`."""
        if value is None:
            if self._leaves.get("policy_info"):
                raise InvalidStepError(
                    "data_spec has the field 'policy_info', so step needs policy_info=; pass it, "
                    "or take the field out of the spec"
                )
            return {}
        if "policy_info" not in self._nests:
            raise InvalidStepError("policy_info= was given, but data_spec has no such field")
        return {"policy_info": self.checked("policy_info", value)}

    def leaves(self, **fields: list[np.ndarray]) -> list[np.ndarray]:
        """Of whole steps. The fields that a boundary step has no values for are zeros."""
        return [leaf for field, blank in self._blank.items() for leaf in fields.get(field, blank)]
