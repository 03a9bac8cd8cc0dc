"""The checksums in a snapshot by which a mapped file can be checked a region at a time.

A *region* is the payloads that start within the same `region_bytes` of all payloads, end to end.
Before the payloads comes a checksum of everything so far, and after them one of each region.
"""

import itertools
from collections.abc import Iterator

import numpy as np
from xxhash import xxh3_64_intdigest

from replay_tf.core.codecs.payloads import Payloads, total_length
from replay_tf.core.snapshots.saving import CHECKSUM_SO_FAR, Manifest, Part, SavedState, count_in

REGION_CHECKSUM = np.dtype("<u8")
# A first batch reads a region for each item, and each region takes a call of Python.
_REGION_BYTES = 1 << 19
_KEY = "region_bytes"


def with_checksums(frames: Payloads) -> SavedState:
    """Returns an entry for the manifest, and the frames' payloads between their checksums."""
    size = total_length(frames.payload_refs)
    checksums = np.zeros(count_regions(size, _REGION_BYTES), REGION_CHECKSUM)

    def payloads() -> Iterator[np.ndarray]:
        edges = first_frames(frames.payload_refs, _REGION_BYTES)
        for number, (first, stop) in enumerate(itertools.pairwise(edges.tolist())):
            data = frames.at(slice(first, stop)).end_to_end()
            checksums[number] = xxh3_64_intdigest(data.data)
            yield data

    return {_KEY: _REGION_BYTES}, [CHECKSUM_SO_FAR, Part(size, payloads()), Part.of(checksums)]


def region_bytes_in(manifest: Manifest) -> int:
    """Returns the size of a frame store's regions, or 0 if it has none, as in formats 1 and 2."""
    return count_in(manifest, _KEY) if _KEY in manifest else 0


def count_regions(payload_bytes: int, region_bytes: int) -> int:
    return -(-payload_bytes // region_bytes)


def first_frames(payload_refs: np.ndarray, region_bytes: int) -> np.ndarray:
    """Returns the index of each region's first payload, and then where the last region ends."""
    starts = np.cumsum(payload_refs["length"], dtype=np.int64) - payload_refs["length"]
    count = count_regions(total_length(payload_refs), region_bytes)
    return np.searchsorted(starts, np.arange(count + 1) * region_bytes)
