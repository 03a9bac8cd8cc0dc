"""Reverb's tables, whose items are spans of shared steps and may leave in any order.

A buffer evicts its oldest steps first, and its rows rely on that. So here `step_kernels.py` keeps
each row in the frame store itself, as a raw payload with a link to the step before. That gives
steps reference counts, pages and snapshots, for about 65 bytes each. An item is its last step, a
length, and an *item layout*, which says which leaves it gives of those steps.

- `table_kernels.py` has one kernel for each change to a table, and `selectors.py` the trees that
  pick its items. The rate limiter is `limiting/arithmetic.py`, as for a buffer.
- `store.py` has one lock, since a sample may free frames. Batches are built outside it.
- Pages go back to the system as items leave. The frame index and a table's array of items stay at
  their largest, and are reused.
"""
