"""The types of the nests that users pass and get."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Protocol, TypeAlias

from numpy.typing import ArrayLike


class Spec(Protocol):
    """The shape and dtype of one array, such as an `ArraySpec` or a `tf.TensorSpec`."""

    @property
    def shape(self) -> object: ...

    @property
    def dtype(self) -> object: ...


class TensorFlowDType(Protocol):
    """A `tf.DType`, which is named without importing TensorFlow."""

    @property
    def as_numpy_dtype(self) -> type: ...


class Dataclass(Protocol):
    """An instance of a dataclass."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


class AttrsClass(Protocol):
    """An instance of an attrs class."""

    __attrs_attrs__: ClassVar[Any]


# Mappings are typed by their values alone: their keys are all strings, or all integers.
NestedSpec: TypeAlias = (
    Spec | Mapping[Any, "NestedSpec"] | Sequence["NestedSpec"] | Dataclass | AttrsClass
)
# Its leaves are arrays, tensors, numbers or strings.
NestedArray: TypeAlias = (
    ArrayLike | Mapping[Any, "NestedArray"] | Sequence["NestedArray"] | Dataclass | AttrsClass
)
# What a buffer returns in the structure of its data spec, which only the running program knows.
# A narrower type would make a checker refuse `steps.observation` or `steps["image"]`.
Steps: TypeAlias = Any
