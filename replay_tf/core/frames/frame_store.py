"""The frame store: each distinct frame once, reference-counted, its payload in a page."""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from replay_tf.core import memory
from replay_tf.core.codecs import packing, strings
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary, StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads, codec_table, joined, total_length
from replay_tf.core.frames import frame_index, index_kernels, saved_pages
from replay_tf.core.frames import pages as paging
from replay_tf.core.frames.frame_index import MOST_SET_ASIDE, total
from replay_tf.core.frames.index_kernels import PAGE, PLACE, Index
from replay_tf.core.frames.pages import Page, PageAllocator
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.jit.vectors import SLACK
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, SavedState, count_in, damaged
from replay_tf.core.spec.row_format import STRING

_FEW_USERS = 1024
_MAX_FRAMES = (1 << 31) - 1


class _Tables(NamedTuple):
    """Replaced as a whole, so that an interruption leaves either the old or the new."""

    index: Index  # type: ignore[assignment]
    pages: tuple[Page | None, ...]  # By number, as the codecs are. Number 0 is never reused.
    codecs: tuple[Codec, ...]


class FrameStore:
    """Not thread-safe. The `Payloads` that it gives stay readable, whatever is evicted later."""

    def __init__(
        self,
        encoder: FrameEncoder,
        allocator: PageAllocator,
        largest_page: int = paging.LARGEST_PAGE,
        most_frames: int = MOST_SET_ASIDE,
    ) -> None:
        self.encoder, self._allocator = encoder, allocator
        self._largest_page, self._most_frames = largest_page, min(most_frames, MOST_SET_ASIDE)
        self._tables = _Tables(frame_index.empty(), (None,), (UNCOMPRESSED,))
        self._seen, self._missing = np.zeros(1, np.int64), np.zeros(0, np.int64)

    def __len__(self) -> int:
        return total(self.index, "frames")

    @property
    def index(self) -> Index:
        return self._tables.index

    @property
    def identities(self) -> np.ndarray:
        """Of every id that has been issued."""
        return self.index.identities[: total(self.index, "ids_issued")]

    def bytes_used(self) -> int:
        """Counts the open page as far as it is filled."""
        index, _, codecs = self._tables
        used = frame_index.bytes_used(index) + index_kernels.filled_bytes(index.pages)
        dictionaries = {codec.dictionary for codec in codecs if codec.dictionary}
        for writer in self.encoder.writers():
            dictionaries.add(writer.dictionary)
            used += writer.runs.table_bytes
        return used + sum([dictionary.bytes_used for dictionary in dictionaries])

    def bytes_on_disk(self) -> int:
        """The part of `bytes_used` that is in files."""
        pages = self._tables.pages if self._allocator.directory else ()
        return sum(page.file.size for page in pages if page and page.file)

    def shrink_index(self) -> None:
        self._use(frame_index.shrunk(self.index, self._most_frames))

    def encode_missing(
        self,
        frames: Sequence[StagedFrame],
        digests: np.ndarray,
        payload_refs: np.ndarray,
        ready: np.ndarray | None = None,
    ) -> int:
        """Gives payload_refs to the frames that are not stored, and returns how many it compressed.

        Those that have a source in `ready` get that. Store them before the next `compact`.
        """
        missing = self._find_missing(digests, payload_refs)
        if ready is not None:
            missing = missing[: index_kernels.take_ready(missing, ready, payload_refs)]
        for number in missing.tolist():
            payload_refs[number] = self._encode(frames[number])
        return len(missing)

    def adopt(self, digests: np.ndarray, foreign: Payloads, with_dictionaries: bool) -> Payloads:
        """As `encode_missing`. Unless `with_dictionaries`, payloads that need a dictionary are encoded anew."""
        payload_refs, owners = foreign.payload_refs.copy(), [foreign.owners]
        missing = self._find_missing(digests, payload_refs)
        for number, codec in enumerate(foreign.codecs):
            own = missing[foreign.payload_refs["codec"][missing] == number]
            if codec.dictionary and not with_dictionaries:
                for at, source in zip(own, self._encoded_anew(foreign.at(own), codec.dictionary)):
                    owners.append(copy := joined(source))
                    payload_refs[at], payload_refs["address"][at] = source[0], locate_array(copy)
            elif len(own):
                payload_refs[own], payload_refs["codec"][own] = (
                    foreign.payload_refs[own],
                    self._number_of(codec),
                )
        return Payloads(payload_refs, self._tables.codecs, owners)

    def payloads_at(self, payload_refs: np.ndarray) -> Payloads:
        """For payload_refs that a kernel has just found in the index."""
        index, pages, codecs = self._tables
        return Payloads(payload_refs, codecs, pages, index.codecs, self._allocator.read_ahead)

    def payloads_of(self, frames: np.ndarray) -> Payloads:
        return self.payloads_at(_payload_refs(self.index, frames))

    def reserve(self, payload_refs: np.ndarray) -> bool:
        """Makes room for these payloads as new frames. Returns whether that took a new page."""
        self._use(frame_index.with_next_table_if_ready(self.index))
        count = len(self) + int(np.count_nonzero(payload_refs["length"]))
        self._use(frame_index.with_room_for(self.index, count, self._most_frames))
        return self._reserve_page(payload_refs)

    def compact(self, *, thoroughly: bool = False) -> None:
        """Wins back dead space. Frames that outlive their neighbours are moved out of its way."""
        self._use(frame_index.with_next_table_if_ready(self.index))
        for dictionary, users, peak in self.closed_dictionaries():
            if users <= max(min(peak // 16, _FEW_USERS), dictionary.count // 2):
                self.retire(dictionary)
                break  # One at a time bounds the pause.
        self._drop_unused()
        for _ in range(len(self.index.pages) if thoroughly else paging.MOVES_AT_ONCE):
            page = paging.page_to_empty(self.index.pages, self.index.open_page, thoroughly)
            if page is None:
                break
            frames = self._frames_where("page", [page])
            self._move(frames, self.payloads_of(frames).payload_refs, page)
            self._drop_unused()

    def closed_dictionaries(self) -> list[tuple[Dictionary, int, int]]:
        """The dictionaries in use that the encoder is not writing, with their users now and at most."""
        open_dictionaries = self.encoder.open_dictionaries()
        counts: dict[Dictionary, tuple[Dictionary, int, int]] = {}
        for codec, (*_, users, peak) in zip(self._tables.codecs, self.index.codecs.tolist()):
            if users and (dictionary := codec.dictionary) and dictionary not in open_dictionaries:
                _, other_users, other_peak = counts.get(dictionary, (dictionary, 0, 0))
                counts[dictionary] = dictionary, users + other_users, peak + other_peak
        return list(counts.values())

    def retire(self, dictionary: Dictionary) -> None:
        """Encodes the users of a closed dictionary anew, so that the next `compact` drops it."""
        codecs = [
            number for number, one in enumerate(self._tables.codecs) if one.dictionary is dictionary
        ]
        frames = self._frames_where("codec", codecs)
        for frame, source in zip(frames, self._encoded_anew(self.payloads_of(frames), dictionary)):
            self._move(np.array([frame]), source)

    def frozen(self) -> "FrameStore":
        """Returns a store, only for reading payloads, that keeps the frames that are stored now."""
        frozen = copy.copy(self)
        frozen._stop_sharing_tables()
        return frozen

    def get_state(self, purpose: Purpose = Purpose.COPY) -> Callable[[], SavedState]:
        """It copies only where each payload is. The result does the rest, and needs no lock."""
        (index, pages, codecs), allocator = self._copied_tables(), self._allocator
        ids = len(index.places)

        def pack() -> SavedState:
            payload_refs = _payload_refs(index, np.arange(ids))
            frames = Payloads(payload_refs, codecs, pages, read_ahead=allocator.read_ahead)
            descriptions, parts = packing.pack(frames)
            more: Manifest = {}
            if purpose is Purpose.CHECKPOINT and allocator.can_refer():
                more, parts[-1:] = saved_pages.refer(pages, index.pages, index.places, allocator)
            return {"ids": ids, "schemes": descriptions, **more}, parts

        return pack

    def read_state(self, manifest: Manifest, body: Body) -> Generator[np.ndarray, None, None]:
        """Fills a new store with what `get_state` gave. Use it only after `verify`."""
        ids, named = count_in(manifest, "ids", _MAX_FRAMES), self.encoder.choice.named
        frames = yield from packing.read_tables(manifest["schemes"], ids, body, named, None)
        arguments = body, frames.payload_refs, self._allocator
        if "pages" in manifest:
            pages, numbers = yield from saved_pages.read_referred(manifest, *arguments)
        else:
            pages, numbers = yield from saved_pages.read_end_to_end(*arguments, self._page_bytes)
        rows = [(locate_array(page.data), *[len(page.data) - SLACK] * 2, 0) for page in pages]
        index = frame_index.with_entries_for(self.index, ids, self._most_frames)._replace(
            codecs=codec_table(frames.codecs), pages=np.array([(0, 0, 0, 0), *rows], PAGE)
        )
        index_kernels.enter_all(index, frames.payload_refs, numbers + 1)
        self._tables = _Tables(index, (None, *pages), tuple(frames.codecs))

    def verify(self, references: np.ndarray, sizes: np.ndarray) -> None:
        """Decodes and hashes every frame, given the owner's count of each, and its size."""
        identities, places = self.identities, self.index.places[: len(self.identities)]
        if not np.array_equal(references > 0, places["length"] > 0):
            raise damaged("its steps and its frames do not match")
        identities["references"], self.index.totals["references"] = references, references.sum()
        # Page by page, so that each file is read from the disk once.
        numbers = places["page"] * (references > 0)
        ends = np.cumsum(np.bincount(numbers, minlength=len(self._tables.pages)))
        for page, own in zip(self._tables.pages, np.split(numbers.argsort(kind="stable"), ends)):
            if page and page.file:
                self._allocator.verify(page.file)
            frames = self.payloads_of(own)
            for at, size in frames.groups(sizes[own]) if page else ():
                ids = own[at]
                identities["low"][ids], identities["high"][ids] = _digests(frames.at(at), size).T
        self._use(frame_index.with_table_for(self.index, len(self)))

    def check_invariants(self, references: np.ndarray) -> None:
        index, pages, codecs = self._tables
        frame_index.check_invariants(index, references)
        assert all(pages[page] for page in np.flatnonzero(index.pages["live"])), "a lost page"
        used = np.flatnonzero(index.codecs["users"][1:]) + 1
        assert UNCOMPRESSED not in [codecs[number] for number in used], "a lost codec"

    def _copied_tables(self) -> _Tables:
        """Returns enough of the tables to find each payload, whatever is evicted or moved later."""
        index, pages, _ = self._tables
        places = index.places[: len(self.identities)]
        index = index._replace(
            places=places.view(np.uint8).copy().view(PLACE),  # Faster than field by field.
            pages=index.pages.copy(),
            codecs=index.codecs.copy(),
        )
        return _Tables(index, pages, self._codecs_in_use())

    def _stop_sharing_tables(self) -> None:
        self._tables = self._copied_tables()

    def _use(self, index: Index) -> None:
        self._tables = self._tables._replace(index=index)

    def _encode(self, frame: StagedFrame) -> tuple[int, int, int]:
        address, length, codec = self.encoder.encode(frame)
        return address, length, self._number_of(codec)

    def _number_of(self, codec: Codec) -> int:
        index, pages, codecs = self._tables
        if codec in codecs:
            return codecs.index(codec)
        number, codecs = _put(codecs, codec)
        table = paging.with_row(index.codecs, number, codec_table([codec])[0])
        self._tables = _Tables(index._replace(codecs=table), pages, codecs)
        return number

    def _encoded_anew(self, frames: Payloads, dictionary: Dictionary) -> Iterator[np.ndarray]:
        """For each of a dictionary's payloads, a list of one source, which is valid until the next."""
        staged = StagedFrame.blank(dictionary.decoded_bytes)
        for portion in decoded_frames(frames, dictionary.decoded_bytes):
            for frame in portion:
                staged.data[:] = frame.data
                yield np.array([self._encode(staged)], PAYLOAD_REF)

    def _find_missing(self, digests: np.ndarray, payload_refs: np.ndarray) -> np.ndarray:
        """Their numbers, which are valid until the next call."""
        if len(self._missing) < len(digests):
            self._seen = np.zeros(memory.power_of_two(2 * len(digests)), np.int64)
            self._missing = np.zeros(len(digests), np.int64)
        index, scratch = self._tables.index, (self._seen, self._missing)
        count = index_kernels.find_missing(
            index.identities, index.table, digests, payload_refs, *scratch
        )
        return self._missing[:count]

    def _frames_where(self, field: str, values: list[int]) -> np.ndarray:
        places = self.index.places[: len(self.identities)]
        frames = np.flatnonzero(np.logical_or.reduce([places[field] == value for value in values]))
        return frames[places["length"][frames] > 0]

    def _move(
        self, frames: np.ndarray, payload_refs: np.ndarray, emptied: int | None = None
    ) -> None:
        self._reserve_page(payload_refs, emptied)
        index_kernels.move(self.index, frames, payload_refs)

    def _page_bytes(self, live_bytes: int) -> int:
        return paging.page_bytes(live_bytes, self._largest_page)

    def _reserve_page(self, payload_refs: np.ndarray, emptied: int | None = None) -> bool:
        (index, pages, codecs), size = self._tables, total_length(payload_refs)
        if paging.has_room(index.pages, index.open_page, size, emptied):
            return False
        room = max(self._page_bytes(int(index.pages["live"].sum())), size)
        number, pages = _put(pages, page := self._allocator.allocate(room + SLACK))
        table = paging.with_row(index.pages, number, (locate_array(page.data), room, 0, 0))
        self._tables = _Tables(index._replace(pages=table, open_page=number), pages, codecs)
        if closed := pages[index.open_page]:  # Only now, since a sealed page cannot be written.
            self._allocator.close(closed, int(table["filled"][index.open_page]))
        return True

    def _codecs_in_use(self) -> tuple[Codec, ...]:
        return _only(self._tables.codecs, self.index.codecs["users"] > 0)

    def _drop_unused(self) -> None:
        index, pages, _ = self._tables
        in_use, table = paging.pages_in_use(index.pages, index.open_page), index.pages.copy()
        table[~in_use] = 0
        index = index._replace(pages=table)
        self._tables = _Tables(index, _only(pages, in_use), self._codecs_in_use())


def _payload_refs(index: Index, frames: np.ndarray) -> np.ndarray:
    index_kernels.describe_all(index, frames, payload_refs := np.empty(len(frames), PAYLOAD_REF))
    return payload_refs


def _digests(frames: Payloads, size: int) -> np.ndarray:
    if not frames.is_sound(size):
        raise damaged("a frame's payload is malformed")
    digests = bytearray()
    try:
        if size == STRING:
            places = (frames.payload_refs[field].tolist() for field in ("address", "length"))
            digests = digests.join(strings.digests_of(map(strings.string_at, *places)))
        else:
            for portion in decoded_frames(frames, size):
                digests += b"".join(map(xxh3_128_digest, portion))
    except MemoryError:
        raise
    except Exception as error:  # Each codec has errors of its own.
        raise damaged(f"a frame cannot be decompressed: {error!r:.200}") from error
    return np.frombuffer(digests, np.int64).reshape(-1, 2) ^ frame_index.salts(size)


# In the tuples of pages and of codecs, whatever is at number 0 also marks a vacant place.


def _put(items: tuple, item: Any) -> tuple[int, tuple]:
    at = (*items, items[0]).index(items[0], 1)
    return at, (*items[:at], item, *items[at + 1 :])


def _only(items: tuple, is_kept: np.ndarray) -> tuple:
    return tuple(item if keep else items[0] for item, keep in zip(items, is_kept.tolist()))
