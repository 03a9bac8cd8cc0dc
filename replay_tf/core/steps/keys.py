"""Turns a step's stream and its position there into its key, and back.

Each argument may be an integer or an array of them, so none has a narrower type than `Any`.
"""

from typing import Any

from replay_tf.core.jit.decorators import also_in_kernels


@also_in_kernels
def key_of(stream: Any, position: Any, num_streams: Any) -> Any:
    return position * num_streams + stream


@also_in_kernels
def stream_and_position(key: Any, num_streams: Any) -> tuple[Any, Any]:
    position, stream = divmod(key, num_streams)
    return stream, position


@also_in_kernels
def key_after(key: Any, steps: Any, num_streams: Any) -> Any:
    """Returns the key of the step that comes so many later in the same stream."""
    return key + steps * num_streams
