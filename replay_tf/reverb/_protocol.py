"""How errors and steps cross between a server and a client in another process.

A client sends a request, and the server a reply, each as one of `actors/messages.py`. A request's
header is the name of a method of `Session`, and then its arguments. A reply's is the result and
None, or None and an error. Both ends check what they get, and neither unpickles anything.
"""

import builtins
import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from replay_tf.actors.chunks import checked_frame_sizes
from replay_tf.actors.transfers import PackedSelection, Unpacker
from replay_tf.core import errors
from replay_tf.core.codecs.choice import AUTO, CodecChoice
from replay_tf.core.codecs.codec import Dictionary
from replay_tf.core.codecs.payload_refs import JOINED, PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.options import Options
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.snapshots.saving import MALFORMED
from replay_tf.core.spec.layout import Layout
from replay_tf.core.tables.steps import MOST_IN_USE, CopiedSteps
from replay_tf.core.threads.locks import new_lock
from replay_tf.reverb import errors as reverb_errors

VERSION = 1  # A client refuses a server that has another.
_ERROR_TYPES = {
    name: value
    for module in (builtins, errors, reverb_errors)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, errors.ReplayError | OSError | MemoryError)
}


class Reply(NamedTuple):
    """What a server answers to a request that succeeds."""

    result: Any = None  # It is parsed JSON, whose form depends on the request.
    arrays: Sequence[np.ndarray] = ()


def error_to_json(error: Exception) -> list:
    """Returns the name of an error's nearest type that a client knows, and its arguments."""
    names = (kind.__name__ for kind in type(error).__mro__ if kind in _ERROR_TYPES.values())
    name = next(names, None)
    if name is None:
        return [errors.ReplayError.__name__, f"the server failed with {error!r}"]
    if isinstance(error, OSError) and error.errno:
        return [name, error.errno, error.strerror, error.filename and str(error.filename)]
    return [name, str(error)]


def error_from_json(description: list) -> Exception:
    name, *arguments = description
    return _ERROR_TYPES[name](*arguments)


@contextlib.contextmanager
def checking(what: str) -> Iterator[None]:
    """Turns what a malformed message makes a block raise into a `ReplayError` that says so."""
    try:
        yield
    except MALFORMED as error:
        if isinstance(error, errors.ReplayError):
            raise
        raise errors.ReplayError(f"another process sent a malformed {what}: {error!r}") from error


@functools.lru_cache(MOST_IN_USE)
def layout_to_json(layout: Layout) -> str:
    return json.dumps(layout.to_dict())


@functools.lru_cache(MOST_IN_USE)
def options_for(layout_json: str) -> Options:
    """Returns the options with which both ends treat the steps of a layout, which it checks."""
    layout = Layout.from_dict(json.loads(layout_json))
    return Options(layout.data_spec, capacity=1, frames=layout.frames_argument())


def packed_steps(steps: CopiedSteps, known: dict[str, int]) -> Reply:
    """Packs steps, still compressed. `known` counts the client's references of each dictionary."""
    packed = PackedSelection.of(steps.selection, known)
    in_use = {codec.dictionary.id for codec in steps.selection.frames.codecs if codec.dictionary}
    return Reply(
        [layout_to_json(steps.layout), packed.codecs, list(known.keys() - in_use)],
        [packed.samples, packed.frame_numbers, packed.is_joined, packed.packed_frames],
    )


class StepUnpacker:
    """Undoes `packed_steps` for one server, whose dictionaries it keeps. It is thread-safe."""

    def __init__(self) -> None:
        self._unpacker = Unpacker(CodecChoice(AUTO), 1)
        self._lock = new_lock()

    def held(self) -> tuple[dict[str, Dictionary], dict[str, int]]:
        """Returns the dictionaries that it has now, and how many references each has."""
        with self._lock:
            held = dict(self._unpacker.dictionaries)
            return held, {id: dictionary.count for id, dictionary in held.items()}

    def unpack(self, reply: Reply, held: dict[str, Dictionary]) -> CopiedSteps:
        """Returns steps that are safe to decode. `held` is from when they were asked for."""
        layout_json, codecs, unused_dictionaries = reply.result
        samples, numbers, is_joined, frames = reply.arrays
        layout, plan, slot_ranges = _decoding_for(layout_json)
        count = len(numbers)
        if (
            (numbers.dtype, is_joined.dtype) != (np.int32, bool)
            or any((array.dtype, array.ndim) != (np.uint8, 1) for array in (samples, frames))
            or numbers.shape != (count, plan.sample_layout.frame_rows, layout.slots)
            or samples.nbytes != plan.checked_size(count) * plan.sample_layout.size
        ):
            raise ValueError("the steps do not fit their layout")
        packed = PackedSelection(plan.sample_layout, samples, numbers, is_joined, codecs, frames)
        with self._lock:
            selection = self._unpacker.unpack(packed, held)
            for id in unused_dictionaries:
                self._unpacker.dictionaries.pop(id, None)
        if numbers.size:
            _check_frames(selection.frames, numbers[:, 0], is_joined, slot_ranges)
        return CopiedSteps(layout, plan, selection)


def _check_frames(
    frames: Payloads, numbers: np.ndarray, is_joined: np.ndarray, slot_ranges: np.ndarray
) -> None:
    """Raises unless frames[step, 0, slot] are sound. Those with equal numbers are the same."""
    distinct = np.zeros(len(is_joined), PAYLOAD_REF)
    distinct[numbers] = frames.payload_refs[:, 0]
    if numbers.min() < 0 or (is_joined != (distinct["length"] == 0)).any():
        raise ValueError("a frame has no payload")
    ids = np.where(is_joined[numbers], np.int32(JOINED), numbers)
    checked_frame_sizes(ids, slot_ranges, frames._replace(payload_refs=distinct))


@functools.lru_cache(MOST_IN_USE)
def _decoding_for(layout_json: str) -> tuple[Layout, BatchPlan, np.ndarray]:
    layout = options_for(layout_json).layout
    return layout, BatchPlan(layout, Step()), layout.slot_ranges()
