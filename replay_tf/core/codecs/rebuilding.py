"""The kernels that rebuild a batch's stacks from payloads, on one thread or several.

Each thread claims some samples. It decodes their frames into its own scratch space, which stays in
the processor's cache, and interleaves them from there into the outputs. A frame that several of a
sample's stacks share is decoded once.

One helper thread joins in for each 512 KB of the batch, up to eight cores in all. For JPEGs it is
one for each 32 KB, up to 64 cores. Since threads claim samples as they go, the caller never waits
for a helper that has not begun.

A frame that is a whole leaf is decoded in its place in the batch, unless its codec could write past
its end into another item. While the batches in use take over 16 MB, frames are instead written with
non-temporal stores, which bypass the cache. The exceptions are interleaved stacks that are no
multiple of 16 bytes, or have no vector routine. An op knows how many batches are in use, and for
NumPy's `sample` we assume two.
"""

from typing import NamedTuple

import numpy as np
from numba import types

from replay_tf.core.codecs import interleaving, line_tables, stacks
from replay_tf.core.codecs.copy_runs import tokens
from replay_tf.core.codecs.payload_refs import (
    CODEC,
    DECODERS,
    JOINED,
    MAX_DICTIONARY_BYTES,
    PAYLOAD_REF,
    RAW,
    UNDECODABLE,
)
from replay_tf.core.jit.callbacks import Callbacks
from replay_tf.core.jit.decorators import (
    Record,
    inline_subroutine,
    nogil_kernel,
    record,
    subroutine,
)
from replay_tf.core.jit.structs import Struct, array_reader, record_reader, strided_array_reader
from replay_tf.core.jit.system import free, malloc
from replay_tf.core.jit.vectors import (
    LINE,
    SLACK,
    address_of,
    bytes_at,
    fetch_and_add,
    local_words,
    prefetch,
)
from replay_tf.core.threads.helper_kernels import TASK_FIELDS, work_together


class Target(NamedTuple):
    """Which of each sample's payload_refs[time, slot] make the stacks of one output array."""

    first_time: int
    times: int  # A sample has so many stacks in the output.
    first_slot: int
    depth: int  # `stacks.py` describes this and the next two.
    size: int
    piece: int
    channels: int  # A colour image is expected to join so many slots.

    def compiled(self, is_streamed: bool) -> tuple[int, ...]:
        """Returns the fields of a COMPILED_TARGET, and compiles the vector code that it names."""
        *_, depth, size, piece, channels = self
        of_slices = interleaving.interleaver(depth, size, piece, is_streamed)
        of_images = interleaving.interleaver(
            depth // channels, size * channels, piece * channels, is_streamed
        )
        takes_tables = interleaving.takes_line_tables(depth, size, piece)
        runs_decoder = DECODERS.address_of(tokens.decode) if takes_tables else 0
        return *self, is_streamed, of_slices, of_images, runs_decoder


COMPILED_TARGET = record(
    **dict.fromkeys(Target._fields, "i8"),
    is_streamed="i8",  # Its stacks are written past the cache.
    interleaver="i8",  # The address of the vector code for a frame in every slot, or 0.
    image_interleaver="i8",  # The same for images of `channels` slots.
    runs_decoder="i8",  # The address of `tokens.decode` if `interleaver` takes line tables, or 0.
)


class Rebuilding(NamedTuple):
    """How the frames of each sample become stacks."""

    targets: np.ndarray  # A COMPILED_TARGET for each output.
    times: int  # This and `slots` are the shape of a sample's payload refs.
    slots: int
    places: int  # A thread keeps so many decoded frames.
    scratch_bytes: int  # The room for all of those, in whole cache lines.
    work: int  # The address of `rebuild_some`.


class _Scratch(NamedTuple):
    """One thread's recently decoded frames. Each has a *place*: an equal share of these arrays."""

    places: np.ndarray  # A _PLACE for each.
    frames: np.ndarray
    line_tables: np.ndarray  # A frame whose table would not fit in its share is decoded whole.


_PLACE = record(
    tag="i8",  # The address of its frame's payload, or minus the size of a frame of zeros.
    last_use="i8",
    address="i8",  # What an interleaver takes for its frame.
)
_BY_LINES = 1 << 62  # It is added to the tag of a frame that may have a line table.
_LINE_TABLE_WORDS = 4000

_TASK = record(
    **TASK_FIELDS,
    rebuilding="i8",  # This and the next five are the arguments of `rebuild_all`.
    payload_refs="i8",
    codecs="i8",
    sample_bytes="i8",
    count="i8",
    outputs="i8",
    threads="i8",
    claimed="(1,)i8",  # How many samples the threads have taken on.
)

REBUILDING = Struct(Rebuilding(np.zeros(0, COMPILED_TARGET), 0, 0, 0, 0, 0))
REBUILDERS = Callbacks(types.boolean(*[types.int64] * 7))  # The type of `rebuild_all`.

_TASK_WORDS = _TASK.itemsize // 8
_PLACE_BYTES, _CODEC_BYTES = _PLACE.itemsize, CODEC.itemsize
_task_at, _codec_at = record_reader(_TASK), record_reader(CODEC)
_places_at, _words_at = array_reader(_PLACE), array_reader(np.int64)
_rebuilding_at = REBUILDING.reader()
_payload_refs_at = strided_array_reader(PAYLOAD_REF, 3)
_codec_tables_at = strided_array_reader(np.int64)
_call_decoder = DECODERS.caller()


@nogil_kernel
def rebuild_all(
    rebuilding: int,
    payload_refs: int,
    codecs: int,
    sample_bytes: int,
    count: int,
    outputs: int,
    helpers: int,
) -> bool:
    """Builds the stacks of `count` samples, and returns whether it could.

    It fails for lack of memory, or else marks a damaged payload's ref as UNDECODABLE.

    Args:
        rebuilding: The address of a packed `Rebuilding`.
        payload_refs: The address of the first sample's payload refs.
        codecs: Where the first sample has the address of its CODEC table.
        sample_bytes: How much further on the next sample has each of those two.
        count: How many samples there are.
        outputs: The address of a list of each target's output address.
        helpers: How many helper threads may join in.
    """
    address = address_of(local_words(_TASK_WORDS))
    task = _task_at(address)
    task.function = _rebuilding_at(rebuilding).work
    task.has_failed = False
    task.rebuilding = rebuilding
    task.payload_refs = payload_refs
    task.codecs = codecs
    task.sample_bytes = sample_bytes
    task.count = count
    task.outputs = outputs
    task.threads = 1 + helpers
    task.claimed[0] = 0
    return work_together(address, helpers)


def rebuild_some(address: int) -> bool:
    """Does one thread's part of the _TASK at an address, and returns whether it could."""
    task = _task_at(address)
    rebuilding = _rebuilding_at(task.rebuilding)
    count = rebuilding.places
    memory = malloc(LINE + rebuilding.scratch_bytes + count * (_PLACE_BYTES + 8))
    if not memory:
        return False
    frames = bytes_at(memory + -memory % LINE, rebuilding.scratch_bytes)
    places = _places_at(address_of(frames) + len(frames), (count,))
    for place in places:
        place.tag = place.last_use = 0
    scratch = _Scratch(places, frames, local_words(_LINE_TABLE_WORDS))
    addresses = _words_at(address_of(places) + count * _PLACE_BYTES, (count,))
    try:
        _rebuild_samples(task, rebuilding, scratch, addresses)
    except Exception:
        free(memory)
        return False
    free(memory)
    return True


@subroutine
def _rebuild_samples(
    task: Record, rebuilding: Rebuilding, scratch: _Scratch, addresses: np.ndarray
) -> None:
    """Builds the stacks of the samples that this thread claims, until none is left."""
    shape = task.count, rebuilding.times, rebuilding.slots
    payload_refs = _payload_refs_at(task.payload_refs, shape, task.sample_bytes)
    codec_tables = _codec_tables_at(task.codecs, (task.count,), task.sample_bytes)
    outputs = _words_at(task.outputs, (len(rebuilding.targets),))
    clock = 0
    while True:
        first, stop = _claim(task)
        if first >= stop:
            return
        _prefetch_sample(payload_refs, first)
        for sample in range(first, stop):
            if sample + 1 < stop:
                _prefetch_sample(payload_refs, sample + 1)
            codecs = codec_tables[sample]
            for time in range(rebuilding.times):
                refs = payload_refs[sample, time]
                for target, output in zip(rebuilding.targets, outputs):
                    row = time - target.first_time
                    if 0 <= row < target.times:
                        to = output + (sample * target.times + row) * target.depth * target.size
                        _rebuild_stack(to, target, row, refs, codecs, scratch, addresses, clock)
                        clock += target.depth


@subroutine
def _claim(task: Record) -> tuple[int, int]:
    """Takes on a range of samples. A claim is slow, so they are long at first and short at last."""
    wanted = max((task.count - task.claimed[0]) // (2 * task.threads - 1), 1)
    first = fetch_and_add(task.claimed, wanted)
    return first, min(first + wanted, task.count)


@subroutine
def _prefetch_sample(payload_refs: np.ndarray, sample: int) -> None:
    for time in range(min(payload_refs.shape[1], 2)):
        for ref in payload_refs[sample, time]:
            for at in range(0, 8 * LINE, LINE):  # A count that varied would be mispredicted.
                prefetch(ref.address + min(at, ref.length))


@inline_subroutine
def _rebuild_stack(
    to: int,
    target: Record,
    row: int,
    refs: np.ndarray,
    codecs: int,
    scratch: _Scratch,
    addresses: np.ndarray,
    clock: int,
) -> None:
    """Writes a sample's stack number `row` to the address `to`, from one time's payload refs.

    `addresses` is room for those of its frames. `clock` is at least any place's `last_use`.
    """
    first = target.first_slot
    channels = 1
    while channels < target.depth and refs[first + channels].address == JOINED:
        channels += 1
    depth, size, piece = target.depth, target.size * channels, target.piece * channels
    interleaver, runs_decoder = target.interleaver, target.runs_decoder
    places = len(scratch.places)
    if channels > 1:
        depth //= channels
        places //= channels  # Fewer places keep the larger frames in the processor's cache.
        interleaver = target.image_interleaver if channels == target.channels else 0
        runs_decoder = 0
    if depth == 1 and refs[first].codec != RAW and not target.is_streamed:
        # A lone frame is decoded in place, if its codec can spill only onto this sample's later
        # frames, which are written next.
        codec = _codec_at(codecs + refs[first].codec * _CODEC_BYTES)
        room = (target.times - row) * size
        if room >= size + SLACK or not codec.spills:
            _decode_into(bytes_at(to, room), size, refs[first], codec)
            return
    for number in range(depth):
        ref = refs[first + number * channels]
        now = clock + number + 1
        addresses[number] = _decoded(ref, codecs, size, scratch, places, now, runs_decoder)
    stacks.interleave(to, addresses, depth, size, piece, interleaver, target.is_streamed)


@inline_subroutine
def _decoded(
    ref: Record, codecs: int, size: int, scratch: _Scratch, places: int, now: int, runs_decoder: int
) -> int:
    """Returns a frame's address for an interleaver, decoding it unless the scratch space has it.

    It uses only the first so many `places`. A frame whose codec has `runs_decoder` may get a line
    table.
    """
    if ref.address and ref.codec == RAW:
        return ref.address
    codec = _codec_at(codecs + ref.codec * _CODEC_BYTES)
    table_room = len(scratch.line_tables) // len(scratch.places) * 8
    is_by_lines = codec.decoder == runs_decoder and line_tables.table_bytes(size) <= table_room
    tag = -size
    if ref.address:
        tag = ref.address + _BY_LINES if is_by_lines else ref.address
    number = _find_place(scratch.places, places, tag)
    place: Record = scratch.places[number]
    place.last_use = now
    if place.tag != tag:
        frame_room = len(scratch.frames) // len(scratch.places)
        frame = bytes_at(address_of(scratch.frames) + number * frame_room, size + SLACK)
        table = bytes_at(address_of(scratch.line_tables) + number * table_room, table_room)
        payload, dictionary = _payload_and_dictionary(ref, codec)
        place.tag = tag
        place.address = address_of(frame)
        if not ref.address:
            frame[:size] = 0
        elif is_by_lines and tokens.decode_lines(payload, dictionary, frame, size, table):
            place.address = -address_of(table)
        else:
            _decode_into(frame, size, ref, codec)
    return place.address


@inline_subroutine
def _find_place(places: np.ndarray, count: int, tag: int) -> int:
    """Returns which of the first `count` places has this tag, or else is least recently used."""
    oldest = 0
    for number in range(count):
        if places[number].tag == tag:
            return number
        if places[number].last_use < places[oldest].last_use:
            oldest = number
    return oldest


@inline_subroutine
def _payload_and_dictionary(ref: Record, codec: Record) -> tuple[np.ndarray, np.ndarray]:
    payload = bytes_at(ref.address, ref.length + SLACK)
    return payload, bytes_at(codec.dictionary, MAX_DICTIONARY_BYTES + SLACK)


@subroutine
def _decode_into(frame: np.ndarray, size: int, ref: Record, codec: Record) -> None:
    payload, dictionary = _payload_and_dictionary(ref, codec)
    length = ref.length
    ref.length = UNDECODABLE  # It stands if the decoder raises.
    _call_decoder(codec.decoder, (payload, dictionary, frame, size))
    ref.length = length
