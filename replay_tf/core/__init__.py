"""The buffer itself: NumPy and compiled kernels, with no TensorFlow import.

Imports run one way, down this list. `tests/test_architecture.py` has the exact order.

    copies.py, loading.py     new buffers from pickles and from snapshots
    tables/                   Reverb's tables, whose steps may leave in any order
    mixture.py                several buffers in one batch
    acting.py                 with `history`, the stack that a policy acts on
    buffer.py                 `Buffer`, which adds, updates and saves, behind its locks and limiter
    local_source.py           how any buffer or mixture samples, and takes priorities
    interfaces.py             what a public class can wrap
    seeding.py                the draws of child processes
    resuming.py               cuts after a restore
    selecting.py              steps by key
    state.py                  `State`: the steps and the tables for sampling, within `max_bytes`
    options.py, stats.py      what a buffer is made with, and what it reports
    sampling/                 views, samplers, sum trees, and the drawing and building of a batch
    limiting/                 the rate limiter, and the arithmetic that Reverb's tables share
    steps/                    staging, rows, streams and episodes
    frames/                   the frame store, its index and its pages, in memory or as files
    codecs/                   each codec, the choice among them, and the rebuilding of stacks
    spec/                     nests, array specs, how each leaf is stored, and the layout of a row
    snapshots/                the bytes of a saved state, as a stream or a file
    threads/                  locks, the gate, waiting and helper threads
    paths.py                  users' files
    memory.py, limits.py      mapped memory, and checks of numbers
    tf_agents_import.py       the import of TF-Agents
    tensorflow_libraries.py   the search for TensorFlow's C interface
    jit/                      what kernels are compiled with
    errors.py                 the errors, and the logger

docs/architecture.md has the glossary and the rules that hold across these, and follows an add, a
sample and a save through them.
"""
