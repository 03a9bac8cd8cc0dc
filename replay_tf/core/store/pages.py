"""Pages, of payloads or of rows: where they come from, their table, and their upkeep.

A page is only ever appended to, and is dropped whole, so a reader needs no more than a reference.
"""

import itertools
from typing import NamedTuple

import numpy as np

from replay_tf.core.support import memory

LARGEST_PAGE = 1 << 24
MOVES_AT_ONCE = 8  # Pages; it bounds the pause.
_SMALLEST_PAGE = 1 << 16
_PAGES_WANTED = 128
_DEAD_SHARE = 0.04  # Of live bytes: more dead space than this is won back by moving the rest.


class Page(NamedTuple):
    id: int  # Unlike its number in a table, no other page of this allocator ever has it.
    data: np.ndarray


class PageAllocator:
    """Gives pages for payloads, in memory. It serves a buffer through every clear and restore."""

    def __init__(self) -> None:
        self._ids = itertools.count()

    def allocate(self, size: int) -> Page:
        return Page(next(self._ids), memory.lazy_zeros(size))


def page_bytes(live_bytes: int, largest: int) -> int:
    return min(max(live_bytes // _PAGES_WANTED, _SMALLEST_PAGE), largest)


def page_to_empty(table: np.ndarray, open_page: int, thoroughly: bool) -> int | None:
    """The page that is most worth moving out of, if too much space is dead.

    Unless `thoroughly`, the open page is left out, and one more is allowed for: the oldest, which
    is emptying by itself.
    """
    dead = table["filled"] - table["live"]
    dead[open_page] *= thoroughly
    if dead.sum() <= _DEAD_SHARE * table["live"].sum() + dead.max() * (not thoroughly):
        return None
    return int(np.argmax(dead / np.maximum(table["filled"], 1)))


def has_room(table: np.ndarray, open_page: int, size: int, emptied: int | None) -> bool:
    """Whether the open page takes `size` more bytes, which may be moving out of `emptied`."""
    return open_page != emptied and size <= table["room"][open_page] - table["filled"][open_page]


def pages_in_use(table: np.ndarray, open_page: int) -> np.ndarray:
    in_use = table["live"] > 0
    in_use[open_page] = True
    return in_use


def with_row(table: np.ndarray, at: int, row: tuple) -> np.ndarray:
    """A copy, one row longer if `at` is its end."""
    table = memory.grown(table, max(len(table), at + 1), len(table))
    table[at] = row
    return table
