"""Kernels for steps that are kept in the frame store, for as long as anything refers to them.

Each step is a raw payload: a header, and then the step's row. The header links to the writer's
previous step. So a *span*, which is some consecutive steps of one writer, is known by the id of its
last step and its length. A span holds a reference to each of its steps, and a step to its frames.
"""

import numpy as np

from replay_tf.core.codecs.payload_refs import JOINED, RAW
from replay_tf.core.frames import index_kernels
from replay_tf.core.frames.index_kernels import Index
from replay_tf.core.jit.decorators import inlined, kernel, nogil_kernel, record, subroutine
from replay_tf.core.jit.vectors import address_of, bytes_at, copy_bytes, int32s_at, load8
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.steps.rows import count_row

# The header's int32 words. The time makes each step's bytes differ from every other's.
_TIME_LOW, _TIME_HIGH, _PREVIOUS_STEP, _LAYOUT, _SLOTS, _HEADER_WORDS = range(6)
HEADER_BYTES = 4 * _HEADER_WORDS
# A writer's cursor has the position of the oldest step that it keeps, and that of its next step.
OLDEST, NEXT = 0, 1
SPAN = record(last_step="<i4", length="<i4", step_layout="<i4")
# What `count_references` needs of a step layout. Its SLOT_RANGEs are a slice of those of all.
STEP_LAYOUT = record(step_bytes="i8", slots="i8", first_range="i8", end_range="i8")


@subroutine
def split_mix(number: int) -> np.uint64:
    """Returns the output of the SplitMix64 generator for a count. No two counts have the same."""
    bits = np.uint64(number) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ bits >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ bits >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return bits ^ bits >> np.uint64(31)


@inlined
def _header_of(index: Index, step: int) -> np.ndarray:
    place = index.places[step]
    return int32s_at(index.pages[place.page].address + place.offset, _HEADER_WORDS)


@inlined
def _frame_ids_after(header: np.ndarray) -> np.ndarray:
    return int32s_at(address_of(header) + HEADER_BYTES + IDS_OFFSET, header[_SLOTS])


@subroutine
def retain_span(index: Index, step: int, length: int) -> None:
    for _ in range(length):
        index_kernels.retain(index, step)
        step = _header_of(index, step)[_PREVIOUS_STEP]


@subroutine
def release_span(index: Index, step: int, length: int) -> None:
    for _ in range(length):
        header = _header_of(index, step)
        if index.identities[step].references == 1:
            for frame in _frame_ids_after(header):
                if frame >= 0:
                    index_kernels.release(index, frame)
        index_kernels.release(index, step)
        step = header[_PREVIOUS_STEP]


@kernel
def release_spans(index: Index, spans: np.ndarray) -> None:
    for span in spans:
        release_span(index, span.last_step, span.length)


@kernel
def copy_span(index: Index, step: int, rows: np.ndarray, payload_refs: np.ndarray) -> None:
    """Fills `rows[time, 0]` and `payload_refs[time, 0]` from the span that ends with `step`."""
    size = rows.shape[2]
    for time in range(len(rows) - 1, -1, -1):
        header = _header_of(index, step)
        copy_bytes(rows[time, 0], 0, bytes_at(address_of(header) + HEADER_BYTES, size), 0, size)
        for slot, frame in enumerate(_frame_ids_after(header)):
            index_kernels.fill_payload_ref(index, frame, payload_refs[time, 0, slot])
        step = header[_PREVIOUS_STEP]


@kernel
def append(
    plain_index: tuple,
    clock: np.ndarray,
    cursor: np.ndarray,
    kept_steps: np.ndarray,
    step_layout: int,
    row: np.ndarray,
    digests: np.ndarray,
    payload_refs: np.ndarray,
    step_buffer: np.ndarray,
    room_needed: np.ndarray,
) -> bool:
    """Stores a staged row as a writer's next step.

    Args:
        plain_index: The frame store's `Index` as a plain tuple, which is faster to pass.
        clock: The server's clock, which gives the step its time.
        cursor: The writer's cursor.
        kept_steps: The ids of the writer's latest steps, as a ring. The oldest makes way.
        step_layout: The number of the step's layout.
        row: The staged row, whose slots index `digests` and `payload_refs`.
        digests: The hashes of the staged frames.
        payload_refs: The payloads of the staged frames that the store lacks.
        step_buffer: Working space for the step's header and row.
        room_needed: Gets the length of each slot's payload, and last the step's own payload.

    Returns:
        False if nothing was stored, because `room_needed` must be reserved first.
    """
    index = Index(*plain_index)
    slots = len(room_needed) - 1
    for slot in range(slots):
        room_needed[slot].length = payload_refs[slot].length if slot < len(payload_refs) else 0
    payload = room_needed[slots]
    payload.address = address_of(step_buffer)
    payload.length = len(step_buffer)
    payload.codec = RAW
    if not index_kernels.has_room_for(index, room_needed):
        return False

    clock[0] += 1
    position = cursor[NEXT]
    header = int32s_at(payload.address, _HEADER_WORDS)
    header[_TIME_LOW], header[_TIME_HIGH] = clock[0], clock[0] >> 32
    header[_PREVIOUS_STEP] = kept_steps[(position - 1) % len(kept_steps)]
    header[_LAYOUT] = step_layout
    header[_SLOTS] = slots
    copy_bytes(step_buffer, HEADER_BYTES, row, 0, len(step_buffer) - HEADER_BYTES)
    frame_ids = _frame_ids_after(header)
    for slot, staged in enumerate(frame_ids):
        if staged != JOINED:
            frame_ids[slot] = index_kernels.acquire(index, digests[staged], payload_refs[staged])
    # No two steps are equal, so a number that never repeats does as well as a hash.
    step = index_kernels.acquire(index, (np.int64(split_mix(clock[0])), 0), payload)

    # The oldest step goes only now, since it may hold a frame that came without a payload.
    if position - cursor[OLDEST] == len(kept_steps):
        release_span(index, kept_steps[position % len(kept_steps)], 1)
        cursor[OLDEST] += 1
    kept_steps[position % len(kept_steps)] = step
    cursor[NEXT] += 1
    return True


@kernel
def release_kept_steps(index: Index, cursor: np.ndarray, kept_steps: np.ndarray) -> None:
    latest = kept_steps[(cursor[NEXT] - 1) % len(kept_steps)]
    release_span(index, latest, cursor[NEXT] - cursor[OLDEST])
    cursor[OLDEST] = cursor[NEXT]


@nogil_kernel
def count_references(
    index: Index,
    spans: np.ndarray,
    layouts: np.ndarray,
    slot_ranges: np.ndarray,
    step_references: np.ndarray,
    frame_references: np.ndarray,
    frame_sizes: np.ndarray,
) -> bool:
    """Fills the last three arrays, by id, and tells whether the spans and their steps are sound."""
    for span in spans:
        step = span.last_step
        later_time = 1 << 62
        for _ in range(span.length):
            if not (0 <= step < len(step_references) and 0 <= span.step_layout < len(layouts)):
                return False
            layout = layouts[span.step_layout]
            if index.places[step].length != layout.step_bytes or index.places[step].codec != RAW:
                return False
            header = _header_of(index, step)
            time = load8(bytes_at(address_of(header), 8), 0)
            has_layout = header[_LAYOUT] == span.step_layout and header[_SLOTS] == layout.slots
            if not has_layout or time >= later_time:
                return False
            if step_references[step] == 0:  # A step refers to its frames only once.
                ranges = slot_ranges[layout.first_range : layout.end_range]
                if not count_row(_frame_ids_after(header), ranges, frame_references, frame_sizes):
                    return False
            step_references[step] += 1
            step = header[_PREVIOUS_STEP]
            later_time = time
    return True
