"""The arithmetic of every rate limiter: a buffer's, and that of one of Reverb's tables.

Each insert earns `samples_per_insert` samples. The balance, which is what has been earned less what
has been sampled, must stay between `min_diff` and `max_diff`. Python and kernels run the same code.
"""

from replay_tf.core.jit.decorators import Record, also_in_kernels, record

# The fields that the arithmetic reads. A record may have others after them.
LIMITER_FIELDS = {
    "samples": "i8",  # It comes first, so that a waiting add can watch it as a COUNTER.
    "inserts": "i8",
    "samples_per_insert": "f8",
    "min_size": "i8",
    "min_diff": "f8",
    "max_diff": "f8",
}
BUFFER_LIMITER = record(
    **LIMITER_FIELDS,
    earned_by_add="f8",  # The samples that one step of every stream earns.
    is_widening="i8",  # It was given no tolerance, so its bounds follow the largest batch.
)
_ROUNDING = 1e-9  # A ratio such as 0.1 must not fall short of a bound that it meets on paper.


@also_in_kernels
def balance(limiter: Record, more_inserts: int) -> float:
    """Returns how many more samples would have been earned than drawn, after more inserts."""
    return (limiter.inserts + more_inserts) * limiter.samples_per_insert - limiter.samples


@also_in_kernels
def may_sample(limiter: Record, size: int, count: int) -> bool:
    """Tells whether `count` items may be sampled while `size` are stored."""
    return size >= limiter.min_size and balance(limiter, 0) - count >= limiter.min_diff


@also_in_kernels
def may_insert(limiter: Record, count: int) -> bool:
    """Tells whether the balance has room for `count` inserts. Those below `min_size` need none."""
    return balance(limiter, count) <= limiter.max_diff


@also_in_kernels
def set_tolerance(limiter: Record, tolerance: float) -> None:
    """Lets the balance drift so far from zero, either way."""
    limiter.min_diff = -tolerance - _ROUNDING
    limiter.max_diff = tolerance + _ROUNDING


@also_in_kernels
def make_room_for_batch(limiter: Record, batch_size: int) -> None:
    """Widens a BUFFER_LIMITER's default tolerance to one such batch and one add."""
    needed = batch_size + limiter.earned_by_add
    if limiter.is_widening and limiter.max_diff < needed:
        set_tolerance(limiter, needed)


@also_in_kernels
def could_deadlock(limiter: Record, batch_size: int) -> bool:
    """Tells whether such batches and a buffer's adds could end up waiting for each other."""
    needed = batch_size + limiter.earned_by_add
    return not limiter.is_widening and limiter.max_diff - limiter.min_diff < needed
