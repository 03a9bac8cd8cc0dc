"""Leaves the frames of a saved buffer in its file, and checks each region before its first use."""

import ctypes
import mmap
import os
import weakref
from typing import BinaryIO

import numpy as np
from xxhash import xxh3_64_intdigest

from replay_tf.core import paths
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.payloads import Payloads, lay_end_to_end, total_length
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.frames import regions
from replay_tf.core.frames.disk.mapping import ReadAhead, map_over
from replay_tf.core.frames.pages import Page, PageAllocator, page_bytes
from replay_tf.core.frames.saved_pages import checked_digests
from replay_tf.core.jit.decorators import Record, kernel, record
from replay_tf.core.jit.structs import address_of_array, new_record, record_reader
from replay_tf.core.jit.vectors import SLACK, bytes_at
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.saving import CHECKSUM_BYTES, Body, Manifest, Reading, damaged

_READ_BYTES = 1 << 22
_REGIONS = record(
    start="i8",  # The address of the first payload.
    size="i8",  # The bytes of all payloads, or 0 if none of them needs a check.
    region_bytes="i8",
    is_checked="i8",  # The address of a byte for each region.
)
_regions_at = record_reader(_REGIONS)


class MappedFile(PageAllocator):
    """An allocator whose first pages are the payloads in a file. Later ones are in memory.

    Threads may share it. Two of them may then check the same region, which does no harm.

    Attributes:
        file: The open file, from which the caller reads the snapshot.
    """

    def __init__(self, path: paths.PathLike | paths.BinaryFile) -> None:
        if os.name != "posix":
            raise InvalidArgumentError("memory_map= needs Linux or another POSIX system")
        if not isinstance(path, str | bytes | os.PathLike) or paths.is_url(paths.locate(path)):
            raise InvalidArgumentError(
                f"memory_map= needs the path of a file on the local disk; got {path!r:.200}"
            )
        self._path = files.locate_file(path)
        self.file = open(self._path, "rb")  # noqa: SIM115 (It stays open while it is mapped.)
        self.read_ahead = ReadAhead()
        self.is_mapping = True
        self._regions = new_record(_REGIONS)
        self.regions_address = ctypes.addressof(self._regions)

    def abandon(self) -> None:
        self.file.close()

    def map_payloads(
        self, manifest: Manifest, body: Body, payload_refs: np.ndarray, largest_page: int
    ) -> Reading[list[Page]]:
        size = total_length(payload_refs)
        region_bytes = regions.region_bytes_in(manifest)
        if region_bytes:
            num_regions = regions.count_regions(size, region_bytes)
            checksums_size = num_regions * regions.REGION_CHECKSUM.itemsize
            body.claim(CHECKSUM_BYTES + size + checksums_size, "frames")
            yield from body.verify_checksum()  # This is the one before the payloads.
            self._offset = self.file.tell()
            checksums = self._read(size, checksums_size)  # They follow the payloads.
            self._checksums = np.frombuffer(checksums, regions.REGION_CHECKSUM)
        else:
            self._offset = self.file.tell()
            yield from body.portions(size, _READ_BYTES, "frames")
            yield from body.verify_checksum()
        payloads = self._map()[self._offset :]
        lay_end_to_end(payload_refs, payloads)
        self._regions.start = address_of_array(payloads)
        self._regions.region_bytes = region_bytes
        pages = []
        for portion in packing.portions(payload_refs, page_bytes(size, largest_page)):
            room = total_length(portion)
            pages.append(Page(payloads[: room + SLACK]))
            pages[-1].is_mapped = True
            payloads = payloads[room:]
        return pages

    def check_later(self, frames: Payloads, sizes: np.ndarray) -> bool:
        is_later = self._regions.region_bytes > 0
        self.is_mapping = False
        if is_later:
            self._frames = Payloads(frames.payload_refs, frames.codecs, owners=None)
            self._sizes = sizes.astype(np.int32)
            self._first_frames = regions.first_frames(
                frames.payload_refs, self._regions.region_bytes
            )
            self._is_checked = np.zeros(len(self._checksums), np.uint8)
            self._regions.is_checked = address_of_array(self._is_checked)
            self._regions.size = total_length(frames.payload_refs)
        return is_later

    def check(self, payload_refs: np.ndarray) -> None:
        flat = np.ravel(payload_refs)
        while (region := unchecked_region(self.regions_address, flat)) >= 0:
            self._check_region(region)
            self._is_checked[region] = True

    def _check_region(self, region: int) -> None:
        ids = slice(*self._first_frames[region : region + 2])
        frames = self._frames.at(ids)
        addresses = frames.payload_refs["address"]
        start = int(addresses[addresses > 0][0]) - self._regions.start
        data = self._read(start, total_length(frames.payload_refs))
        where = f"the part of {self._path} at byte {self._offset + start:,}"
        if xxh3_64_intdigest(data) != int(self._checksums[region]):
            raise damaged(f"{where} fails its checksum")
        for group, size in frames.by_codec_and_size(self._sizes[ids].astype(np.int64)):
            if not frames.at(group).is_sound(size):
                raise damaged(f"{where} has a malformed payload")
            if frames.needs_python:  # Such a codec can tell only by decompressing.
                checked_digests(frames.at(group), size)

    def _read(self, start: int, size: int) -> bytes:
        """Reads from the first payload on. Through the mapping, a bad sector would be fatal."""
        try:
            return os.pread(self.file.fileno(), size, self._offset + start)
        except OSError as error:
            raise SnapshotError(f"cannot read {self._path}: {error.strerror}") from None

    def _map(self) -> np.ndarray:
        """Returns the file's bytes, and then the SLACK zeros that a decoder may read on."""
        size = os.fstat(self.file.fileno()).st_size
        # Address space that cannot be written is granted even if it is larger than memory.
        space = mmap.mmap(-1, size + SLACK, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        data = np.frombuffer(space, np.uint8)
        map_over(data[:size], self.file.fileno())
        weakref.finalize(data, _forget, self.file, self._regions).atexit = False
        return data


def _forget(file: BinaryIO, state: Record) -> None:
    """Lets go of a file whose last page has gone. New pages may get its addresses."""
    state.size = 0
    file.close()


@kernel
def unchecked_region(regions_address: int, payload_refs: np.ndarray) -> int:
    """Returns a region of a mapped file that these payloads need and that is unchecked, or -1."""
    state = _regions_at(regions_address)
    for ref in payload_refs.flat:
        offset = ref.address - state.start
        if 0 <= offset < state.size:
            region = offset // state.region_bytes
            if not bytes_at(state.is_checked, region + 1)[region]:
                return region
    return -1
