"""Sampling, epochs and priority updates as TensorFlow ops whose kernels are compiled by Numba.

The ops are registered through TensorFlow's C interface. Where that is not found, a graph calls
back into Python, which runs the same `draw` and `build`. So does a drop-in's request whose sizes
are tensors.

An op takes the GIL only to have Python do one of these things:

- Draw the batch. That is when a table must be built or a shard's queue refilled, when a rate
  limiter makes it wait, or when there is an error to word. It is so for every 256th batch on the
  main thread, so that signal handlers run, and for every batch if beta or a mixture's shares are a
  schedule, or a codec is not compiled.
- Run the view's `complete`, as for every batch of `Hindsight`, which calls `reward_fn` there.
- Check a region of a mapped file that no batch has needed before.
- Word the error for a frame that could not be decoded.

Four things keep an op from freed memory:

- A graph holds a random id for what the op does, its *job*, and never an address (`dispatch.py`).
  The id ends with its buffer, or at exit. The job's memory stays until the ops that are under way
  have left.
- Python holds the gate (`core/threads/gate.py`) whenever it touches what ops read or change. Before
  it lets go, it gives the ops the present addresses of those arrays, in one struct called `Tables`.
  If an exception leaves the gate held, the next op waits 50 ms and calls Python, which frees it. A
  fork holds every gate.
- An op decodes outside the gate, so it counts itself in a `Lease`, as a reader of the `Tables` that
  it drew from. Their pages are freed once the last reader is done.
- Large outputs come from one pool for the whole process (`core/sampling/output_pool.py`), so a
  tensor may outlive its buffer.

An op cannot wake a Python thread, so an add that waits for the rate limiter polls the count of
samples, from compiled code. A dataset's op waits in slices of 0.1 s and then says that it has no
batch yet, so that its iterator can be deleted. Between slices, `tf/interrupts.py` looks for a
Ctrl-C that the main thread cannot handle.
"""
