"""Calls from a TensorFlow graph back into a buffer."""

import atexit
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from replay_tf.core.buffer import Buffer
from replay_tf.core.errors import ClosedError
from replay_tf.core.spec.arrays import as_values, blank, cast_to, conformed
from replay_tf.core.spec.layout import Leaf
from replay_tf.core.steps.series import outer_shape
from replay_tf.tf import user_errors
from replay_tf.tf.thread_states import keep_thread_state

Outputs = Sequence[tuple[Sequence[int | None], np.dtype | tf.DType]]  # Shapes and dtypes.
_Function = TypeVar("_Function", bound=Callable)
_Core = TypeVar("_Core")
_Result = TypeVar("_Result")

_CORES = ("replay_tf",)  # A collection whose key is no string is left out of exported graphs.
_EXIT_QUIET_SECONDS, _EXIT_WAIT_SECONDS = 0.05, 10.0


class Closable(Protocol):
    """What an op calls into. It is closed at exit."""

    def close(self) -> None: ...


class _Calls:
    """Lets callbacks finish before the interpreter goes: one still in flight can hang the exit."""

    def __init__(self) -> None:
        self.cores: weakref.WeakSet = weakref.WeakSet()
        self.running: list[None] = []  # A list, because append and pop are atomic.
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


after_the_last_callback: list[Callable[[float], None]] = []  # Each gets a deadline, at exit.
_calls = _Calls()
atexit.register(_calls.drain)


def unconverted(function: _Function) -> _Function:
    """Keeps AutoGraph out, as `do_not_convert` does, but at no cost to an eager call."""
    function.autograph_info__ = None  # type: ignore[attr-defined]
    return function


def needs_op(values: Sequence = ()) -> bool:
    """Whether a call must become an op. In a v1 graph, a call on NumPy takes effect at once."""
    if tf.executing_eagerly():
        return False
    return tf.inside_function() or any(map(tf.is_tensor, values))


def adopt(core: Closable) -> None:
    """Notes that a core has an op. It is closed at exit, and a v1 graph keeps it alive."""
    _calls.cores.add(core)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        with tf.init_scope():
            tf.compat.v1.add_to_collection(_CORES, core)


def run_callback(
    reference: Callable[[], _Core | None], function: Callable[..., _Result], *arrays: np.ndarray
) -> _Result:
    """Runs `function(core, *arrays)` for an op, unless the core has been deleted."""
    _calls.running.append(None)
    try:
        keep_thread_state()
        core = reference()
        if core is None:
            raise ClosedError("the buffer has been deleted; keep a reference to it")
        return function(core, *arrays)
    except BaseException as error:
        user_errors.keep(error)
        raise
    finally:
        _calls.has_run = True
        _calls.running.pop()


def call_op(
    core: Closable, function: Callable[..., Sequence], inputs: Sequence, outputs: Outputs, name: str
) -> list[tf.Tensor]:
    """An op that runs `function(core, *inputs)` in Python, with these outputs.

    TensorFlow keeps a callback for good, so `function` must not refer to the core.
    """
    adopt(core)
    reference = weakref.ref(core)

    @unconverted
    def callback(*arrays: np.ndarray) -> Sequence:
        return run_callback(reference, function, *arrays)

    dtypes = [tf.as_dtype(dtype) for _, dtype in outputs]
    tensors = tf.nest.flatten(tf.numpy_function(callback, list(inputs), dtypes, name=name))
    for tensor, (shape, _) in zip(tensors, outputs):
        tensor.set_shape(shape)
    return tensors


def effect_op(
    core: Closable, function: Callable[..., Any], inputs: Sequence, name: str
) -> tf.Tensor:
    """An op that runs `function(core, *inputs)` for its effect."""

    def run(owner: Closable, *arrays: np.ndarray) -> list:
        function(owner, *arrays)
        return [np.True_]

    return call_op(core, run, inputs, [((), tf.bool)], name)[0]


def _strictly_conformed(leaf: Leaf, value: Any, count: int) -> np.ndarray:
    return conformed(leaf.path, leaf.spec, value, count, leaf.is_image)


def add_op(
    core: Buffer,
    leaves: list,
    stream: Any = None,
    priorities: Any = None,
    *,
    conform: Callable[[Leaf, Any, int], np.ndarray] = _strictly_conformed,
    add: Callable[..., np.ndarray] | None = None,
) -> tf.Tensor:
    """An op that adds a step and gives its keys. What can be checked while tracing is.

    A caller with rules of its own gives `conform` for that check, and `add` for `Buffer.add`.
    """
    count = core.options.num_streams if stream is None else 1
    inputs = []
    for leaf, value in zip(core.layout.leaves, leaves):
        if not any(map(tf.is_tensor, tf.nest.flatten(value))):
            value = conform(leaf, value, count).copy()
        inputs.append(tf.convert_to_tensor(value))
        if inputs[-1].shape.is_fully_defined():
            conform(leaf, np.broadcast_to(blank((), leaf.spec.dtype), inputs[-1].shape), count)
    options = {"stream": stream, "priorities": priorities}
    return _keys_op(core, add or type(core).add, inputs, options, (count,), "add_batch")


def extend_op(core: Buffer, leaves: list, stream: Any, priorities: Any) -> tf.Tensor:
    """As `add_op`, for `Buffer.extend`."""
    inputs = [as_tensor(leaf, value) for leaf, value in zip(core.layout.leaves, leaves)]
    shape: Any = inputs[0].shape[: -len(core.layout.leaves[0].spec.shape) or None]
    if all(tensor.shape.is_fully_defined() for tensor in inputs):
        count = core.options.num_streams if stream is None else 1
        shape = outer_shape(core.layout, [tuple(tensor.shape) for tensor in inputs], count)
    options = {"stream": stream, "priorities": priorities}
    return _keys_op(core, Buffer.extend, inputs, options, shape, "extend")


def as_tensor(leaf: Leaf, value: Any) -> tf.Tensor:
    """No float64 is rounded on the way, and no string shortened."""
    if not any(map(tf.is_tensor, tf.nest.flatten(value))):
        value = as_values(leaf.path, leaf.spec, value)
        value = (
            cast_to(leaf.path, leaf.spec, value, False) if leaf.spec.is_string else value
        ).copy()
    return tf.convert_to_tensor(value)


def _keys_op(
    core: Buffer, add: Callable, leaves: list, options: dict[str, Any], shape: Any, name: str
) -> tf.Tensor:
    given, count = {key: value for key, value in options.items() if value is not None}, len(leaves)
    names = list(given)

    def run(owner: Buffer, *arrays: Any) -> list:
        return [add(owner, list(arrays[:count]), **dict(zip(names, arrays[count:])))]

    return call_op(core, run, [*leaves, *given.values()], [(shape, tf.int64)], name)[0]
