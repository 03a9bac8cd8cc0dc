"""The frame store, which keeps each distinct frame once and counts the references to it.

Frames are added in three steps, of which only the last changes what is stored:

1. `encode_missing` looks their digests up in the index, and compresses the frames that are new.
2. `reserve` enlarges the index or opens a new page, if the new payloads would not fit.
3. The caller's kernel calls `index_kernels.acquire` for each frame. That appends a new payload to
   the open page, counts a reference, and returns the frame's id.

A frame goes when `index_kernels.release` gives up its last reference. Its payload is then dead
space in a page, which `compact` wins back.
"""

import collections
import contextlib
import copy
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from replay_tf.core import memory
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Dictionary, StagedFrame
from replay_tf.core.codecs.decoding import decoded_frames
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.codecs.payloads import Payloads, codec_table, joined, total_length
from replay_tf.core.errors import SnapshotError
from replay_tf.core.frames import frame_index, index_kernels, regions, saved_pages
from replay_tf.core.frames import pages as paging
from replay_tf.core.frames.index_kernels import PAGE, PLACE, Index
from replay_tf.core.frames.pages import Page, PageAllocator
from replay_tf.core.jit.structs import locate_array
from replay_tf.core.snapshots.saving import Body, Manifest, Purpose, Reading, SavedState, count_in

_FEW_USERS = 1024  # So many frames can be encoded anew without a long pause.
_MAX_FRAMES = (1 << 31) - 1  # A row holds a frame's id as an int32.
_Item = TypeVar("_Item")


class _Tables(NamedTuple):
    """The state of a store. It is replaced whole, so an interruption leaves the old or the new.

    Pages and codecs are listed by their numbers in the index. Number 0 is None or UNCOMPRESSED for
    good, and that value also marks the numbers that are vacant.
    """

    index: Index  # type: ignore[assignment]
    pages: tuple[Page | None, ...]
    codecs: tuple[Codec, ...]


class DictionaryUse(NamedTuple):
    """A dictionary, with how many stored frames need it now, and how many did at most."""

    dictionary: Dictionary
    users: int
    peak_users: int


class FrameStore:
    """Compressed frames in pages, with an index that finds each by its digest or its id.

    It is not thread-safe. The `Payloads` that it returns stay readable, whatever is evicted later.

    Args:
        encoder: What compresses new frames.
        allocator: Where pages come from.
        largest_page: The most bytes in a page, unless one add needs more.
        most_frames: How many frames a large index sets address space aside for.
    """

    def __init__(
        self,
        encoder: FrameEncoder,
        allocator: PageAllocator,
        largest_page: int = paging.LARGEST_PAGE,
        most_frames: int = _MAX_FRAMES,
    ) -> None:
        self.encoder = encoder
        self._allocator = allocator
        self._largest_page = largest_page
        self._most_frames = most_frames
        self._tables = _Tables(frame_index.empty(), pages=(None,), codecs=(UNCOMPRESSED,))
        self._seen = np.zeros(1, np.int64)  # This and the next are scratch for `_find_missing`.
        self._missing = np.zeros(0, np.int64)

    def __len__(self) -> int:
        return frame_index.total(self.index, "frames")

    @property
    def index(self) -> Index:
        return self._tables.index

    @property
    def identities(self) -> np.ndarray:
        """The digest and the reference count of every id that has been issued."""
        return self.index.identities[: frame_index.total(self.index, "ids_issued")]

    @property
    def is_slow_to_decode(self) -> bool:
        return any(codec.is_slow for codec in self._tables.codecs)

    def bytes_used(self) -> int:
        """Returns the size of the index, the dictionaries, and the filled part of every page."""
        index, _, codecs = self._tables
        used = frame_index.bytes_used(index) + index_kernels.filled_bytes(index.pages)
        dictionaries = {codec.dictionary for codec in codecs if codec.dictionary}
        for writer in self.encoder.writers():
            dictionaries.add(writer.dictionary)
            used += writer.runs.table_bytes
        return used + sum([dictionary.bytes_used for dictionary in dictionaries])

    def bytes_on_disk(self) -> int:
        """Returns the part of `bytes_used` that is in files."""
        pages = zip(self._tables.pages, self.index.pages["filled"].tolist())
        return sum(filled for page, filled in pages if page and (page.file or page.is_mapped))

    def encode_missing(
        self,
        frames: Sequence[StagedFrame],
        digests: np.ndarray,
        payload_refs: np.ndarray,
        ready: np.ndarray | None = None,
    ) -> int:
        """Compresses the frames that are not stored, and returns how many it compressed.

        Store them before the next `compact`, which would drop a codec that only they use.

        Args:
            frames: The frames that are about to be added.
            digests: Their digests.
            payload_refs: Gets a payload for the first of each new digest, and none for the rest.
            ready: The payloads of those that need no compressing, such as strings.
        """
        missing = self._find_missing(digests, payload_refs)
        if ready is not None:
            missing = missing[: index_kernels.take_ready(missing, ready, payload_refs)]
        for number in missing.tolist():
            payload_refs[number] = self._encode(frames[number])
        return len(missing)

    def adopt(self, digests: np.ndarray, foreign: Payloads, with_dictionaries: bool) -> Payloads:
        """Does the work of `encode_missing` for frames that an actor has compressed.

        Returns the payloads to store, with this store's numbers for their codecs. Unless
        `with_dictionaries`, those that need one of the actor's dictionaries are encoded anew.
        """
        payload_refs = foreign.payload_refs.copy()
        owners = [foreign.owners]
        missing = self._find_missing(digests, payload_refs)
        for number, codec in enumerate(foreign.codecs):
            users = missing[foreign.payload_refs["codec"][missing] == number]
            if codec.dictionary and not with_dictionaries:
                for at, new in zip(users, self._encoded_anew(foreign.at(users), codec.dictionary)):
                    owners.append(joined(new))
                    payload_refs[at] = new[0]
                    payload_refs["address"][at] = locate_array(owners[-1])
            elif len(users):
                payload_refs[users] = foreign.payload_refs[users]
                payload_refs["codec"][users] = self._number_of(codec)
        return Payloads(payload_refs, self._tables.codecs, owners)

    def reserve(self, payload_refs: np.ndarray) -> bool:
        """Makes room for these payloads as new frames. Returns whether that took a new page."""
        self._set_index(frame_index.with_next_table_if_ready(self.index))
        count = len(self) + int(np.count_nonzero(payload_refs["length"]))
        self._set_index(frame_index.with_room_for(self.index, count, self._most_frames))
        return self._reserve_page(payload_refs)

    def payloads_at(self, payload_refs: np.ndarray) -> Payloads:
        """Joins payload refs that a kernel has just found in the index to what keeps them valid."""
        index, pages, codecs = self._tables
        allocator = self._allocator
        checker = allocator.check if allocator.regions_address else None
        return Payloads(payload_refs, codecs, pages, index.codecs, allocator.read_ahead, checker)

    def payloads_of(self, ids: np.ndarray) -> Payloads:
        payload_refs = np.empty(len(ids), PAYLOAD_REF)
        index_kernels.fill_payload_refs(self.index, ids, payload_refs)
        return self.payloads_at(payload_refs)

    def compact(self, *, thoroughly: bool = False) -> None:
        """Frees the dictionaries and the pages that only a few long-lived frames hold on to."""
        self._set_index(frame_index.with_next_table_if_ready(self.index))
        for dictionary, users, peak_users in self.closed_dictionaries():
            if users <= max(min(peak_users // 16, _FEW_USERS), dictionary.count // 2):
                # Damage in a mapped file is for a batch to report, and must not fail an add.
                with contextlib.suppress(SnapshotError):
                    self.retire(dictionary)
                    break  # One at a time bounds the pause.
        self._drop_unused()
        if self._allocator.regions_address:
            # No move could win a mapped page's dead space back, so that is not counted.
            is_mapped = [bool(page and page.is_mapped) for page in self._tables.pages]
            self.index.pages["filled"][is_mapped] = self.index.pages["live"][is_mapped]
        for _ in range(len(self.index.pages) if thoroughly else paging.MOVES_AT_ONCE):
            page = paging.page_to_empty(self.index.pages, self.index.open_page, thoroughly)
            if page is None:
                break
            ids = self._ids_where("page", [page])
            self._move(ids, self.payloads_of(ids).payload_refs, emptied=page)
            self._drop_unused()

    def shrink_index(self) -> None:
        """Gives up the index's unused room, once the frames have been renumbered without gaps."""
        self._set_index(frame_index.shrunk(self.index, self._most_frames))

    def closed_dictionaries(self) -> list[DictionaryUse]:
        """Returns the dictionaries that stored frames need, but that new frames will not use."""
        open_dictionaries = self.encoder.open_dictionaries()
        users: collections.Counter[Dictionary] = collections.Counter()
        peak_users: collections.Counter[Dictionary] = collections.Counter()
        counts = self.index.codecs[["users", "peak_users"]].tolist()
        for codec, (now, peak) in zip(self._tables.codecs, counts):
            if now and codec.dictionary and codec.dictionary not in open_dictionaries:
                users[codec.dictionary] += now
                peak_users[codec.dictionary] += peak
        return [DictionaryUse(closed, users[closed], peak_users[closed]) for closed in users]

    def retire(self, dictionary: Dictionary) -> None:
        """Encodes the users of a closed dictionary anew, so that the next `compact` drops it."""
        codecs = self._tables.codecs
        numbers = [number for number, codec in enumerate(codecs) if codec.dictionary is dictionary]
        ids = self._ids_where("codec", numbers)
        for frame, new in zip(ids, self._encoded_anew(self.payloads_of(ids), dictionary)):
            self._move(np.array([frame]), new)

    def frozen(self) -> "FrameStore":
        """Returns a store, only for reading payloads, that keeps the frames that are stored now.

        No payload is copied, since pages are never overwritten.
        """
        frozen = copy.copy(self)
        frozen._copy_places()
        return frozen

    def prepare_save(self, purpose: Purpose = Purpose.COPY) -> Callable[[], SavedState]:
        """Notes where each payload is. The result does the slow rest, and needs no lock."""
        frozen = self.frozen()
        return lambda: frozen._saved_state(purpose)

    def read_state(self, manifest: Manifest, body: Body) -> Reading[None]:
        """Fills a new store with what `prepare_save` gave. Call `verify` before you use it."""
        count = count_in(manifest, "ids", _MAX_FRAMES)
        find_codec = self.encoder.choice.named
        frames = yield from packing.read_tables(manifest["schemes"], count, body, find_codec, None)
        pages, page_numbers = yield from saved_pages.read_pages(
            manifest, body, frames.payload_refs, self._allocator, self._largest_page
        )
        page_table = np.zeros(1 + len(pages), PAGE)
        page_table["address"][1:] = [page.address for page in pages]
        page_table["room"][1:] = page_table["filled"][1:] = [page.room for page in pages]
        index = frame_index.with_entries_for(self.index, count, self._most_frames)
        index = index._replace(codecs=codec_table(frames.codecs), pages=page_table)
        index_kernels.restore_places(index, frames.payload_refs, page_numbers + 1)
        self._tables = _Tables(index, (None, *pages), tuple(frames.codecs))

    def verify(self, references: np.ndarray, sizes: np.ndarray) -> None:
        """Checks every frame of a snapshot, and completes the index with what none holds.

        Args:
            references: How often the store's owner refers to each id.
            sizes: The size of each id's frame before it was compressed.
        """
        frame_index.restore_references(self.index, references)
        if self._allocator.is_mapping and self._allocator.check_later(
            self.payloads_of(np.arange(len(references))), sizes
        ):
            # Their digests stay unknown, so new frames are not shared with them.
            self.identities["low"] = np.random.default_rng().integers(1 << 63, size=len(references))
        else:
            self._check_and_hash(references, sizes)
        self._set_index(frame_index.with_table_for(self.index, len(self)))

    def _check_and_hash(self, references: np.ndarray, sizes: np.ndarray) -> None:
        """Gives the frames their digests. It goes page by page, to read each file only once."""
        page_numbers = np.where(references > 0, self.index.places["page"][: len(references)], 0)
        ends = np.cumsum(np.bincount(page_numbers, minlength=len(self._tables.pages)))
        ids_by_page = np.split(page_numbers.argsort(kind="stable"), ends)
        for page, ids in zip(self._tables.pages[1:], ids_by_page[1:]):
            if page and page.file:
                self._allocator.verify(page.file)
            frames = self.payloads_of(ids)
            for group, size in frames.by_codec_and_size(sizes[ids]):
                digests = saved_pages.checked_digests(frames.at(group), size)
                self.identities["low"][ids[group]] = digests[:, 0]
                self.identities["high"][ids[group]] = digests[:, 1]

    def _copy_places(self) -> None:
        """Takes its own copy of all that it needs to find a payload."""
        places = self.index.places[: len(self.identities)]
        index = self.index._replace(
            places=places.view(np.uint8).copy().view(PLACE),  # Field by field would be slower.
            pages=self.index.pages.copy(),
            codecs=self.index.codecs.copy(),
        )
        self._tables = _Tables(index, self._tables.pages, self._codecs_in_use())

    def _saved_state(self, purpose: Purpose) -> SavedState:
        """Returns the manifest and the parts of a frozen store."""
        count = len(self.index.places)
        frames = self.payloads_of(np.arange(count))
        descriptions, tables = packing.pack_tables(frames)
        if purpose is Purpose.CHECKPOINT and self._allocator.can_refer():
            listing, payloads = saved_pages.refer(self._tables.pages, self.index, self._allocator)
        else:
            listing, payloads = regions.with_checksums(frames)
        return {"ids": count, "schemes": descriptions, **listing}, tables + payloads

    def _set_index(self, index: Index) -> None:
        self._tables = self._tables._replace(index=index)

    def _find_missing(self, digests: np.ndarray, payload_refs: np.ndarray) -> np.ndarray:
        """Returns where each new digest first occurs, in an array that the next call overwrites."""
        if len(self._missing) < len(digests):
            self._seen = np.zeros(memory.power_of_two(2 * len(digests)), np.int64)
            self._missing = np.zeros(len(digests), np.int64)
        index = self._tables.index
        count = index_kernels.find_missing(
            index.identities, index.table, digests, payload_refs, self._seen, self._missing
        )
        return self._missing[:count]

    def _encode(self, frame: StagedFrame) -> tuple[int, int, int]:
        """Compresses a frame, and returns the fields of its PAYLOAD_REF."""
        address, length, codec = self.encoder.encode(frame)
        return address, length, self._number_of(codec)

    def _encoded_anew(self, frames: Payloads, dictionary: Dictionary) -> Iterator[np.ndarray]:
        """Yields an array of one payload ref for each frame, which is valid until the next."""
        staged = StagedFrame.blank(dictionary.decoded_bytes)
        for portion in decoded_frames(frames, dictionary.decoded_bytes):
            for frame in portion:
                staged.data[:] = frame.data
                yield np.array([self._encode(staged)], PAYLOAD_REF)

    def _number_of(self, codec: Codec) -> int:
        """Returns a codec's number, which it is given now if it has none."""
        index, pages, codecs = self._tables
        if codec in codecs:
            return codecs.index(codec)
        number, codecs = _with_item(codecs, codec)
        table = paging.with_row(index.codecs, number, codec_table([codec])[0])
        self._tables = _Tables(index._replace(codecs=table), pages, codecs)
        return number

    def _ids_where(self, field: str, values: list[int]) -> np.ndarray:
        """Returns the stored frames whose PLACE has one of these values in a field."""
        places = self.index.places[: len(self.identities)]
        ids = np.flatnonzero(np.logical_or.reduce([places[field] == value for value in values]))
        return ids[places["length"][ids] > 0]

    def _move(self, ids: np.ndarray, payload_refs: np.ndarray, emptied: int | None = None) -> None:
        self._reserve_page(payload_refs, emptied)
        index_kernels.move(self.index, ids, payload_refs)

    def _reserve_page(self, payload_refs: np.ndarray, emptied: int | None = None) -> bool:
        """Opens a new page if the open one lacks room or is to be `emptied`, and tells if so."""
        index, pages, codecs = self._tables
        size = total_length(payload_refs)
        if paging.has_room(index.pages, index.open_page, size, emptied):
            return False
        usual_size = paging.page_bytes(int(index.pages["live"].sum()), self._largest_page)
        page = self._allocator.allocate(max(usual_size, size))
        number, pages = _with_item(pages, page)
        table = paging.with_row(index.pages, number, (page.address, page.room, 0, 0))
        self._tables = _Tables(index._replace(pages=table, open_page=number), pages, codecs)
        if closed := pages[index.open_page]:  # This comes last, since it may become read-only.
            self._allocator.close(closed, int(table["filled"][index.open_page]))
        return True

    def _codecs_in_use(self) -> tuple[Codec, ...]:
        return _with_only(self._tables.codecs, self.index.codecs["users"] > 0)

    def _drop_unused(self) -> None:
        in_use = paging.pages_in_use(self.index.pages, self.index.open_page)
        table = self.index.pages.copy()
        table[~in_use] = 0
        pages = _with_only(self._tables.pages, in_use)
        self._tables = _Tables(self.index._replace(pages=table), pages, self._codecs_in_use())


def _with_item(items: tuple[_Item, ...], item: _Item) -> tuple[int, tuple[_Item, ...]]:
    """Returns the first vacant number of the pages or the codecs, and them with `item` there."""
    vacant = items[0]
    number = (*items, vacant).index(vacant, 1)
    return number, (*items[:number], item, *items[number + 1 :])


def _with_only(items: tuple[_Item, ...], is_kept: np.ndarray) -> tuple[_Item, ...]:
    """Returns the pages or the codecs, with the numbers of those that are not kept made vacant."""
    return tuple(item if keep else items[0] for item, keep in zip(items, is_kept.tolist()))
