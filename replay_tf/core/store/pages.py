"""What the pages of payloads and the pages of rows have in common: their table and their upkeep.

A page is only ever appended to, and is dropped whole, so a reader needs no more than a reference.
"""

import numpy as np

from replay_tf.core.kernels.index import FILLED, LIVE, ROOM

LARGEST_PAGE = 1 << 24
MOVES_AT_ONCE = 8  # Pages; it bounds the pause.
_SMALLEST_PAGE = 1 << 16
_PAGES_WANTED = 128
_DEAD_SHARE = 0.04  # Of live bytes: more dead space than this is won back by moving the rest.


def page_bytes(live_bytes: int, largest: int) -> int:
    return min(max(live_bytes // _PAGES_WANTED, _SMALLEST_PAGE), largest)


def page_to_empty(table: np.ndarray, open_page: int, thoroughly: bool) -> int | None:
    """The page that is most worth moving out of, if too much space is dead.

    Unless `thoroughly`, the open page is left out, and one more is allowed for: the oldest, which
    is emptying by itself.
    """
    dead = table[:, FILLED] - table[:, LIVE]
    dead[open_page] *= thoroughly
    if dead.sum() <= _DEAD_SHARE * table[:, LIVE].sum() + dead.max() * (not thoroughly):
        return None
    return int(np.argmax(dead / np.maximum(table[:, FILLED], 1)))


def has_room(table: np.ndarray, open_page: int, size: int, emptied: int | None) -> bool:
    """Whether the open page takes `size` more bytes, which may be moving out of `emptied`."""
    return open_page != emptied and table[open_page, FILLED] + size <= table[open_page, ROOM]


def pages_in_use(table: np.ndarray, open_page: int) -> np.ndarray:
    in_use = table[:, LIVE] > 0
    in_use[open_page] = True
    return in_use


def with_row(table: np.ndarray, at: int, row: list[int]) -> np.ndarray:
    return np.concatenate([table[:at], np.array([row], np.int64), table[at + 1 :]])
