"""The op that samples a buffer or a mixture.

`sample_op` adds it to a graph. When it runs, TensorFlow calls `dispatch.compute`, which calls
`sample_kernel.run` with the arguments that `SampleJob` has packed. That usually draws and builds
the batch without Python. Otherwise it calls back to `SampleJob.answer`.
"""

import threading
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from replay_tf.core.codecs.decoding import CACHED_BYTES, start_helpers
from replay_tf.core.errors import NotEnoughDataError, ReplayError, ReplayTimeoutError
from replay_tf.core.jit.decorators import Kernel, Record
from replay_tf.core.jit.structs import address_of_array, memory_at
from replay_tf.core.local_source import LocalSource
from replay_tf.core.sampling import building, draws, output_pool
from replay_tf.core.sampling.draws import DRAWERS
from replay_tf.core.sampling.epochs import TAKERS
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.threads.gate import Lease, retire
from replay_tf.core.threads.waiting import seconds_waited_since
from replay_tf.tf import interrupts, ops
from replay_tf.tf.native import sample_kernel
from replay_tf.tf.native.jobs import Job, can_run_natively, native_op
from replay_tf.tf.native.sample_kernel import ARGUMENTS, CHECK, DRAW, EXPLAIN, OUTPUT, Arguments

_BATCHES_WHEN_READING_AHEAD = 4
_SLICE_SECONDS = 0.1
_MOST_SECONDS_BETWEEN_SLICES = 1.0


class BatchSpec(NamedTuple):
    """Says which batches a sampling op gives."""

    plan: BatchPlan
    size: int
    has_batch_axis: bool = True  # Without it, `size` is 1.
    # With a timeout, each run of the op waits for a rate limiter for only a slice of time, so that
    # its iterator can be deleted, and one more output says whether there is a batch. The op raises
    # once the slices add up to so many seconds.
    timeout: float | None = None
    on_empty: Callable[[NotEnoughDataError], Exception] | None = None  # It rewords that error.

    def outputs(self) -> ops.Outputs:
        """Returns the shape and dtype of each of the batch's arrays."""
        outer_shape = [self.size] if self.has_batch_axis else []
        return ops.outputs_for(self.plan.specs, *outer_shape)

    def draw(self, source: LocalSource, timeout: float | None = None) -> Selection:
        """Draws the samples of such a batch, in Python."""
        try:
            return source.draw(self.plan, self.size, timeout)
        except NotEnoughDataError as error:
            if self.on_empty is None:
                raise
            raise self.on_empty(error) from None

    def build(self, source: LocalSource, selection: Selection) -> list[np.ndarray]:
        """Builds the batch from those samples, as NumPy arrays."""
        arrays = source.build(self.plan, selection)
        return arrays if self.has_batch_axis else [array[0, ...] for array in arrays]


def sample_op(source: LocalSource, spec: BatchSpec) -> list[tf.Tensor]:
    """Adds an op that samples. Where it cannot be native, a callback runs the same kernels."""
    outputs = spec.outputs()
    if spec.timeout is not None:
        outputs = [*outputs, ((), tf.bool)]
        interrupts.stop_signals.start()  # Only the main thread can, and the op may run on another.
    if can_run_natively():
        return native_op(source, spec, lambda: SampleJob(source, spec), [], outputs, "sample")
    return ops.call_op(source, _PythonSampler(spec).sample, [], outputs, "sample")


class _Wait:
    """A wait for a rate limiter, which goes on in slices from one run of the op to the next.

    All the iterators that wait for such a batch share it, since no run says whose it is.
    """

    def __init__(self, timeout: float, delivered: int) -> None:
        self._seconds_left = timeout
        self._delivered = delivered  # How many batches the op had given when the wait began.
        self._last_slice_end = time.monotonic()
        self._signals = interrupts.SignalMonitor()
        self._is_interrupted = False

    def is_over(self, delivered: int) -> bool:
        """Tells whether a batch has come since it began, or its iterators have stopped asking."""
        pause = time.monotonic() - self._last_slice_end
        return delivered != self._delivered or pause > _MOST_SECONDS_BETWEEN_SLICES

    def draw_for_one_slice(self, source: LocalSource, spec: BatchSpec) -> Selection | None:
        """Returns the samples, or None if the rate limiter has not allowed them yet.

        Raises:
            ReplayTimeoutError: This was the last slice.
            ReplayError: The main thread cannot handle a Ctrl-C until the wait ends.
        """
        seconds_left = self._seconds_left
        try:
            return spec.draw(source, min(seconds_left, _SLICE_SECONDS))
        except ReplayTimeoutError:
            if seconds_left <= _SLICE_SECONDS:
                raise
        waited = seconds_waited_since(self._last_slice_end)
        self._last_slice_end = time.monotonic()
        self._seconds_left -= waited
        self._is_interrupted |= self._signals.is_signal_held_up()
        if self._is_interrupted:
            raise ReplayError("a signal interrupted the wait for a batch")
        return None


class _PythonSampler:
    """Draws for an op where Python is needed: to wait, to build a table, or to call user code."""

    def __init__(self, spec: BatchSpec) -> None:
        self._spec = spec
        self.delivered = np.zeros(1, np.int64)  # The count of batches, which the kernel shares.
        self._wait: _Wait | None = None

    def sample(self, source: LocalSource) -> list[np.ndarray]:
        """Does all of the op's work, for an op that is not native."""
        selection = self.draw(source)
        if selection is None:
            return [*(np.empty(0, dtype) for _, dtype in self._spec.outputs()), np.array(False)]
        self.delivered += 1
        arrays = self._spec.build(source, selection)
        return arrays if self._spec.timeout is None else [*arrays, np.array(True)]

    def draw(self, source: LocalSource) -> Selection | None:
        """Returns the samples, or None if a wait is to go on in the op's next run."""
        if self._spec.timeout is None:
            return self._spec.draw(source)
        delivered = int(self.delivered[0])
        wait = self._wait
        if wait is None or wait.is_over(delivered):
            wait = self._wait = _Wait(self._spec.timeout, delivered)
        try:
            return wait.draw_for_one_slice(source, self._spec)
        except BaseException:
            self._wait = None
            raise


class SampleJob(Job):
    """Packs the arguments of the sampling kernel, and answers its calls into Python.

    An epoch's job passes `take_next`, which the kernel then runs in place of a draw.
    """

    op_name = "ReplaySample"
    run = sample_kernel.run

    def __init__(
        self, source: LocalSource, spec: BatchSpec, take_next: Kernel | None = None
    ) -> None:
        self._spec = spec
        plan = spec.plan
        self._sizes = plan.sizes(spec.size, batches_in_use=1)
        self._sampler = _PythonSampler(spec)
        past_cache = plan.sizes(spec.size, _BATCHES_WHEN_READING_AHEAD).build_arguments
        shapes = [np.array(shape, np.int64) for shape, _ in spec.outputs()]
        mapped = [allocator for allocator in source.allocators if allocator.regions_address]
        arguments = Arguments(
            draw=DRAWERS.address_of(draws.draw),
            members=source.members.address,
            draw_arguments=plan.draw_arguments.address,
            take_next=TAKERS.address_of(take_next),
            build=building.BUILDERS.address_of(building.build),
            build_arguments=self._sizes.build_arguments.address,
            build_arguments_past_cache=past_cache.address,
            read_ahead=source.read_ahead_address(),
            return_block=output_pool.deallocator(),
            most_cached_bytes=CACHED_BYTES,
            batch_size=spec.size,
            helpers=start_helpers(self._sizes.stack_bytes, spec.size, source.is_slow_to_decode()),
            main_thread=threading.main_thread().ident or 0,
            has_ready_flag=spec.timeout is not None,
            draws_in_python=source.has_schedule and take_next is None,
            completes_in_python=plan.view.complete is not None,
            outputs=self._output_records(shapes),
            mapped_files=np.array([file.regions_address for file in mapped], np.int64),
            delivered=self._sampler.delivered,
        )
        self.arguments = ARGUMENTS.pack(arguments, (source.members, shapes, past_cache, mapped))

    def answer(self, source: LocalSource, call: Record) -> None:
        if call.request == DRAW:
            self._draw(source, call)
            return
        try:
            self._answer_for_samples(source, call)
        except BaseException as error:
            _clear_locals(error)  # They are views of memory that the op is about to free.
            raise

    def _draw(self, source: LocalSource, call: Record) -> None:
        """Gives the kernel samples, whose memory stays until it has ended its lease on them."""
        if selection := self._select(source, call):
            self._refunding(source, selection, self._spec.plan.prepare_frames, selection)
            lease = Lease(selection)
            lease.readers.value = 1
            retire(lease)
            call.lease = lease.address
            call.samples = selection.address
            call.count = selection.count

    def _select(self, source: LocalSource, call: Record) -> Selection | None:
        """Returns the samples, or None if a wait is to go on in the op's next run."""
        return self._sampler.draw(source)

    def _refunding(
        self, source: LocalSource, selection: Selection, action: Callable, *arguments: object
    ) -> None:
        """Calls `action`. If that fails, the rate limiters take back the samples they counted."""
        source.refunding(selection, action, *arguments)

    def _answer_for_samples(self, source: LocalSource, call: Record) -> None:
        """Answers a request about the samples that the kernel holds."""
        plan = self._spec.plan
        count = int(call.count)
        samples = memory_at(call.samples, max(count, 1) * plan.sample_layout.size)
        selection = Selection(plan.sample_layout, count, samples)
        if call.request == CHECK:
            for allocator in source.allocators:
                self._refunding(source, selection, allocator.check, selection.payload_refs)
        elif call.request == EXPLAIN:
            self._refunding(source, selection, plan.raise_failure, selection)
        else:
            sizes = self._sizes if count == self._sizes.samples else plan.sizes(count)
            outputs = memory_at(call.outputs, 8 * len(plan.specs)).view(np.int64).tolist()
            self._refunding(source, selection, plan.complete_in_place, selection, sizes, outputs)

    def _output_records(self, shapes: list[np.ndarray]) -> np.ndarray:
        outputs = np.zeros(len(shapes), OUTPUT)
        for output, spec, shape in zip(outputs, self._spec.plan.specs, shapes):
            output["dtype"] = tf.as_dtype(spec.dtype).as_datatype_enum
            output["rank"] = len(shape)
            output["shape"] = address_of_array(shape)
            output["item_bytes"] = spec.nbytes
        outputs["build_index"] = -1
        for index, (number, *_) in enumerate(self._sizes.stacks + self._sizes.others):
            outputs["build_index"][number] = index
        for strings in self._spec.plan.strings:
            for field in ("first_time", "times", "first_slot", "slots"):
                outputs[field][strings.number] = getattr(strings, field)
        return outputs


def _clear_locals(error: BaseException | None) -> None:
    """Deletes the local variables in the tracebacks of an error and of those before it."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
