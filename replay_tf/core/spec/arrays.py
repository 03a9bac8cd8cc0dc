"""The shape and dtype of one leaf, and which values may be stored under it."""

import contextlib
import dataclasses
import math
import operator
from typing import Any

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec.nests import named

_BFLOAT16, _STRING = "bfloat16", "string"
_STRING_KINDS = "OSUT"


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """The shape and dtype of one array, for programs that have no spec class of their own.

    Every dtype for strings becomes `object`, and its arrays hold `bytes`.
    """

    shape: tuple[int, ...]
    dtype: Any

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _known_shape(self.shape))
        object.__setattr__(self, "dtype", _known_dtype(self.dtype))

    @property
    def is_string(self) -> bool:
        return self.dtype.hasobject

    @property
    def dtype_name(self) -> str:
        return _STRING if self.is_string else self.dtype.name

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_dict(self) -> list:
        """The spec as JSON."""
        return [list(self.shape), self.dtype_name]

    @classmethod
    def from_dict(cls, description: list) -> "ArraySpec":
        return cls(tuple(description[0]), str(description[1]))

    def __str__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


def spec_of(path: str, leaf: Any) -> ArraySpec:
    """Reads anything with a shape and a dtype, such as a `TensorSpec`."""
    where = f"data_spec's field '{path}'" if path else "data_spec"
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise InvalidArgumentError(f"{where} must be an ArraySpec or a TensorSpec; got {leaf!r}")
    try:
        return ArraySpec(leaf.shape, leaf.dtype)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{where}: {error}") from None


def numeric_spec(shape: Any, dtype: Any) -> ArraySpec:
    """For arrays that are taken as their bytes."""
    if (spec := ArraySpec(shape, dtype)).is_string:
        raise InvalidArgumentError(f"a frame's dtype must be numeric or bool; got {dtype!r}")
    return spec


def blank(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Zeros, or empty strings."""
    return np.full(shape, b"", object) if np.dtype(dtype).hasobject else np.zeros(shape, dtype)


def is_float(dtype: np.dtype) -> bool:
    return dtype.kind == "f" or dtype.name == _BFLOAT16


def check_shape(path: str, spec: ArraySpec, shape: tuple[int, ...], count: int) -> None:
    batched = (count, *spec.shape)
    if shape != batched and not (count == 1 and shape == spec.shape):
        expected = f"{spec.shape} or {batched}" if count == 1 else f"{batched}"
        hint = ""
        if spec.shape in (shape, shape[1:]):
            hint = f" (this call takes one step for each of {count} stream{'s' * (count > 1)})"
        raise InvalidStepError(f"{named(path)} must have shape {expected}; got {shape}{hint}")


def conformed(path: str, spec: ArraySpec, value: Any, count: int, is_image: bool) -> np.ndarray:
    """`value` as `count` arrays of the spec."""
    array = as_values(path, spec, value)
    check_shape(path, spec, array.shape, count)
    return cast_to(path, spec, array, is_image)


def as_values(path: str, spec: ArraySpec, value: Any) -> np.ndarray:
    try:
        array = as_array(value, spec.is_string)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise InvalidStepError(f"{named(path)} must be an array of {spec}: {error}") from None
    if spec.is_string:
        fits = array.dtype.kind in _STRING_KINDS or not array.size
    else:
        fits = array.dtype.kind in "biufc" or is_float(array.dtype)
    if not fits:
        got = f"an array of {array.dtype}" if array.ndim else f"{value!r:.80}"
        raise InvalidStepError(f"{named(path)} must be an array of {spec}; got {got}")
    return array


def cast_to(path: str, spec: ArraySpec, array: np.ndarray, is_image: bool) -> np.ndarray:
    """Only a float's precision may be lost on the way to the spec's dtype."""
    if spec.is_string:
        return _as_strings(path, array)
    if array.dtype == spec.dtype:
        return array
    rounds = is_float(spec.dtype) or spec.dtype.kind == "c"
    is_fraction = is_float(array.dtype) and is_image and not rounds
    if is_fraction or array.dtype.kind == "c" and spec.dtype.kind != "c":
        raise InvalidStepError(
            f"{named(path)} must have dtype {spec.dtype}; got {array.dtype}. "
            "Convert it yourself, or change the spec."
        )
    with np.errstate(all="ignore"):
        cast = array.astype(spec.dtype)
    changed = np.isfinite(array) & ~np.isfinite(cast) if rounds else cast != array
    if np.count_nonzero(changed):
        raise InvalidStepError(
            f"{named(path)} must have dtype {spec.dtype}; got {array.dtype} with the value "
            f"{array[changed].flat[0]}, which {spec.dtype} cannot hold"
        )
    return cast


def stretched(spec: ArraySpec, value: Any, count: int, broadcasts: bool) -> Any:
    """`value` in the shape of `count` arrays of the spec, if it can mean only that. Else as it is.

    Axes of length 1 may come and go, and one number serves every stream. With `broadcasts`, a batch
    of one may also be repeated along the spec's axes.
    """
    batched = (count, *spec.shape)
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        array = as_array(value, spec.is_string)
        if array.squeeze().shape == tuple(size for size in batched if size != 1):
            return array.reshape(batched)
        if array.shape == spec.shape == ():
            return np.broadcast_to(array, batched)
        if broadcasts and array.shape[:1] == (1,):
            return np.broadcast_to(array, (1,) * array.ndim + batched).reshape(batched)
    return value


def as_array(value: Any, of_strings: bool = False) -> np.ndarray:
    # NumPy cannot convert a bfloat16 tensor of rank 0 itself.
    is_scalar_tensor = hasattr(value, "numpy") and getattr(value, "ndim", None) == 0
    value = value.numpy() if is_scalar_tensor else value
    if of_strings and not isinstance(value, np.ndarray):
        # As objects: NumPy's own strings would drop trailing zeros.
        return np.asarray(_plain(value), object)
    return np.asarray(value)


def _plain(value: Any) -> Any:
    """NumPy would take a buffer for its numbers, and a tensor in a list for one of its strings."""
    if isinstance(value, list | tuple):
        return value if {bytes, str}.issuperset(map(type, value)) else [*map(_plain, value)]
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value.numpy() if hasattr(value, "numpy") else value


def _as_strings(path: str, array: np.ndarray) -> np.ndarray:
    strings = array.ravel().tolist()
    if array.dtype.hasobject and {bytes}.issuperset(map(type, strings)):
        return array.astype(object, copy=False)
    encoded = (_as_bytes(path, one) for one in strings)
    return np.fromiter(encoded, object, len(strings)).reshape(array.shape)


def _as_bytes(path: str, value: Any) -> bytes:
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value.item()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(memoryview(value))  # NumPy's own subclass would drop trailing zeros.
    if not isinstance(value, str):
        raise InvalidStepError(f"{named(path)} must hold bytes or str; got {value!r:.80}")
    try:
        return value.encode()
    except UnicodeEncodeError as error:
        raise InvalidStepError(f"{named(path)} has text that is not Unicode: {error}") from None


def _known_shape(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, [shape] if isinstance(shape, int) else shape))
    except (TypeError, ValueError):
        sizes = (-1,)
    if any(size < 0 for size in sizes):
        raise InvalidArgumentError(f"every size in a shape must be known; got {shape}")
    if len(sizes) > limits.MAX_RANK or any(size > limits.MAX_ADD_BYTES for size in sizes):
        raise InvalidArgumentError(
            f"the limit for a shape is {limits.MAX_RANK} axes of {limits.MAX_ADD_BYTES:,}; "
            f"got {sizes}"
        )
    return sizes


def _known_dtype(dtype: Any) -> np.dtype:
    if isinstance(dtype, str) and dtype == _BFLOAT16:
        import ml_dtypes  # Comes with TensorFlow.

        dtype = ml_dtypes.bfloat16
    try:
        given = getattr(dtype, "as_numpy_dtype", dtype)
        plain = np.dtype(object if isinstance(given, str) and given == _STRING else given)
    except (TypeError, ValueError, KeyError, SyntaxError):
        given, plain = None, np.dtype(np.void)
    # To NumPy, any class that it does not know means `object`.
    is_other_class = isinstance(given, type) and given not in (object, np.object_)
    if plain.kind in _STRING_KINDS and not (plain.kind == "O" and is_other_class):
        return np.dtype(object)
    is_number = (plain.kind in "biu" or is_float(plain)) and plain.itemsize <= 8
    if dtype is None or not (is_number or plain.kind == "c" and plain.itemsize <= 16):
        raise InvalidArgumentError(f"a dtype must be numeric, bool or a string; got {dtype!r}")
    return plain if plain.isnative else plain.newbyteorder()
