"""What the kernels use in place of a buffer's rows and trees, if its steps are in other processes.

Samples that were drawn there wait here in a queue for each view. New priorities wait in a list
until Python sends them. `actors/ray/prefetching.py` fills the one and empties the other.
"""

import numpy as np

from replay_tf.core.jit.decorators import Record, record, subroutine
from replay_tf.core.jit.structs import array_reader, record_reader
from replay_tf.core.jit.vectors import bytes_at, copy_bytes

REMOTE = record(
    size="i8",  # How many steps the other processes held when a rate limiter last asked.
    is_prioritized="i8",
    new_priorities="i8",  # The address of an array of NEW_PRIORITY.
    priority_count="i8",  # How many of its elements are in use.
    priority_room="i8",  # How many it has.
)
NEW_PRIORITY = record(key="i8", priority="f8")
SAMPLE_QUEUE = record(
    next_sample="i8",  # The address of the first sample that is left.
    samples_left="i8",
    batches_left="i8",  # After so many batches the samples are too old, even if some are left.
    starts="i8",  # How many starts they were drawn from.
)

remote_at = record_reader(REMOTE)
queue_at = record_reader(SAMPLE_QUEUE)
_new_priorities_at = array_reader(NEW_PRIORITY)


@subroutine
def take_samples(queue: Record, count: int, sample_bytes: int, address: int) -> None:
    """Moves a batch's samples from a queue that has enough of them to an address."""
    size = count * sample_bytes
    copy_bytes(bytes_at(address, size), 0, bytes_at(queue.next_sample, size), 0, size)
    queue.next_sample += size
    queue.samples_left -= count
    queue.batches_left -= 1


@subroutine
def append_priority(remote: Record, key: int, priority: float) -> None:
    """Lists one new priority. The list must have room for it."""
    listed: np.ndarray = _new_priorities_at(remote.new_priorities, (remote.priority_room,))
    listed[remote.priority_count].key = key
    listed[remote.priority_count].priority = priority
    remote.priority_count += 1
