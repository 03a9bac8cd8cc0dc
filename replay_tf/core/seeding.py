"""Seeds a buffer's draws, and gives each child process that gets a copy draws of its own."""

import os
import weakref

from replay_tf.core.sampling import generators
from replay_tf.core.state import StateGate


class Seeding:
    """Knows which child process a copy of a buffer is in, and seeds the copy accordingly."""

    def __init__(self, gate: StateGate) -> None:
        self._gate = gate
        self.children = 0  # How many processes have been given a copy.
        self._ancestry: tuple[int, ...] = ()  # Which child this copy is, in each generation.
        _all_seedings.add(self)

    def reseed(self, seed: int | None) -> None:
        """Starts the draws anew from a seed."""
        random = generators.seeded_random(seed, self._ancestry)
        self._gate.exclusively(lambda: self._gate.state.set_random(random))

    def become_child(self, number: int) -> None:
        """Gives this copy, in a new process, draws that differ from its parent's and siblings'."""
        self._ancestry += (number,)
        self.children = 0
        self.reseed(generators.random_state(self._gate.state.random)["state"])


_all_seedings: weakref.WeakSet[Seeding] = weakref.WeakSet()


def _count_child() -> None:
    for seeding in list(_all_seedings):
        seeding.children += 1


def _start_child() -> None:
    for seeding in list(_all_seedings):
        seeding.become_child(seeding.children)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_child, after_in_child=_start_child)
