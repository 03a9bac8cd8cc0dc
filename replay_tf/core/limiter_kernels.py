"""A rate limiter's arithmetic, which draws and adds share."""

from replay_tf.core.jit.decorators import Record, also_in_kernels, record

PACE = record(
    samples="i8",  # It comes first, so that its address is also that of a COUNTER.
    inserts="i8",
    min_size="i8",
    ratio="f8",  # Samples for each insert, or 0 for no ratio.
    tolerance="f8",  # Negative for the default.
    insert_batch="i8",
    sample_batch="i8",  # The largest so far.
)


@also_in_kernels
def balance(pace: Record) -> float:
    """Returns how many more samples the inserts have earned than were drawn."""
    return pace.inserts * pace.ratio - pace.samples


@also_in_kernels
def tolerance(pace: Record, sample_batch: int) -> float:
    """Returns how far the balance may drift either way, once such a batch has been asked for."""
    if pace.tolerance >= 0:
        return pace.tolerance
    return max(pace.sample_batch, sample_batch) + pace.insert_batch * pace.ratio


@also_in_kernels
def least_tolerance(pace: Record, sample_batch: int) -> float:
    """Returns the tolerance below which adds and such batches could wait for each other."""
    return (sample_batch + pace.insert_batch * pace.ratio) / 2


@also_in_kernels
def could_deadlock(pace: Record, sample_batch: int) -> bool:
    """Tells whether the tolerance is too small for such batches."""
    needed = least_tolerance(pace, sample_batch)
    return pace.ratio > 0 and tolerance(pace, sample_batch) < needed


@also_in_kernels
def has_earned(pace: Record, count: int) -> bool:
    """Tells whether the ratio allows `count` more samples."""
    return pace.ratio == 0 or balance(pace) - count >= -tolerance(pace, count) - 1e-9
