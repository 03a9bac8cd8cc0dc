"""The part of TensorFlow's C interface that it takes to define an op, from Python and kernels."""

import ctypes
import functools
from collections.abc import Sequence
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from types import ModuleType

import tensorflow as tf
from llvmlite import binding
from numba import types

from replay_tf.core.jit.decorators import Kernel
from replay_tf.core.tensorflow_libraries import library_with

_POINTER = c_void_p
# The types of each function's result and then of its arguments, by its name without "TF_".
_SIGNATURES: dict[str, tuple] = {
    "NewStatus": (_POINTER,),
    "DeleteStatus": (None, _POINTER),
    "SetStatus": (None, _POINTER, c_int, c_char_p),
    "GetCode": (c_int, _POINTER),
    "GetInput": (None, _POINTER, c_int, _POINTER, _POINTER),
    "AllocateOutput": (_POINTER, _POINTER, c_int, c_int, _POINTER, c_int, c_size_t, _POINTER),
    "SetOutput": (None, _POINTER, c_int, _POINTER, _POINTER),
    "OpKernelContext_Failure": (None, _POINTER, _POINTER),
    "NewTensor": (_POINTER, c_int, _POINTER, c_int, _POINTER, c_size_t, _POINTER, _POINTER),
    "DeleteTensor": (None, _POINTER),
    "TensorData": (_POINTER, _POINTER),
    "TensorElementCount": (c_int64, _POINTER),
    "NumDims": (c_int, _POINTER),
    "Dim": (c_int64, _POINTER, c_int),
    "StringCopy": (None, _POINTER, _POINTER, c_size_t),
    "NewOpDefinitionBuilder": (_POINTER, c_char_p),
    "OpDefinitionBuilderAddInput": (None, _POINTER, c_char_p),
    "OpDefinitionBuilderAddOutput": (None, _POINTER, c_char_p),
    "OpDefinitionBuilderAddAttr": (None, _POINTER, c_char_p),
    "OpDefinitionBuilderSetIsStateful": (None, _POINTER, c_bool),
    "OpDefinitionBuilderSetShapeInferenceFunction": (None, _POINTER, _POINTER),
    "ShapeInferenceContextSetUnknownShape": (None, _POINTER, _POINTER),
    "RegisterOpDefinition": (None, _POINTER, _POINTER),
    "NewKernelBuilder": (_POINTER, c_char_p, c_char_p, _POINTER, _POINTER, _POINTER),
    "RegisterKernelBuilder": (None, c_char_p, _POINTER, _POINTER),
}
STRING_BYTES = 24  # The size of a TF_TString.


@functools.cache
def _functions() -> dict[str, Kernel]:
    """Finds as many of the functions as there are, and tells the kernels' linker of them."""
    found: dict[str, Kernel] = {}
    for name, (result, *arguments) in _SIGNATURES.items():
        if library := library_with(f"TF_{name}"):
            found[name] = function = library[f"TF_{name}"]
            function.restype = result
            function.argtypes = arguments
            binding.add_symbol(f"replay_tf_TF_{name}", ctypes.cast(function, c_void_p).value)
    return found


def is_available() -> bool:
    """Tells whether this TensorFlow has the whole interface where its wheels are known to."""
    return len(_functions()) == len(_SIGNATURES)


def call(name: str, *arguments: int | bytes | None) -> int:
    """Calls the function TF_`name` from Python."""
    return _functions()[name](*arguments)


def _for_kernels(name: str) -> types.ExternalFunction:
    kinds: dict[type | None, types.Type] = {None: types.void, c_int: types.intc}
    result, *arguments = (kinds.get(kind, types.int64) for kind in _SIGNATURES[name])
    return types.ExternalFunction(f"replay_tf_TF_{name}", result(*arguments))


# Kernels call TF_GetCode as `TF.GetCode`, with addresses as int64. It is a module because Numba
# looks a module's attributes up while it compiles.
TF = ModuleType("TF")
vars(TF).update({name: _for_kernels(name) for name in _SIGNATURES})


def register_op(name: str, inputs: Sequence[str], compute: int) -> None:
    """Registers a stateful CPU op with a list of outputs. `compute` is its kernel's address."""
    definition = call("NewOpDefinitionBuilder", name.encode())
    for declaration in inputs:
        call("OpDefinitionBuilderAddInput", definition, declaration.encode())
    call("OpDefinitionBuilderAddOutput", definition, b"outputs: Tout")
    call("OpDefinitionBuilderAddAttr", definition, b"Tout: list(type)")
    call("OpDefinitionBuilderSetIsStateful", definition, True)
    unknown_shapes = binding.address_of_symbol("replay_tf_TF_ShapeInferenceContextSetUnknownShape")
    call("OpDefinitionBuilderSetShapeInferenceFunction", definition, unknown_shapes)
    status = call("NewStatus")  # Neither call reports an error through it.
    call("RegisterOpDefinition", definition, status)
    kernel = call("NewKernelBuilder", name.encode(), b"CPU", None, compute, None)
    call("RegisterKernelBuilder", name.encode(), kernel, status)
    call("DeleteStatus", status)
    tf.no_gradient(name)
