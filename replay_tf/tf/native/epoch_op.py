"""The op that reads an epoch's next batch. It is the sampling op, with keys in place of a draw."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from replay_tf.core.buffer import Buffer
from replay_tf.core.jit.decorators import Record
from replay_tf.core.jit.structs import address_of_array
from replay_tf.core.local_source import LocalSource, Member
from replay_tf.core.sampling import epochs
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.tf import ops
from replay_tf.tf.native.jobs import can_run_natively, native_op
from replay_tf.tf.native.sample_op import BatchSpec, SampleJob

_NAME = "epoch"


def epoch_op(
    buffer: Buffer, plan: BatchPlan, size: int, keys: tf.Tensor, offset: tf.Tensor
) -> list[tf.Tensor]:
    """Adds an op that reads up to `size` items, at those of `keys[offset:]` that are still starts.

    Its outputs are the arrays of the batch, and then the offset of the next.
    """
    outputs = [*ops.outputs_for(plan.specs, None), ((), tf.int64)]
    if can_run_natively():
        spec = BatchSpec(plan, size)
        inputs = [keys, offset]
        return native_op(
            buffer, (_NAME, spec), lambda: _EpochJob(buffer, spec), inputs, outputs, _NAME
        )

    def read(owner: Buffer, key_array: np.ndarray, start: np.ndarray) -> list[np.ndarray]:
        epoch = np.array([(address_of_array(key_array), len(key_array), start)], epochs.EPOCH)
        selection = _select_next(owner, plan, size, address_of_array(epoch))
        return [*plan.build(selection, owner.output_buffers), epoch["offset"].reshape(())]

    return ops.call_op(buffer, read, [keys, offset], outputs, _NAME)


def _select_next(buffer: Member, plan: BatchPlan, size: int, epoch_address: int) -> Selection:
    """Runs `take_next` from Python, and has the tables built that it lacks."""
    selection = Selection(plan.sample_layout, size)

    def take() -> int:
        selection.stores = buffer.gate.publish_tables()
        addresses = buffer.members.address, plan.draw_arguments.address, selection.address
        return epochs.take_next(*addresses, size, epoch_address)

    while (count := buffer.gate.exclusively(take)) == epochs.NEEDS_PYTHON:
        buffer.check_open()
        buffer.prepare_for_draw(plan, size)
    selection.count = count
    return selection


class _EpochJob(SampleJob):
    """Reads a batch in which neither a schedule for beta nor the rate limiter plays a part."""

    op_name = "ReplayReadEpoch"
    inputs = "keys: int64", "offset: int64"

    def __init__(self, buffer: Buffer, spec: BatchSpec) -> None:
        super().__init__(buffer, spec, epochs.take_next)

    def _select(self, source: LocalSource, call: Record) -> Selection:
        return _select_next(source.buffers[0], self._spec.plan, self._spec.size, call.inputs)

    def _refunding(
        self, source: LocalSource, selection: Selection, action: Callable, *arguments: object
    ) -> None:
        action(*arguments)
