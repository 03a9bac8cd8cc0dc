"""Gives each child process that gets a copy of a buffer its own random draws."""

import os
import weakref
from typing import Protocol


class Inherited(Protocol):
    """Something with a random generator, which child processes may inherit."""

    children: int  # How many processes have been given a copy.

    def draw_as_child(self) -> None:
        """Makes this copy draw as the latest of those children, and as no other."""


_inherited: weakref.WeakSet[Inherited] = weakref.WeakSet()


def follow_forks(owner: Inherited) -> None:
    """Counts every fork as a child of `owner`, and tells the copy in that child."""
    _inherited.add(owner)


def _count_child() -> None:
    for owner in list(_inherited):
        owner.children += 1


def _start_child() -> None:
    for owner in list(_inherited):
        owner.draw_as_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_child, after_in_child=_start_child)
