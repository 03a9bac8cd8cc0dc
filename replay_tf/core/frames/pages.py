"""Pages, of payloads or of rows: where they come from, their table, and their upkeep.

A page is only ever appended to, and is dropped whole, so a reader needs no more than a reference.
"""

import dataclasses
import itertools
import threading
from collections.abc import Sequence

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.payloads import ReadsAhead
from replay_tf.core.snapshots.saving import Manifest, misfit

LARGEST_PAGE = 1 << 24
MOVES_AT_ONCE = 8  # Pages; it bounds the pause.
_SMALLEST_PAGE = 1 << 16
_PAGES_WANTED = 128
_DEAD_SHARE = 0.04  # Of live bytes: more dead space than this is won back by moving the rest.


@dataclasses.dataclass(frozen=True, eq=False)
class PageFile:
    """It is not removed while this object lives."""

    name: str
    size: int  # Of its payloads.
    checksum: str


@dataclasses.dataclass(eq=False)
class Page:
    id: int  # Unlike its number in a table, no other page of this allocator ever has it.
    data: np.ndarray
    file: PageFile | None = None  # Once it is sealed. `data` is then that file, mapped.


class PageAllocator:
    """Gives pages for payloads, in memory. It serves a buffer through every clear and restore.

    All but `allocate` is for those in `disk/`, which keep pages as files.
    """

    directory: str | None = None
    read_ahead: ReadsAhead | None = None

    def __init__(self) -> None:
        self._ids = itertools.count()

    def allocate(self, size: int) -> Page:
        return Page(next(self._ids), memory.lazy_zeros(size))

    def close(self, page: Page, filled: int) -> None:
        """Nothing more will be appended to it. It does not fail."""

    def flush(self) -> None:
        """Seals the closed pages, or raises. Call it before a change, so that it can refuse it."""

    def sweep(self) -> None:
        """Removes the files that nothing needs any more."""

    def can_refer(self) -> bool:
        """Whether a snapshot may refer to files, in place of holding their pages."""
        return False

    def keep(self, pages: Sequence[Page]) -> None:
        """Syncs the sealed pages of this thread's snapshot, and holds them until `note_save`."""

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        """Keeps the files of that thread's snapshot for as long as `prefix` holds it."""

    def note_restore(self, prefix: str) -> None:
        """Does the same for the snapshot that this thread has just restored."""

    def finish_save(self) -> None:
        """Frees what this thread's last checkpoint has displaced. The thread must not be saving."""

    def reopen(self, file: PageFile, saved_in: str) -> Page:
        """A page that a snapshot refers to. Use it only after `verify`."""
        raise misfit(f"its frames are in files, such as {file.name}; pass directory={saved_in!r}")

    def verify(self, file: PageFile) -> None:
        """Raises unless it holds what it was written with."""

    def restored(self, saved: Manifest) -> None:
        """A snapshot has been put in place. `saved` is its frame store's manifest."""

    def release(self) -> None:
        """Lets another buffer have the folder. The pages stay readable."""

    def abandon(self) -> None:
        """As `release`, and removes the files that no save needs."""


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
