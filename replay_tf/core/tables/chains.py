"""Steps that live in the frame store, as raw payloads, for as long as anything refers to them.

A step is a header and a row. The header leads to the step before, so the last step of a span and
its length stand for all of it. A span refers to each of its steps, and a step to its frames.
"""

from typing import Any

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED, RAW
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import inlined, kernel, nogil_kernel, record, subroutine
from replay_tf.core.jit.vectors import address_of, bytes_at, copy_bytes, int32s_at, load8
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps.rows import count_row

# The header's int32 words. The first two are the time, which makes each step's bytes its own.
_PREVIOUS, _KIND, _SLOTS, _WORDS = 2, 3, 4, 5
HEADER_BYTES = 4 * _WORDS
OLDEST, NEXT = 0, 1  # A writer's cursor: the positions of the steps that it holds.
SPAN = record(last="<i4", length="<i4", kind="<i4")


@subroutine
def scrambled(number: int) -> Any:
    """SplitMix64's output for a count. No two counts have the same."""
    bits = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@subroutine
def _address(index: Index, step: int) -> int:
    return index.pages[index.places[step].page].address + index.places[step].offset


@inlined
def _frame_ids(address: int) -> Any:
    return int32s_at(address + HEADER_BYTES + IDS_OFFSET, int32s_at(address, _WORDS)[_SLOTS])


@subroutine
def hold_span(index: Index, step: int, length: int) -> None:
    for _ in range(length):
        index_kernels.retain(index, step)
        step = int32s_at(_address(index, step), _WORDS)[_PREVIOUS]


@subroutine
def release_span(index: Index, step: int, length: int) -> None:
    for _ in range(length):
        address = _address(index, step)
        if index.identities[step].references == 1:
            for frame in _frame_ids(address):
                if frame >= 0:
                    index_kernels.release(index, frame)
        index_kernels.release(index, step)
        step = int32s_at(address, _WORDS)[_PREVIOUS]


@subroutine
def copy_span(index: Index, step: int, rows: Any, payload_refs: Any) -> None:
    """Fills rows[time, 0] and payload_refs[time, 0]."""
    size = rows.shape[2]
    for time in range(len(rows) - 1, -1, -1):
        address = _address(index, step)
        copy_bytes(rows[time, 0], 0, bytes_at(address + HEADER_BYTES, size), 0, size)
        for slot, frame in enumerate(_frame_ids(address)):
            index_kernels.fill_payload_ref(index, frame, payload_refs[time, 0, slot])
        step = int32s_at(address, _WORDS)[_PREVIOUS]


@kernel
def append(
    index_fields: tuple,
    clock: np.ndarray,
    cursor: np.ndarray,
    ring: np.ndarray,
    kind: int,
    staged: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    step: np.ndarray,
    needed: np.ndarray,
) -> bool:
    """Stores a staged row as a writer's next step, whose id goes in its `ring`.

    Without room it changes nothing, lists the payloads in `needed`, and returns False. That and
    `step` are scratch space: a source for each slot and one more, and a step's bytes.
    """
    index, own = Index(*index_fields), needed[len(needed) - 1]
    own.address, own.length, own.codec = address_of(step), len(step), RAW
    for number in range(len(needed) - 1):
        needed[number].length = payload_refs[number].length if number < len(payload_refs) else 0
    if not index_kernels.has_room_for(index, needed):
        return False
    clock[0] += 1
    position, header = cursor[NEXT], int32s_at(own.address, _WORDS)
    header[0], header[1] = clock[0], clock[0] >> 32
    header[_PREVIOUS] = ring[(position - 1) % len(ring)]
    header[_KIND], header[_SLOTS] = kind, len(needed) - 1
    copy_bytes(step, HEADER_BYTES, staged, 0, len(step) - HEADER_BYTES)
    ids = _frame_ids(own.address)
    for slot, number in enumerate(ids):
        if number != JOINED:
            ids[slot] = index_kernels.acquire(index, digests[number], payload_refs[number])
    stored = index_kernels.acquire(index, (np.int64(scrambled(clock[0])), 0), own)
    # Only now: a frame that came without a payload may belong to the step that is leaving.
    if position - cursor[OLDEST] == len(ring):
        release_span(index, ring[position % len(ring)], 1)
        cursor[OLDEST] += 1
    ring[position % len(ring)], cursor[NEXT] = stored, position + 1
    return True


@kernel
def forget(index: Index, cursor: np.ndarray, ring: np.ndarray) -> None:
    """Lets go of all the steps that a writer holds."""
    release_span(index, ring[(cursor[NEXT] - 1) % len(ring)], cursor[NEXT] - cursor[OLDEST])
    cursor[OLDEST] = cursor[NEXT]


@kernel
def release_spans(index: Index, spans: np.ndarray) -> None:
    for span in spans:
        release_span(index, span.last, span.length)


@kernel
def read_span(index: Index, step: int, rows: np.ndarray, payload_refs: np.ndarray) -> None:
    copy_span(index, step, rows, payload_refs)


@nogil_kernel
def count_steps(
    index: Index, spans: np.ndarray, shapes: np.ndarray, references: np.ndarray, kinds: np.ndarray
) -> bool:
    """Finds each step's reference count and kind. Returns False if the spans are not sound.

    shapes[kind] is a step's bytes, and its slots.
    """
    for span in spans:
        step, later = span.last, 1 << 62
        for _ in range(span.length):
            if not (0 <= step < len(references) and 0 <= span.kind < len(shapes)):
                return False
            if index.places[step].length != shapes[span.kind, 0] or index.places[step].codec != RAW:
                return False
            header = int32s_at(_address(index, step), _WORDS)
            time = load8(bytes_at(address_of(header), 8), 0)
            if (
                header[_KIND] != span.kind
                or header[_SLOTS] != shapes[span.kind, 1]
                or time >= later
            ):
                return False
            references[step] += 1
            kinds[step] = span.kind
            step, later = header[_PREVIOUS], time
    return True


@nogil_kernel
def count_frames(
    index: Index, steps: np.ndarray, leaves: np.ndarray, references: np.ndarray, sizes: np.ndarray
) -> bool:
    """As `rows.count_references`, for sound steps of one kind."""
    is_sound = True
    for step in steps:
        is_sound &= count_row(_frame_ids(_address(index, step)), leaves, references, sizes)
    return is_sound
