"""Pages: where those for payloads come from, and how a table of pages is kept compact.

A page is only ever appended to, and is dropped whole, so a reader needs no more than a reference.
It is *open* while it is appended to, and then *closed*. In a buffer with a directory, a closed page
is then *sealed*: it is written to a file, which is mapped in the place of its memory.

The functions here work on a table of `index_kernels.PAGE` records, of payloads or of rows.
"""

import dataclasses
import threading
from collections.abc import Sequence

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs.payloads import Payloads, ReadsAhead
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.snapshots.saving import Body, Manifest, Reading, misfit

LARGEST_PAGE = 1 << 24
MOVES_AT_ONCE = 8  # An add empties at most so many pages, which bounds its pause.
_SMALLEST_PAGE = 1 << 16
_PAGES_WANTED = 128
_DEAD_SHARE = 0.04  # Pages are compacted when their dead bytes pass this share of the live ones.


@dataclasses.dataclass(frozen=True, eq=False)
class PageFile:
    """The file of a sealed page, which is not removed while this object lives."""

    name: str
    size: int  # The bytes of its payloads. SLACK more follow them.
    checksum: str


class Page:
    """Memory for `room` bytes of payloads, and for the SLACK bytes that a decoder may read on."""

    def __init__(self, data: np.ndarray) -> None:
        self.data = data
        self.address = locate_array(data)
        self.room = len(data) - SLACK
        self.file: PageFile | None = None  # It is set when the page is sealed.
        self.is_mapped = False  # It is a slice of a saved file.


class PageAllocator:
    """Gives a buffer its pages for payloads, through every clear and restore.

    This one keeps them in memory, and so has nothing to do but `allocate`. The other methods are
    the events that matter to those in `disk/`, which keep pages as files or map a saved one.
    """

    directory: str | None = None
    read_ahead: ReadsAhead | None = None
    is_mapping = False  # The snapshot that is being read is to be mapped.
    regions_address = 0  # With a mapped file, this is what the kernel `unchecked_region` takes.

    def allocate(self, room: int) -> Page:
        return Page(memory.lazy_zeros(room + SLACK))

    def close(self, page: Page, filled: int) -> None:
        """Notes that nothing more will be appended to a page. It never fails."""

    def flush(self) -> None:
        """Seals the closed pages. Call it before a change, which a failed write then refuses."""

    def sweep(self) -> None:
        """Removes the files that nothing needs any more."""

    def release(self) -> None:
        """Lets another buffer have the folder. The pages stay readable."""

    def abandon(self) -> None:
        """Removes the files that no checkpoint needs, and lets another buffer have the folder."""

    # A checkpoint calls the next four, in this order.

    def can_refer(self) -> bool:
        """Tells whether a checkpoint may name the files of pages, in place of holding them."""
        return False

    def keep(self, pages: Sequence[Page]) -> None:
        """Syncs the sealed pages of this thread's snapshot, and keeps them until `note_save`."""

    def note_save(self, prefix: str, thread: threading.Thread) -> None:
        """Keeps the files of a thread's snapshot for as long as its checkpoint is at `prefix`."""

    def finish_save(self) -> None:
        """Frees what this thread's last checkpoint has displaced. The thread must not be saving."""

    # A restore calls the next four, in this order.

    def reopen(self, file: PageFile, saved_in: str) -> Page:
        """Maps a file that a snapshot names. Its bytes are not to be trusted before `verify`."""
        raise misfit(f"its frames are in files, such as {file.name}; pass directory={saved_in!r}")

    def verify(self, file: PageFile) -> None:
        """Raises a `SnapshotError` unless a file still holds what was written to it."""

    def restored(self, saved: Manifest) -> None:
        """Notes that a snapshot is now in use. `saved` is the manifest of its frame store."""

    def note_restore(self, prefix: str) -> None:
        """Keeps the files that this thread restored for as long as their checkpoint is there."""

    # A mapped file has the next three, which are called in this order.

    def map_payloads(
        self, manifest: Manifest, body: Body, payload_refs: np.ndarray, largest_page: int
    ) -> Reading[list[Page]]:
        """Points `payload_refs` into the snapshot's own file, and returns its payloads as pages."""
        raise NotImplementedError

    def check_later(self, frames: Payloads, sizes: np.ndarray) -> bool:
        """Takes on the checks of a snapshot's frames, which have these sizes, and tells if so."""
        return False

    def check(self, payload_refs: np.ndarray) -> None:
        """Raises a `SnapshotError` if one of these payloads is in a damaged part of the file."""


def page_bytes(live_bytes: int, largest: int) -> int:
    return min(max(live_bytes // _PAGES_WANTED, _SMALLEST_PAGE), largest)


def page_to_empty(table: np.ndarray, open_page: int, thoroughly: bool) -> int | None:
    """Returns the page with the largest share of dead space, if there is too much of that in all.

    Unless `thoroughly`, the open page is left out, and the dead space of one more is allowed for.
    That is usually the oldest, which eviction is emptying anyway.
    """
    dead = table["filled"] - table["live"]
    allowed = _DEAD_SHARE * table["live"].sum()
    if not thoroughly:
        dead[open_page] = 0
        allowed += dead.max()
    if dead.sum() <= allowed:
        return None
    return int(np.argmax(dead / np.maximum(table["filled"], 1)))


def has_room(table: np.ndarray, open_page: int, size: int, emptied: int | None) -> bool:
    """Tells whether the open page takes `size` more bytes. It takes none while it is `emptied`."""
    return open_page != emptied and size <= table["room"][open_page] - table["filled"][open_page]


def pages_in_use(table: np.ndarray, open_page: int) -> np.ndarray:
    in_use = table["live"] > 0
    in_use[open_page] = True
    return in_use


def with_row(table: np.ndarray, at: int, row: tuple) -> np.ndarray:
    """Returns a copy of a table with one row set. It is a row longer if `at` is the table's end."""
    table = memory.grown(table, max(len(table), at + 1), len(table))
    table[at] = row
    return table
