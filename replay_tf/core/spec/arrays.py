"""The shape and dtype of one leaf, and the checks of the values that are stored under it.

Each check takes the leaf's `path`, which is only for its error message.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.spec.nests import named
from replay_tf.core.spec.types import TensorFlowDType

_BFLOAT16, _STRING = "bfloat16", "string"
_STRING_KINDS = "OSUT"


@dataclasses.dataclass(frozen=True, init=False)
class ArraySpec:
    """The shape and dtype of one array, for programs that have no spec class of their own.

    It is immutable, and equal specs compare and hash alike.

    Args:
        shape: The size of each axis, or one integer for a vector. Every size must be known, and
            there may be up to 16 axes.
        dtype: A NumPy or TensorFlow dtype, or its name. It may be bool, an integer or a float of
            up to 64 bits, bfloat16, complex64 or complex128. Every dtype for strings, such as
            `str`, `bytes` or `"string"`, becomes `object`, and its arrays hold `bytes`.

    Attributes:
        shape: The sizes, as a tuple of integers.
        dtype: The NumPy dtype, in this machine's byte order.

    Raises:
        InvalidArgumentError: If a size is unknown, the shape is too large, or the dtype is none
            of those.

    Example:
        >>> spec = replay_tf.ArraySpec((84, 84, 4), np.uint8)
        >>> print(spec, spec.nbytes)
        uint8[84, 84, 4] 28224
    """

    shape: tuple[int, ...]
    dtype: np.dtype

    def __init__(
        self, shape: int | Iterable[SupportsIndex], dtype: DTypeLike | TensorFlowDType
    ) -> None:
        object.__setattr__(self, "shape", _checked_shape(shape))
        object.__setattr__(self, "dtype", _checked_dtype(dtype))

    @property
    def is_string(self) -> bool:
        """Whether the array holds strings."""
        return self.dtype.hasobject

    @property
    def dtype_name(self) -> str:
        """NumPy's name for the dtype, or "string"."""
        return _STRING if self.is_string else self.dtype.name

    @property
    def nbytes(self) -> int:
        """The size of one array in bytes, in which a string counts as a pointer."""
        return math.prod(self.shape) * self.dtype.itemsize

    def to_dict(self) -> list:
        """Describes the spec for JSON.

        Returns:
            A list of the shape and the dtype's name.
        """
        return [list(self.shape), self.dtype_name]

    @classmethod
    def from_dict(cls, description: list) -> ArraySpec:
        """Reads a spec from JSON.

        Args:
            description: What `to_dict` returned.

        Returns:
            The spec that it describes.
        """
        return cls(tuple(description[0]), str(description[1]))

    def __str__(self) -> str:
        return f"{self.dtype_name}{list(self.shape)}"


def spec_of(path: str, leaf: object) -> ArraySpec:
    """Returns the spec of anything with a shape and a dtype, such as a `TensorSpec`."""
    where = f"data_spec's field '{path}'" if path else "data_spec"
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise InvalidArgumentError(f"{where} must be an ArraySpec or a TensorSpec; got {leaf!r}")
    try:
        return ArraySpec(leaf.shape, leaf.dtype)
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{where}: {error}") from None


def numeric_spec(shape: Iterable[int], dtype: DTypeLike) -> ArraySpec:
    """Returns the spec of a frame that is stored as its bytes, and so cannot hold strings."""
    spec = ArraySpec(shape, dtype)
    if spec.is_string:
        raise InvalidArgumentError(f"a frame's dtype must be numeric or bool; got {dtype!r}")
    return spec


def blank(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Returns an array of zeros, or of empty strings."""
    return np.full(shape, b"", object) if np.dtype(dtype).hasobject else np.zeros(shape, dtype)


def is_float(dtype: np.dtype) -> bool:
    """Tells whether a dtype is a real float, as bfloat16 is too."""
    return dtype.kind == "f" or dtype.name == _BFLOAT16


def conformed(
    path: str, spec: ArraySpec, value: ArrayLike, count: int, is_image: bool
) -> np.ndarray:
    """Checks that a value is `count` arrays of the spec, and returns it in the spec's dtype."""
    array = as_values(path, spec, value)
    batched = (count, *spec.shape)
    if array.shape == batched or (count == 1 and array.shape == spec.shape):
        return cast_to(path, spec, array, is_image)
    expected = f"{spec.shape} or {batched}" if count == 1 else f"{batched}"
    message = f"{named(path)} must have shape {expected}; got {array.shape}"
    if spec.shape in (array.shape, array.shape[1:]):
        message += (
            f" (this call takes one step for each of {count} stream{'s' if count > 1 else ''})"
        )
    raise InvalidStepError(message)


def as_values(path: str, spec: ArraySpec, value: ArrayLike) -> np.ndarray:
    """Returns a value as an array of any shape, which holds numbers or strings as the spec does."""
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
    """Returns an array in the spec's dtype, and raises if more than precision would be lost."""
    if spec.is_string:
        return _as_strings(path, array)
    if array.dtype == spec.dtype:
        return array
    may_round = is_float(spec.dtype) or spec.dtype.kind == "c"
    # Floats for an image of integers are most likely scaled to 1, even where all are whole.
    may_be_scaled = is_float(array.dtype) and is_image and not may_round
    if may_be_scaled or (array.dtype.kind == "c" and spec.dtype.kind != "c"):
        raise InvalidStepError(
            f"{named(path)} must have dtype {spec.dtype}; got {array.dtype}. "
            "Convert it yourself, or change the spec."
        )
    with np.errstate(all="ignore"):
        cast = array.astype(spec.dtype)
    is_lost = np.isfinite(array) & ~np.isfinite(cast) if may_round else cast != array
    if np.count_nonzero(is_lost):
        raise InvalidStepError(
            f"{named(path)} must have dtype {spec.dtype}; got {array.dtype} with the value "
            f"{array[is_lost].flat[0]}, which {spec.dtype} cannot hold"
        )
    return cast


def stretched(spec: ArraySpec, value: ArrayLike, count: int, broadcasts: bool) -> ArrayLike:
    """Reshapes a value to `count` arrays of the spec if it can mean only that, or returns it."""
    batched = (count, *spec.shape)
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        array = as_array(value, spec.is_string)
        if array.squeeze().shape == tuple(size for size in batched if size != 1):
            return array.reshape(batched)  # Axes of length 1 may come and go.
        if array.shape == spec.shape == ():
            return np.broadcast_to(array, batched)  # One number serves every stream.
        if broadcasts and array.shape[:1] == (1,):
            # A batch of one is repeated along the spec's axes too.
            return np.broadcast_to(array, (1,) * array.ndim + batched).reshape(batched)
    return value


def as_array(value: ArrayLike, of_strings: bool = False) -> np.ndarray:
    """Converts a value as `np.asarray` does, but takes any tensor, and keeps strings whole."""
    # NumPy cannot convert a bfloat16 tensor of rank 0 itself.
    if hasattr(value, "numpy") and getattr(value, "ndim", None) == 0:
        value = value.numpy()
    if of_strings and not isinstance(value, np.ndarray):
        # NumPy's own string dtypes would drop trailing zeros.
        return np.asarray(_unwrapped(value), object)
    return np.asarray(value)


def _unwrapped(value: object) -> object:
    """Turns the buffers and tensors among strings into bytes, which NumPy would misread."""
    if isinstance(value, list | tuple):
        is_plain = {bytes, str}.issuperset(map(type, value))
        return value if is_plain else [_unwrapped(item) for item in value]
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    return value.numpy() if hasattr(value, "numpy") else value


def _as_strings(path: str, array: np.ndarray) -> np.ndarray:
    strings = array.ravel().tolist()
    if array.dtype.hasobject and {bytes}.issuperset(map(type, strings)):
        return array.astype(object, copy=False)
    encoded = (_as_bytes(path, one) for one in strings)
    return np.fromiter(encoded, object, len(strings)).reshape(array.shape)


def _as_bytes(path: str, value: object) -> bytes:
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


def _checked_shape(shape: int | Iterable[SupportsIndex]) -> tuple[int, ...]:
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


def _checked_dtype(dtype: DTypeLike | TensorFlowDType) -> np.dtype:
    if isinstance(dtype, str) and dtype == _BFLOAT16:
        import ml_dtypes  # It comes with TensorFlow.

        return np.dtype(ml_dtypes.bfloat16)
    with contextlib.suppress(TypeError, ValueError, KeyError, SyntaxError):  # It is no dtype.
        given: Any = getattr(dtype, "as_numpy_dtype", dtype)
        found = np.dtype(object if isinstance(given, str) and given == _STRING else given)
        # NumPy takes any class that it does not know for `object`.
        is_other_class = isinstance(given, type) and given not in (object, np.object_)
        if found.kind in _STRING_KINDS and not (found.kind == "O" and is_other_class):
            return np.dtype(object)
        is_real = (found.kind in "biu" or is_float(found)) and found.itemsize <= 8
        if dtype is not None and (is_real or (found.kind == "c" and found.itemsize <= 16)):
            return found if found.isnative else found.newbyteorder()
    raise InvalidArgumentError(f"a dtype must be numeric, bool or a string; got {dtype!r}")
