"""What kernels are compiled with: decorators, intrinsics, structs and the cache.

When you write a kernel:

- It trusts its arguments and allocates nothing. Its tables are record arrays, whose fields are
  named where each is defined. If it may run without Python, it takes its arguments by address,
  packed by `structs.py`.
- It is cached on disk under a hash of its file and of all that the file imports. So import what it
  uses at the top of the file, by its absolute name.
- `NUMBA_BOUNDSCHECK=1` also checks the vector accesses. The exception is the predictions of the
  difference codec, which `tests/endurance/payload_fuzzing.py` checks by their effect.
- Vector code is portable LLVM IR, with wider forms for AVX-512. Tests run the portable form with
  `NUMBA_CPU_NAME=generic`.

A *compiled method* of a view or a codec is a plain function or `@staticmethod`, with no other
decorator. It is compiled at its first use, and kernels call it by address. A view's `setting` is a
number, or the address of a tuple that a `Struct` has packed. Like any kernel it can allocate
nothing, so use loops: make no new arrays, and assign no array to a slice of another.

A few places use private names of Numba, LLVM or Python:

    cache.py           checks Numba's cache entries
    decorators.py      compiles a subroutine once for all constants
    callbacks.py       calls compiled code by address
    threads/locks.py   holds the compiler and LLVM across a fork, and resets locks
    threads/gate.py    asks a lock for its owner

A test fails if those names change, except that the one in `decorators.py` may only make compiling
slower.
"""
