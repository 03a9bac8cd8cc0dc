"""One class for each view, which says where its items start and what they hold.

To add a view:

1. Write a frozen dataclass that extends `View`, in a new file here. The top of `base.py` says what
   it must provide. `windows.py` is the shortest example, and `chunk.py` has outputs that each take
   a range of rows. `tests/core/sampling/test_new_view.py` has a view that chooses its own starts
   and rows, with a setting and a computed output.
2. While you write its compiled methods, set `NUMBA_BOUNDSCHECK=1`, so that `copy_row` raises for a
   row that is not stored. `core/jit/__init__.py` has the rules for such methods.
3. To make it public, list it and its batch's class in `replay_tf/__init__.pyi` and in
   `docs/reference/views.md`. Name it in the error message of `sampling/plans.py` and in
   `docs/views.md`, and teach it to `tests/oracle.py`.
"""
