"""Ops that call from a TensorFlow graph back into a buffer, through Python."""

import atexit
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol, TypeVar

import numpy as np
import tensorflow as tf

from replay_tf.core.errors import ClosedError
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.tf import user_errors
from replay_tf.tf.thread_states import keep_thread_state

# The shape and dtype of each of an op's outputs. A size of None is known only when the op runs.
Outputs = Sequence[tuple[Sequence[int | None], np.dtype | tf.DType]]
_Function = TypeVar("_Function", bound=Callable)
_Core = TypeVar("_Core")
_Result = TypeVar("_Result")

_CORES = ("replay_tf",)  # A collection whose key is no string is left out of exported graphs.
_EXIT_QUIET_SECONDS = 0.05
_EXIT_WAIT_SECONDS = 10.0


class Closable(Protocol):
    """The core that an op calls into, such as a `Buffer`. It is closed at exit."""

    def close(self) -> None: ...


class _Callbacks:
    """Lets callbacks finish before the interpreter ends, as one in flight can hang the exit."""

    def __init__(self) -> None:
        self.cores: weakref.WeakSet[Closable] = weakref.WeakSet()
        self.running: list[None] = []  # This counter is a list, because append and pop are atomic.
        self.has_run = False

    def drain(self) -> None:
        for core in list(self.cores):
            core.close()
        deadline = time.monotonic() + _EXIT_WAIT_SECONDS
        # Calls now fail at once, and a dataset stops reading ahead when its queue is full of them.
        while (self.has_run or self.running) and time.monotonic() < deadline:
            self.has_run = False
            time.sleep(_EXIT_QUIET_SECONDS)
        for finish in after_the_last_callback:
            finish(deadline)


after_the_last_callback: list[Callable[[float], None]] = []  # Each is called with a deadline.
_callbacks = _Callbacks()
atexit.register(_callbacks.drain)


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out of a function, as `do_not_convert` does, but at no cost to a call."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def needs_op(arguments: Sequence = ()) -> bool:
    """Tells whether a call must become an op. In a v1 graph, a call on NumPy acts at once."""
    if tf.executing_eagerly():
        return False
    return tf.inside_function() or any(map(tf.is_tensor, arguments))


def outputs_for(specs: Iterable[ArraySpec], *outer_shape: int | None) -> Outputs:
    """Describes an output for each spec, with further axes in front, such as a batch axis."""
    return [((*outer_shape, *spec.shape), spec.dtype) for spec in specs]


def register_core(core: Closable) -> None:
    """Has a core that ops call into closed at exit, and kept alive by a v1 graph."""
    _callbacks.cores.add(core)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            tf.compat.v1.add_to_collection(_CORES, core)


def run_callback(
    reference: Callable[[], _Core | None], function: Callable[..., _Result], *arguments: object
) -> _Result:
    """Runs `function(core, *arguments)` for an op, unless the core has been deleted."""
    _callbacks.running.append(None)
    try:
        keep_thread_state()
        core = reference()
        if core is None:
            raise ClosedError("the buffer has been deleted; keep a reference to it")
        return function(core, *arguments)
    except BaseException as error:
        user_errors.keep(error)
        raise
    finally:
        _callbacks.has_run = True
        _callbacks.running.pop()


def call_op(
    core: Closable, function: Callable[..., Sequence], inputs: Sequence, outputs: Outputs, name: str
) -> list[tf.Tensor]:
    """Adds an op that runs `function(core, *inputs)` in Python, and returns its outputs.

    TensorFlow keeps a callback for good, so `function` must not refer to the core.
    """
    register_core(core)
    reference = weakref.ref(core)
    callback = unconverted(lambda *arrays: run_callback(reference, function, *arrays))
    dtypes = [tf.as_dtype(dtype) for _, dtype in outputs]
    tensors = tf.nest.flatten(tf.numpy_function(callback, list(inputs), dtypes, name=name))
    for tensor, (shape, _) in zip(tensors, outputs):
        tensor.set_shape(shape)
    return tensors


def effect_op(
    core: Closable, function: Callable[..., object], inputs: Sequence, name: str
) -> tf.Tensor:
    """Adds an op that runs `function(core, *inputs)` for its effect. Its output is always true."""

    def run(owner: Closable, *arrays: np.ndarray) -> list:
        function(owner, *arrays)
        return [np.True_]

    return call_op(core, run, inputs, [((), tf.bool)], name)[0]


def now_or_as_op(
    core: Closable, function: Callable[..., None], inputs: Sequence, name: str
) -> tf.Tensor | None:
    """Runs `function(core, *inputs)` at once, or returns an op for it where that is needed."""
    return effect_op(core, function, inputs, name) if needs_op(inputs) else function(core, *inputs)
