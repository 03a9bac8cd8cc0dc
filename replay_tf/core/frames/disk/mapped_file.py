"""Leaves the frames of a saved buffer in its file, and checks each part before its first use."""

import ctypes
import mmap
import os
import weakref

import numpy as np
from xxhash import xxh3_64_intdigest

from replay_tf.core import paths
from replay_tf.core.codecs import packing
from replay_tf.core.codecs.payloads import Payloads, lay_end_to_end, total_length
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.frames import parts
from replay_tf.core.frames.disk.mapping import ReadAhead, map_over
from replay_tf.core.frames.pages import Page, PageAllocator, PageFile, page_bytes
from replay_tf.core.jit.decorators import kernel, record
from replay_tf.core.jit.structs import address_of_array, new_record, record_reader
from replay_tf.core.jit.vectors import SLACK, bytes_at
from replay_tf.core.snapshots import files
from replay_tf.core.snapshots.saving import CHECKSUM_BYTES, Body, Manifest, Reading, damaged

_READ_BYTES = 1 << 22
_PARTS = record(
    start="i8",  # The address of the first payload.
    size="i8",  # The bytes of all payloads, or 0 if they have been checked whole.
    part_bytes="i8",
    is_checked="i8",  # The address of a byte for each part.
)
_parts_at = record_reader(_PARTS)


class MappedFile(PageAllocator):
    """An allocator whose first pages are the payloads in a file. Later ones are in memory.

    Threads may share it. Two of them may then check the same part, which does no harm.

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
        self.file = open(self._path, "rb")  # noqa: SIM115 (It stays open while the buffer lives.)
        weakref.finalize(self, self.file.close).atexit = False
        self.read_ahead = ReadAhead()
        self.is_mapping = True
        self._parts = new_record(_PARTS)
        self.parts_address = ctypes.addressof(self._parts)

    def abandon(self) -> None:
        self.file.close()

    def map_payloads(
        self, manifest: Manifest, body: Body, payload_refs: np.ndarray, largest_page: int
    ) -> Reading[list[Page]]:
        size = total_length(payload_refs)
        part_bytes = parts.part_bytes_in(manifest)
        if part_bytes:
            checksums_size = parts.count_parts(size, part_bytes) * parts.PART_CHECKSUM.itemsize
            body.claim(CHECKSUM_BYTES + size + checksums_size, "frames")
            yield from body.verify_checksum()  # This is the one before the payloads.
            self._offset = self.file.tell()
            self._checksums = np.frombuffer(self._read(size, checksums_size), parts.PART_CHECKSUM)
        else:
            self._offset = self.file.tell()
            yield from body.portions(size, _READ_BYTES, "frames")
            yield from body.verify_checksum()
        payloads = self._map()[self._offset :]
        lay_end_to_end(payload_refs, payloads)
        self._parts.start = address_of_array(payloads)
        self._parts.part_bytes = part_bytes
        pages = []
        for portion in packing.portions(payload_refs, page_bytes(size, largest_page)):
            room = total_length(portion)
            pages.append(Page(payloads[: room + SLACK]))
            pages[-1].file = PageFile(self._path, room, checksum="")
            payloads = payloads[room:]
        return pages

    def check_later(self, frames: Payloads, sizes: np.ndarray) -> bool:
        is_later = self._parts.part_bytes > 0
        self.is_mapping = False
        if is_later:
            self._frames = frames._replace(checker=None)  # It must not refer back to this.
            self._sizes = sizes.astype(np.int32)
            self._first_frames = parts.first_frames(frames.payload_refs, self._parts.part_bytes)
            self._is_checked = np.zeros(len(self._checksums), np.uint8)
            self._parts.is_checked = address_of_array(self._is_checked)
            self._parts.size = total_length(frames.payload_refs)
        return is_later

    def check(self, payload_refs: np.ndarray) -> None:
        flat = np.ravel(payload_refs)
        while (part := unchecked_part(self.parts_address, flat)) >= 0:
            self._check_part(part)
            self._is_checked[part] = True

    def _check_part(self, part: int) -> None:
        ids = slice(*self._first_frames[part : part + 2])
        frames = self._frames.at(ids)
        addresses = frames.payload_refs["address"]
        start = int(addresses[addresses > 0][0]) - self._parts.start
        data = self._read(start, total_length(frames.payload_refs))
        where = f"the part of {self._path} at byte {self._offset + start:,}"
        if xxh3_64_intdigest(data) != int(self._checksums[part]):
            raise damaged(f"{where} fails its checksum")
        for group, size in frames.by_codec_and_size(self._sizes[ids].astype(np.int64)):
            if not frames.at(group).is_sound(size):
                raise damaged(f"{where} has a malformed payload")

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
        return data


@kernel
def unchecked_part(parts_address: int, payload_refs: np.ndarray) -> int:
    """Returns a part of a mapped file that these payloads need and that is unchecked, or -1."""
    state = _parts_at(parts_address)
    for ref in payload_refs.flat:
        offset = ref.address - state.start
        if 0 <= offset < state.size:
            part = offset // state.part_bytes
            if not bytes_at(state.is_checked, part + 1)[part]:
                return part
    return -1
