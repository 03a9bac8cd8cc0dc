"""The frame store: each distinct frame once, reference-counted, its payload in a page.

Pages are only ever appended to, and are dropped whole. Whoever holds a `Holdings` can therefore
read the payloads that were in it without a lock, whatever is evicted meanwhile.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core.compression.copy_runs import Book
from replay_tf.core.compression.decoding import decoded_frames, packed_payloads
from replay_tf.core.compression.encoder import FrameEncoder, Scheme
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
    REFERENCE_COUNT,
    REFERENCES,
    RELISTED,
    ROOM,
    SCHEME,
    USERS,
    Index,
)
from replay_tf.core.kernels.runs import SLACK
from replay_tf.core.kernels.stacks import BOOK, LENGTH, RAW, SOURCE_FIELDS, locate_array
from replay_tf.core.store import pages as paging
from replay_tf.core.store.staging import StagedFrame
from replay_tf.core.support import memory

_FEW_USERS = 1024
_ENTRY_BYTES = 40  # An id's identity and its place.
# Up to this many frames, an add can afford to copy the whole index, or to fill a new table.
_MOST_REBUILT = 1 << 18
_MOST_SET_ASIDE = 1 << 26
NO_TABLE = np.zeros(0, np.int32)


class Holdings(NamedTuple):
    """Replaced as a whole, so that an interruption leaves either the old or the new."""

    index: Index  # type: ignore[assignment]
    pages: tuple[np.ndarray | None, ...]
    schemes: tuple[Scheme, ...]  # Number 0 means raw; any other None is vacant.


class FrameStore:
    """Not thread-safe."""

    def __init__(
        self,
        encoder: FrameEncoder,
        largest_page: int = paging.LARGEST_PAGE,
        most_frames: int = _MOST_SET_ASIDE,
    ) -> None:
        self.encoder = encoder
        self._largest_page, self._most_frames = largest_page, min(most_frames, _MOST_SET_ASIDE)
        index = Index(
            identities=np.zeros((0, 3), np.int64),
            places=np.zeros((0, 4), np.int32),
            table=np.zeros(table_cells(0), np.int32),
            next_table=NO_TABLE,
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
        total = int(index.totals[IDS_ISSUED]) * _ENTRY_BYTES + kernels.filled_bytes(index.pages)
        total += index.table.nbytes + index.next_table.nbytes
        books = {book for book in schemes if isinstance(book, Book)}
        for writer in self.encoder.writers():
            books.add(writer.book)
            total += writer.table_bytes
        return total + sum([book.nbytes for book in books])

    def spare_index_bytes(self) -> int:
        """What renumbering the frames and then `shrink_index` would win back."""
        index = self.holdings.index
        spare_cells = len(index.table) + len(index.next_table) - self._roomy_cells()
        spare_ids = int(index.totals[IDS_ISSUED]) - len(self)
        return spare_ids * _ENTRY_BYTES + max(spare_cells, 0) * index.table.itemsize

    def shrink_index(self) -> None:
        """For ids that have no gaps."""
        index = self._with_entries_for(len(self))
        if len(index.table) + len(index.next_table) > self._roomy_cells():
            index = _with_filled_table(index, self._roomy_cells())
        self.holdings = self.holdings._replace(index=index)

    def entries_for(self, frames: int) -> tuple[np.ndarray, np.ndarray]:
        """Blank identities and places. Large ones set address space aside, so as not to move."""

        def blank(length: int) -> tuple[np.ndarray, np.ndarray]:
            return memory.lazy_zeros((length, 3), np.int64), memory.lazy_zeros(
                (length, 4), np.int32
            )

        if _MOST_REBUILT < frames < self._most_frames:
            with contextlib.suppress(MemoryError):  # The system may limit address space.
                return blank(self._most_frames)
        return blank(memory.power_of_two(max(frames, 64)))

    def encode_missing(
        self, frames: Sequence[StagedFrame], digests: np.ndarray, payloads: np.ndarray
    ) -> int:
        """Gives payloads to the frames that are not stored, and returns how many those are.

        Store them before the next `tidy`.
        """
        missing = self._find_missing(digests, payloads)
        for number in missing:
            payloads[number] = self._encode(frames[number])
        return len(missing)

    def adopt(
        self, digests: np.ndarray, foreign: np.ndarray, schemes: Sequence[Scheme], with_books: bool
    ) -> tuple[np.ndarray, list]:
        """As `encode_missing`, for payloads whose scheme is a number into `schemes`.

        Returns payloads, and what they point into besides. Unless `with_books`, those that refer
        to a book are encoded anew.
        """
        payloads, owners = foreign.copy(), []
        missing = np.array(self._find_missing(digests, payloads), np.int64)
        for number, scheme in enumerate(schemes):
            own = missing[foreign[missing, PAYLOAD_SCHEME] == number]
            if isinstance(scheme, Book) and not with_books:
                for at, payload in zip(own, self._encoded_anew(foreign[own], scheme)):
                    owners.append(packed_payloads(payload))
                    payloads[at] = locate_array(owners[-1]), *payload[0, LENGTH:]
            elif len(own):
                payloads[own] = foreign[own]
                payloads[own, PAYLOAD_SCHEME] = self.number_of(scheme)
        return payloads, owners

    def number_of(self, scheme: Scheme) -> int:
        index, pages, schemes = self.holdings
        if scheme in schemes:
            return schemes.index(scheme)
        number = _vacancy(schemes)
        counts = paging.with_row(index.schemes, number, [source_book(scheme, number), 0, 0])
        self.holdings = Holdings(
            index._replace(schemes=counts), pages, _put(schemes, number, scheme)
        )
        return number

    def sources(self, frames: np.ndarray) -> np.ndarray:
        sources = np.empty((len(frames), SOURCE_FIELDS), np.int64)
        kernels.describe_all(self.holdings.index, frames.astype(np.int64), sources)
        return sources

    def page_bytes(self, live_bytes: int) -> int:
        return paging.page_bytes(live_bytes, self._largest_page)

    def reserve(self, payloads: np.ndarray) -> bool:
        """Makes room for these payloads as new frames. Returns whether that took a new page."""
        self._switch_tables()
        index = self.holdings.index
        count = len(self) + int(np.count_nonzero(payloads[:, LENGTH]))
        if count > len(index.places):
            index = self._with_entries_for(count)
        load = count / len(index.table)
        if load > (kernels.MAX_LOAD_WHILE_GROWING if count > _MOST_REBUILT else kernels.MAX_LOAD):
            index = _with_filled_table(index, table_cells(count))
        elif load > kernels.MAX_LOAD and not len(index.next_table):
            index.totals[RELISTED] = 0
            index = index._replace(next_table=memory.lazy_zeros(table_cells(count), np.int32))
        self.holdings = self.holdings._replace(index=index)
        return self._reserve_page(int(payloads[:, LENGTH].sum()))

    def tidy(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space. Frames that outlive their neighbours are moved out of its way."""
        self._switch_tables()
        for book, users, peak in self.closed_books():
            if users <= max(min(peak // 16, _FEW_USERS), book.count // 2):
                self.retire(book)
                break  # One at a time bounds the pause.
        self._drop_unused()
        for _ in range(len(self.holdings.pages) if thoroughly else paging.MOVES_AT_ONCE):
            index = self.holdings.index
            page = paging.page_to_empty(index.pages, index.totals[OPEN_PAGE], thoroughly)
            if page is None:
                break
            frames = self._frames_where(PAGE, page)
            payloads = self.sources(frames)
            payloads[:, PAYLOAD_SCHEME] = index.places[frames, SCHEME]
            self._move(frames, payloads, page)
            self._drop_unused()

    def closed_books(self) -> list[tuple[Book, int, int]]:
        """The books in use that the encoder is not writing, with their users now and at most."""
        index, _, schemes = self.holdings
        open_books = self.encoder.open_books()
        return [
            (book, users, peak)
            for book, (users, peak) in zip(schemes, index.schemes[:, USERS:].tolist())
            if users and isinstance(book, Book) and book not in open_books
        ]

    def retire(self, book: Book) -> None:
        """Encodes the users of a closed book anew, so that the next `tidy` drops it."""
        frames = self._frames_where(SCHEME, self.number_of(book))
        for frame, payload in zip(frames, self._encoded_anew(self.sources(frames), book)):
            self._move(np.array([frame]), payload)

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
        if len(index.next_table):
            relisted = np.sort(index.next_table[index.next_table > 0] - 1)
            assert np.array_equal(relisted, listed[listed < index.totals[RELISTED]]), (
                "a wrong table"
            )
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

    def _encoded_anew(self, sources: np.ndarray, book: Book) -> Iterator[np.ndarray]:
        """For each of a book's payloads, a list of one, which is valid until the next."""
        staged, sources = StagedFrame.blank(book.frame_bytes), sources.copy()
        sources[:, BOOK] = book.address
        for portion in decoded_frames(sources, book.frame_bytes, ()):
            for frame in portion:
                staged.data[:] = frame.data
                yield np.array([self._encode(staged)], np.int64)

    def _find_missing(self, digests: np.ndarray, payloads: np.ndarray) -> list[int]:
        if len(self._missing) < len(digests):
            self._seen = np.zeros(memory.power_of_two(2 * len(digests)), np.int64)
            self._missing = np.zeros(len(digests), np.int64)
        count = kernels.find_missing(
            self.holdings.index, digests, payloads, self._seen, self._missing
        )
        return self._missing[:count].tolist()

    def _roomy_cells(self) -> int:
        """For a table that the next few frames will not outgrow."""
        return table_cells(len(self) + len(self) // 8)

    def _with_entries_for(self, frames: int) -> Index:
        index = self.holdings.index
        (identities, places), issued = self.entries_for(frames), index.totals[IDS_ISSUED]
        identities[:issued], places[:issued] = index.identities[:issued], index.places[:issued]
        return index._replace(identities=identities, places=places)

    def _switch_tables(self) -> None:
        index = self.holdings.index
        if len(index.next_table) and index.totals[RELISTED] == index.totals[IDS_ISSUED]:
            index = index._replace(table=index.next_table, next_table=NO_TABLE)
            self.holdings = self.holdings._replace(index=index)

    def _frames_where(self, column: int, value: int | np.integer) -> np.ndarray:
        places = self.holdings.index.places[: self.holdings.index.totals[IDS_ISSUED]]
        frames = np.flatnonzero(places[:, column] == value)
        return frames[places[frames, BYTES] > 0]

    def _move(self, frames: np.ndarray, payloads: np.ndarray, emptied: int | None = None) -> None:
        self._reserve_page(int(payloads[:, LENGTH].sum()), emptied)
        kernels.move(self.holdings.index, frames, payloads)

    def _reserve_page(self, size: int, emptied: int | None = None) -> bool:
        index, pages, schemes = self.holdings
        if paging.has_room(index.pages, index.totals[OPEN_PAGE], size, emptied):
            return False
        room = max(self.page_bytes(int(index.pages[:, LIVE].sum())), size)
        page = memory.lazy_zeros(room + SLACK)
        number = _vacancy(pages)
        totals = index.totals.copy()
        totals[OPEN_PAGE] = number
        table = paging.with_row(index.pages, number, [locate_array(page), room, 0, 0])
        index = index._replace(totals=totals, pages=table)
        self.holdings = Holdings(index, _put(pages, number, page), schemes)
        return True

    def _drop_unused(self) -> None:
        index, pages, schemes = self.holdings
        kept = paging.pages_in_use(index.pages, index.totals[OPEN_PAGE])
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


def table_cells(frames: int) -> int:
    return memory.power_of_two(max(frames / kernels.MAX_LOAD, 128))


def _with_filled_table(index: Index, cells: int) -> Index:
    index = index._replace(table=memory.lazy_zeros(cells, np.int32), next_table=NO_TABLE)
    kernels.fill_table(index)
    return index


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
