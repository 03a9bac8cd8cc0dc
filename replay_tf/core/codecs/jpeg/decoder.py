"""Runs TensorFlow's `DecodeJpeg` op from compiled code, through the C interface for eager ops.

So a JPEG is decoded as any other frame is: by the threads that build its batch, without the GIL.
Call `is_linked` before `decode` is compiled or loaded.
"""

import ctypes
import functools

import numpy as np
from numba import types

from replay_tf.core.codecs.jpeg.header import channels_for
from replay_tf.core.jit.decorators import Kernel, Record, record, subroutine
from replay_tf.core.jit.structs import record_reader
from replay_tf.core.jit.system import declare_c_function, link_c_function
from replay_tf.core.jit.vectors import SLACK, address_of, bytes_at, copy_bytes, local_words
from replay_tf.core.tensorflow_libraries import library_with
from replay_tf.core.threads.fork_guard import allow_forks, hold_up_forks

# What `decode` gets as its `dictionary`. The texts are the C strings that it passes on.
SETTINGS = record(
    context="i8",
    op="(32,)u1",
    channels_name="(32,)u1",
    method_name="(32,)u1",
    method="(32,)u1",
    method_length="i8",
)
_settings_at = record_reader(SETTINGS)
_TF_STRING, _STRING_BYTES = 7, 24  # The dtype of a tensor of strings, and the size of each.

_WORD, _INT, _VOID = types.int64, types.intc, types.void  # A word is a pointer or a size.
_function_names = ["TFE_NewContextOptions", "TFE_ContextOptionsSetConfig", "TFE_NewContext"]


def _declare(name: str, result: types.Type, *arguments: types.Type) -> Kernel:
    _function_names.append(name)
    return declare_c_function(name, result(*arguments))


_new_status = _declare("TF_NewStatus", _WORD)
_error_code = _declare("TF_GetCode", _INT, _WORD)
_delete_status = _declare("TF_DeleteStatus", _VOID, _WORD)
_new_tensor = _declare("TF_AllocateTensor", _WORD, _INT, _WORD, _INT, _WORD)
_data_of = _declare("TF_TensorData", _WORD, _WORD)
_size_of = _declare("TF_TensorByteSize", _WORD, _WORD)
_delete_tensor = _declare("TF_DeleteTensor", _VOID, _WORD)
_clear_string = _declare("TF_StringInit", _VOID, _WORD)
_point_string_at = _declare("TF_StringAssignView", _VOID, _WORD, _WORD, _WORD)
_new_handle = _declare("TFE_NewTensorHandle", _WORD, _WORD, _WORD)
_tensor_of = _declare("TFE_TensorHandleResolve", _WORD, _WORD, _WORD)
_delete_handle = _declare("TFE_DeleteTensorHandle", _VOID, _WORD)
_new_op = _declare("TFE_NewOp", _WORD, _WORD, _WORD, _WORD)
_set_number = _declare("TFE_OpSetAttrInt", _VOID, _WORD, _WORD, _WORD)
_set_text = _declare("TFE_OpSetAttrString", _VOID, _WORD, _WORD, _WORD, _WORD)
_add_input = _declare("TFE_OpAddInput", _VOID, _WORD, _WORD, _WORD)
_execute = _declare("TFE_Execute", _VOID, _WORD, _WORD, _WORD, _WORD)
_delete_op = _declare("TFE_DeleteOp", _VOID, _WORD)


@functools.cache
def is_linked() -> bool:
    """Loads TensorFlow, tells the linker of its functions, and returns whether it has them all."""
    for name in _function_names:
        library = library_with(name)
        if library is None:
            return False
        link_c_function(library, name)
    return bool(_context())


def new_settings(dct_method: str) -> np.ndarray:
    """Returns one SETTINGS, for a `dct_method` of `tf.io.decode_jpeg`."""
    settings = np.zeros(1, SETTINGS)
    settings["context"] = _context()
    settings["method_length"] = len(dct_method)
    texts = {
        "op": "DecodeJpeg",
        "channels_name": "channels",
        "method_name": "dct_method",
        "method": dct_method,
    }
    for field, text in texts.items():
        settings[field][0, : len(text)] = list(text.encode())
    return settings


@functools.cache
def _context() -> int:
    """Returns an eager context that runs each op on its caller's thread, and is never deleted."""
    import tensorflow as tf

    config = tf.compat.v1.ConfigProto(
        device_count={"GPU": 0},
        inter_op_parallelism_threads=-1,
        # The first context to be made sizes a pool of threads for the whole process.
        intra_op_parallelism_threads=tf.config.threading.get_intra_op_parallelism_threads(),
    ).SerializeToString()
    status = _call("TF_NewStatus")
    options = _call("TFE_NewContextOptions")
    _call("TFE_ContextOptionsSetConfig", options, config, len(config), status)
    return _call("TFE_NewContext", options, status)


def _call(name: str, *arguments: int | bytes) -> int:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * len(arguments))
    return prototype((name, library_with(name)))(*arguments)  # type: ignore[arg-type]


@subroutine
def _run_op(settings: Record, file: int, channels: int, status: int) -> int:
    """Returns the handle of the image in a file's handle, or 0 if the op fails."""
    op = _new_op(settings.context, address_of(settings.op), status)
    if not op:
        return 0
    _set_number(op, address_of(settings.channels_name), channels)
    method = address_of(settings.method)
    _set_text(op, address_of(settings.method_name), method, settings.method_length)
    _add_input(op, file, status)
    outputs = local_words(1)
    count = local_words(1)
    count[0] = 1
    _execute(op, address_of(outputs), address_of(count), status)
    _delete_op(op)
    return 0 if _error_code(status) else outputs[0]


@subroutine
def _copy_image(image: int, frame: np.ndarray, size: int, status: int) -> bool:
    """Copies an image from its handle, and tells whether it had `size` bytes."""
    pixels = _tensor_of(image, status)
    if not pixels:
        return False
    fits = _size_of(pixels) == size
    if fits:
        copy_bytes(frame, 0, bytes_at(_data_of(pixels), size), 0, size)
    _delete_tensor(pixels)
    return fits


def decode(payload: np.ndarray, dictionary: np.ndarray, frame: np.ndarray, size: int) -> None:
    """Decodes a JPEG, and raises if it is damaged. `dictionary` is the bytes of a SETTINGS."""
    length = len(payload) - SLACK
    channels = channels_for(payload[:length], size)
    if not channels:
        raise ValueError("a JPEG does not have the size of its frame")
    hold_up_forks()
    status = _new_status()
    string = _new_tensor(_TF_STRING, 0, 0, _STRING_BYTES)
    _clear_string(_data_of(string))
    _point_string_at(_data_of(string), address_of(payload), length)
    file = _new_handle(string, status)
    image = _run_op(_settings_at(address_of(dictionary)), file, channels, status)
    is_decoded = image != 0 and _copy_image(image, frame, size, status)
    _delete_handle(image)  # It does nothing for 0.
    _delete_handle(file)
    _delete_tensor(string)
    _delete_status(status)
    allow_forks()
    if not is_decoded:
        raise ValueError("a JPEG is damaged")
