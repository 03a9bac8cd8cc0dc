"""The frame store: each distinct frame once, reference-counted, its payload in a page.

Pages are only ever appended to, and are dropped whole. Whoever holds a `Holdings` can therefore
read the payloads that were in it without a lock, whatever is evicted meanwhile.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core import memory
from replay_tf.core.books import Book
from replay_tf.core.decoding import decoded_frames
from replay_tf.core.encoders import FrameEncoder, Scheme
from replay_tf.core.kernels import index as kernels
from replay_tf.core.kernels.index import (
    BASE,
    BYTES,
    FILLED,
    FRAME_COUNT,
    IDS_ISSUED,
    LIVE,
    OPEN_PAGE,
    PAGE,
    PAYLOAD_SCHEME,
    PEAK_USERS,
    REFERENCE_COUNT,
    REFERENCES,
    ROOM,
    SCHEME,
    USERS,
    Index,
)
from replay_tf.core.kernels.runs import SLACK
from replay_tf.core.kernels.stacks import LENGTH, RAW, SOURCE_FIELDS, locate_array
from replay_tf.core.staging import StagedFrame

LARGEST_PAGE = 1 << 24
_SMALLEST_PAGE = 1 << 16
_PAGES_WANTED = 128
_DEAD_SHARE = 0.04  # Of live bytes: more dead space than this is won back by moving frames.
_MOVES_AT_ONCE = 8  # Pages; it bounds the pause.
_FEW_USERS = 1024


class Holdings(NamedTuple):
    """Replaced as a whole, so that an interruption leaves either the old or the new."""

    index: Index  # type: ignore[assignment]
    pages: tuple[np.ndarray | None, ...]
    schemes: tuple[Scheme, ...]  # Number 0 means raw; any other None is vacant.


class FrameStore:
    """Not thread-safe."""

    def __init__(self, encoder: FrameEncoder, largest_page: int = LARGEST_PAGE) -> None:
        self.encoder = encoder
        self._largest_page = largest_page
        index = Index(
            identities=np.zeros((0, 3), np.int64),
            places=np.zeros((0, 4), np.int32),
            table=np.zeros(1, np.int32),
            totals=np.zeros(kernels.TOTALS, np.int64),
            pages=np.zeros((1, 4), np.int64),
            schemes=np.zeros((1, 3), np.int64),
        )
        self.holdings = Holdings(index, (None,), (None,))
        self._seen, self._missing = np.zeros(1, np.int64), np.zeros(0, np.int64)

    def __len__(self) -> int:
        return int(self.holdings.index.totals[FRAME_COUNT])

    @property
    def references(self) -> int:
        return int(self.holdings.index.totals[REFERENCE_COUNT])

    def bytes_used(self) -> int:
        """Counts the open page as far as it is filled."""
        index, _, schemes = self.holdings
        entry_bytes = index.identities.itemsize * 3 + index.places.itemsize * 4
        books = {*self.encoder.open_books(), *(book for book in schemes if isinstance(book, Book))}
        return (
            int(index.totals[IDS_ISSUED] * entry_bytes + index.pages[:, FILLED].sum())
            + index.table.nbytes
            + sum(book.nbytes for book in books)
            + self.encoder.table_bytes()
        )

    def encode_missing(
        self, frames: Sequence[StagedFrame], digests: np.ndarray, payloads: np.ndarray
    ) -> int:
        """Gives payloads to the frames that are not stored, and returns how many those are.

        Store them before the next `tidy`.
        """
        if len(self._missing) < len(frames):
            self._seen = np.zeros(memory.power_of_two(2 * len(frames)), np.int64)
            self._missing = np.zeros(len(frames), np.int64)
        count = kernels.find_missing(
            self.holdings.index, digests, payloads, self._seen, self._missing
        )
        for number in self._missing[:count].tolist():
            payloads[number] = self._encode(frames[number])
        return count

    def number_of(self, scheme: Scheme) -> int:
        index, pages, schemes = self.holdings
        if scheme in schemes:
            return schemes.index(scheme)
        number = _vacancy(schemes)
        counts = _with_row(index.schemes, number, [source_book(scheme, number), 0, 0])
        self.holdings = Holdings(
            index._replace(schemes=counts), pages, _put(schemes, number, scheme)
        )
        return number

    def sources(self, frames: np.ndarray) -> np.ndarray:
        sources = np.empty((len(frames), SOURCE_FIELDS), np.int64)
        kernels.describe_all(self.holdings.index, frames.astype(np.int64), sources)
        return sources

    def page_bytes(self, live_bytes: int) -> int:
        return min(max(live_bytes // _PAGES_WANTED, _SMALLEST_PAGE), self._largest_page)

    def reserve(self, payloads: np.ndarray) -> bool:
        """Makes room for these payloads as new frames. Returns whether that took a new page."""
        index = self.holdings.index
        count = len(self) + int(np.count_nonzero(payloads[:, LENGTH]))
        if count > len(index.places):
            length, issued = memory.power_of_two(max(count, 64)), index.totals[IDS_ISSUED]
            index = index._replace(
                identities=memory.grown(index.identities, length, issued),
                places=memory.grown(index.places, length, issued),
            )
        if count > kernels.MAX_LOAD * len(index.table):
            index = index._replace(table=empty_table(count))
            kernels.fill_table(index)
        self.holdings = self.holdings._replace(index=index)
        return self._reserve_page(int(payloads[:, LENGTH].sum()))

    def tidy(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space. Frames that outlive their neighbours are moved out of its way."""
        self._retire_books()
        self._drop_unused()
        for _ in range(len(self.holdings.pages) if thoroughly else _MOVES_AT_ONCE):
            index = self.holdings.index
            dead = index.pages[:, FILLED] - index.pages[:, LIVE]
            dead[index.totals[OPEN_PAGE]] = 0
            if dead.sum() <= _DEAD_SHARE * index.pages[:, LIVE].sum() + dead.max() * (
                not thoroughly
            ):
                break
            frames = self._frames_where(
                PAGE, np.argmax(dead / np.maximum(index.pages[:, FILLED], 1))
            )
            payloads = self.sources(frames)
            payloads[:, PAYLOAD_SCHEME] = index.places[frames, SCHEME]
            self._move(frames, payloads)
            self._drop_unused()

    def check_invariants(self, references: np.ndarray) -> None:
        """`references` is how often the owner refers to each frame id."""
        index, pages, schemes = self.holdings
        issued = index.totals[IDS_ISSUED]
        places = index.places[:issued]
        live = places[:, BYTES] > 0
        assert np.array_equal(references, index.identities[:issued, REFERENCES]), "wrong counts"
        assert np.array_equal(references > 0, live), "a leaked or dangling frame"
        assert (len(self), self.references) == (live.sum(), references.sum()), "wrong totals"
        listed = np.sort(index.table[index.table > 0] - 1)
        assert np.array_equal(listed, np.flatnonzero(live)), "the table lists the wrong frames"
        places = places[live]
        live_bytes = np.bincount(places[:, PAGE], places[:, BYTES], len(pages))
        assert np.array_equal(live_bytes, index.pages[:, LIVE]), "wrong page totals"
        users = np.bincount(places[:, SCHEME], minlength=len(schemes))
        assert np.array_equal(users, index.schemes[:, USERS]), "wrong scheme totals"
        assert all(pages[page] is not None for page in np.flatnonzero(live_bytes)), "a lost page"
        assert all(schemes[1 + number] for number in np.flatnonzero(users[1:])), "a lost scheme"

    def _encode(self, frame: StagedFrame) -> tuple[int, int, int]:
        address, length, scheme = self.encoder.encode(frame)
        return address, length, self.number_of(scheme)

    def _frames_where(self, column: int, value: int | np.integer) -> np.ndarray:
        places = self.holdings.index.places[: self.holdings.index.totals[IDS_ISSUED]]
        frames = np.flatnonzero(places[:, column] == value)
        return frames[places[frames, BYTES] > 0]

    def _move(self, frames: np.ndarray, payloads: np.ndarray) -> None:
        self._reserve_page(int(payloads[:, LENGTH].sum()))
        kernels.move(self.holdings.index, frames, payloads)

    def _reserve_page(self, size: int) -> bool:
        index, pages, schemes = self.holdings
        open_page = index.pages[index.totals[OPEN_PAGE]]
        if open_page[FILLED] + size <= open_page[ROOM]:
            return False
        room = max(self.page_bytes(int(index.pages[:, LIVE].sum())), size)
        page = memory.lazy_zeros(room + SLACK)
        number = _vacancy(pages)
        totals = index.totals.copy()
        totals[OPEN_PAGE] = number
        table = _with_row(index.pages, number, [locate_array(page), room, 0, 0])
        index = index._replace(totals=totals, pages=table)
        self.holdings = Holdings(index, _put(pages, number, page), schemes)
        return True

    def _retire_books(self) -> None:
        """Encodes the last few users of an old book anew, so that it can go."""
        index, _, schemes = self.holdings
        open_books = self.encoder.open_books()
        for number, book in enumerate(schemes):
            users, peak = index.schemes[number, [USERS, PEAK_USERS]]
            if not isinstance(book, Book) or book in open_books:
                continue
            if 0 < users <= max(min(peak // 16, _FEW_USERS), book.count // 2):
                frames = self._frames_where(SCHEME, number)
                staged = StagedFrame.blank(book.frame_bytes)
                portions = decoded_frames(self.sources(frames), book.frame_bytes, schemes)
                for frame, data in zip(frames, (row for rows in portions for row in rows)):
                    staged.data[:] = data.data
                    self._move(np.array([frame]), np.array([self._encode(staged)], np.int64))
                return  # One at a time bounds the pause.

    def _drop_unused(self) -> None:
        index, pages, schemes = self.holdings
        kept = index.pages[:, LIVE] > 0
        kept[index.totals[OPEN_PAGE]] = True
        used = index.schemes[:, USERS] > 0
        self.holdings = Holdings(
            index._replace(
                pages=index.pages * kept[:, None], schemes=index.schemes * used[:, None]
            ),
            tuple(page if keep else None for page, keep in zip(pages, kept.tolist())),
            tuple(scheme if use else None for scheme, use in zip(schemes, used.tolist())),
        )


def source_book(scheme: Scheme, number: int) -> int:
    """What a source has as its BOOK, for a scheme that is at `number` in a list of them."""
    if scheme is None:
        return RAW
    return scheme.address if isinstance(scheme, Book) else -number


def empty_table(frames: int) -> np.ndarray:
    return memory.lazy_zeros(memory.power_of_two(max(frames / kernels.MAX_LOAD, 128)), np.int32)


def page_table(pages: list[np.ndarray]) -> np.ndarray:
    """The index's table for full pages, after the empty one that is number 0."""
    table = np.zeros((len(pages) + 1, 4), np.int64)
    table[1:, BASE] = [locate_array(page) for page in pages]
    table[1:, ROOM] = table[1:, FILLED] = table[1:, LIVE] = [len(page) - SLACK for page in pages]
    return table


def _vacancy(items: tuple) -> int:
    return next((at for at in range(1, len(items)) if items[at] is None), len(items))


def _put(items: tuple, at: int, item: object) -> tuple:
    return (*items[:at], item, *items[at + 1 :])


def _with_row(table: np.ndarray, at: int, row: list[int]) -> np.ndarray:
    return np.concatenate([table[:at], np.array([row], np.int64), table[at + 1 :]])
