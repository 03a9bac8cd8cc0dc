"""An op that samples a buffer or a mixture in this process."""

import functools
import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core.codecs.decoding import CACHED_BYTES, start_helpers
from replay_tf.core.errors import NotEnoughDataError, ReplayError, ReplayTimeoutError
from replay_tf.core.jit.decorators import Record
from replay_tf.core.jit.structs import address_of_array, memory_at
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import building, draws, output_pool
from replay_tf.core.sampling.members import DRAWERS
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.threads.gate import Lease, retire
from replay_tf.core.threads.waiting import seconds_waited_since
from replay_tf.tf import interrupts, ops
from replay_tf.tf.native import sample_kernel
from replay_tf.tf.native.jobs import Job, can_run_natively, native_op
from replay_tf.tf.native.sample_kernel import DRAW, OUTPUT, SAMPLING, Sampling

_BATCHES_WHEN_READING_AHEAD = 4
_SLICE_SECONDS = 0.1
_MOST_SECONDS_BETWEEN_SLICES = 1.0


class Batches(NamedTuple):
    """What a sampling op gives."""

    plan: BatchPlan
    size: int
    has_batch_axis: bool = True  # Without it, `size` is 1.
    # If given, the op waits for a rate limiter only briefly, so that its iterator can be deleted,
    # and a last output says whether there is a batch. Its calls give up after this many seconds.
    timeout: float | None = None
    on_empty: Callable[[NotEnoughDataError], Exception] | None = None  # Gives the error to raise.

    def outputs(self) -> ops.Outputs:
        """Returns the shape and dtype of each of the batch's arrays."""
        outer = (self.size,) * self.has_batch_axis
        return [((*outer, *spec.shape), spec.dtype) for spec in self.plan.specs]


def sample_op(source: LocalSource, batches: Batches) -> list[tf.Tensor]:
    """Adds an op that samples. Where it cannot be native, a callback runs the same kernels."""
    outputs = [*batches.outputs(), *[((), tf.bool)] * (batches.timeout is not None)]
    if batches.timeout is not None:
        interrupts.Lookout()  # Only the main thread can begin to watch for signals.
    if can_run_natively():
        new_job = functools.partial(_SampleJob, source, batches)
        return native_op(source, batches, new_job, [], outputs, "sample")
    return ops.call_op(source, _PythonSampler(batches).sample, [], outputs, "sample")


class _Wait:
    """A wait for a rate limiter, which goes on from one call of the op to the next.

    All the iterators that wait for such a batch share it, since no call says whose it is.
    """

    def __init__(self, delivered: int) -> None:
        self.delivered = delivered  # How many batches the op had given when it began.
        self.seconds = 0.0
        self.counted_until = time.monotonic()
        self._lookout, self._is_interrupted = interrupts.Lookout(), False

    def is_over(self, delivered: int) -> bool:
        """Tells whether a batch has come since, or its iterators have stopped calling."""
        pause = time.monotonic() - self.counted_until
        return delivered != self.delivered or pause > _MOST_SECONDS_BETWEEN_SLICES

    def count_slice(self) -> None:
        """Adds the time since the last slice ended.

        Raises:
            ReplayError: The main thread cannot handle a Ctrl-C until the wait ends.
        """
        self.seconds += seconds_waited_since(self.counted_until)
        self.counted_until = time.monotonic()
        self._is_interrupted |= self._lookout.is_signal_held_up()
        if self._is_interrupted:
            raise ReplayError("a signal interrupted the wait for a batch")


class _PythonSampler:
    """Draws where Python is needed: to wait, to build a table, or to call a user's code."""

    def __init__(self, batches: Batches) -> None:
        self._batches = batches
        self.delivered = np.zeros(1, np.int64)
        self._wait: _Wait | None = None

    def sample(self, source: LocalSource) -> list[np.ndarray]:
        """Does the op's whole work, as a callback."""
        batches, selection = self._batches, self.draw(source)
        if selection is None:
            return [*(np.empty(0, spec.dtype) for spec in batches.plan.specs), np.array(False)]
        self.delivered += 1
        arrays = source.build(batches.plan, selection)
        if not batches.has_batch_axis:
            arrays = [array[0, ...] for array in arrays]
        return arrays if batches.timeout is None else [*arrays, np.array(True)]

    def draw(self, source: LocalSource) -> Selection | None:
        """Returns the samples, or None if a wait is to go on in the next call."""
        batches = self._batches
        try:
            if batches.timeout is None:
                return source.draw(batches.plan, batches.size)
            return self._draw_within_a_slice(source, batches.timeout)
        except NotEnoughDataError as error:
            if batches.on_empty is None:
                raise
            raise batches.on_empty(error) from None

    def _draw_within_a_slice(self, source: LocalSource, timeout: float) -> Selection | None:
        wait, delivered = self._wait, int(self.delivered[0])
        if wait is None or wait.is_over(delivered):
            wait = self._wait = _Wait(delivered)
        left = timeout - wait.seconds
        try:
            try:
                return source.draw(
                    self._batches.plan, self._batches.size, min(left, _SLICE_SECONDS)
                )
            except ReplayTimeoutError:
                if left <= _SLICE_SECONDS:
                    raise
            wait.count_slice()
        except BaseException:
            self._wait = None
            raise
        return None


class _SampleJob(Job):
    op_name = "ReplaySample"
    run = sample_kernel.run

    def __init__(self, source: LocalSource, batches: Batches) -> None:
        plan, count = batches.plan, batches.size
        self._plan, self._sizes = plan, plan.sizes(count, batches_in_use=1)
        past_cache = plan.sizes(count, _BATCHES_WHEN_READING_AHEAD).building
        self._sampler = _PythonSampler(batches)
        shapes = [np.array(shape, np.int64) for shape, _ in batches.outputs()]
        sampling = Sampling(
            draw=DRAWERS.address_of(draws.draw),
            members=source.members.address,
            reading=plan.reading.address,
            build=building.BUILDERS.address_of(building.build),
            building=self._sizes.building.address,
            building_past_cache=past_cache.address,
            most_cached_bytes=CACHED_BYTES,
            read_ahead=source.read_ahead_address(),
            return_block=output_pool.deallocator(),
            batch_size=count,
            helpers=start_helpers(self._sizes.stack_bytes, count),
            outputs=self._described_outputs(shapes),
            has_flag=batches.timeout is not None,
            main_thread=threading.main_thread().ident or 0,
            draws_in_python=source.has_schedule,
            completes_in_python=plan.view.complete is not None,
            delivered=self._sampler.delivered,
        )
        self.arguments = SAMPLING.pack(sampling, (source.members, shapes, past_cache))

    def answer(self, source: LocalSource, call: Record) -> None:
        if call.request != DRAW:
            try:
                self._complete(source, call)
            except BaseException as error:
                _clear_locals(error)  # They are views of memory that the op is about to free.
                raise
        elif drawn := self._sampler.draw(source):
            source.refunding(drawn, self._plan.decompress, drawn)
            lease = Lease(drawn)
            lease.readers.value = 1
            retire(lease)
            call.lease, call.samples = lease.address, drawn.address

    def _complete(self, source: LocalSource, call: Record) -> None:
        plan, sizes = self._plan, self._sizes
        samples = memory_at(call.samples, (sizes.samples or 1) * plan.sample_layout.size)
        selection = Selection(plan.sample_layout, sizes.samples, samples)
        outputs = memory_at(call.outputs, 8 * len(plan.specs)).view(np.int64).tolist()
        source.refunding(selection, plan.complete_in_place, selection, sizes, outputs)

    def _described_outputs(self, shapes: list[np.ndarray]) -> np.ndarray:
        outputs = np.zeros(len(shapes), OUTPUT)
        outputs["place"] = -1
        for output, spec, shape in zip(outputs, self._plan.specs, shapes):
            output["dtype"] = tf.as_dtype(spec.dtype).as_datatype_enum
            output["rank"], output["shape"] = len(shape), address_of_array(shape)
            output["bytes"] = self._sizes.samples * spec.nbytes
        for place, (number, *_) in enumerate(self._sizes.stacks + self._sizes.others):
            outputs["place"][number] = place
        for strings in self._plan.strings:
            for field in ("first_time", "times", "first_slot", "slots"):
                outputs[field][strings.number] = getattr(strings, field)
        return outputs


def _clear_locals(error: BaseException | None) -> None:
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
