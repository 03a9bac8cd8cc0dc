"""Both decoders of copy runs, on any tokens that are sound, and not only on the encoder's."""

import numpy as np
import pytest

from replay_tf.core import memory
from replay_tf.core.codecs.codec import UNCOMPRESSED, Dictionary
from replay_tf.core.codecs.copy_runs.codec import CopyRuns
from replay_tf.core.codecs.decoding import Rebuilder
from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.codecs.rebuilding import Target, rebuild_all
from replay_tf.core.jit.structs import address_of_array
from replay_tf.core.sampling.samples import Selection, sample_layout
from tests.helpers import run_python

SAME_SHIFT, PREVIOUS_SHIFT, SAME_PLACE, ANYWHERE, EARLIER = range(5)
RUN_LENGTHS = [0, 1, 7, 63, 64, 65, 127, 128, 129, 300, 960, 1022, 1023]
DISTANCES = [1, 2, 3, 7, 15, 16, 21, 64, 127, 128, 129, 500]
REFERENCES = 3


def random_dictionary(size, random):
    dictionary = Dictionary(size, REFERENCES)
    dictionary.count = REFERENCES
    dictionary.array[: dictionary.nbytes] = random.integers(0, 256, dictionary.nbytes)
    return dictionary


def random_payload(dictionary, modes, random):
    """Returns a payload of tokens in these modes, and the frame that it stands for."""
    size, references = dictionary.frame_bytes, dictionary.array[: dictionary.nbytes].tobytes()
    payload, frame = bytearray(), bytearray()
    current = previous = references, 0  # What a run comes from, and its shift.
    while len(frame) < size:
        literals = random.bytes(min(random.choice([0, 1, 5, 15]), size - len(frame)))
        at, mode = len(frame) + len(literals), int(random.choice(modes))
        run = min(int(random.choice(RUN_LENGTHS)), size - at)
        chosen, extra = previous if mode == PREVIOUS_SHIFT else current, b""
        if mode == SAME_PLACE:
            number = int(random.integers(REFERENCES))
            chosen, extra = (references, number * size), bytes([number])
        elif mode == ANYWHERE:
            offset = int(
                random.choice([0, random.integers(dictionary.nbytes), dictionary.nbytes - run])
            )
            chosen, extra = (references, offset - at), offset.to_bytes(3, "little")
        elif mode == EARLIER:
            back = int(random.choice(DISTANCES))
            chosen, extra = (frame, -back), bytes([0x80 | back & 0x7F, back >> 7])
        source, shift = chosen
        if at + shift < 0 or (source is references and at + shift + run > dictionary.nbytes):
            continue
        if mode != SAME_SHIFT:
            current, previous = chosen, current
        token = len(literals) | (SAME_PLACE if mode == EARLIER else mode) << 4 | run << 6
        payload += token.to_bytes(2, "little") + extra + literals
        frame += literals
        for place in range(at, at + run):
            frame.append(source[place + shift])
    return bytes(payload), bytes(frame)


def random_frames(size, count, random):
    """Returns payloads and their frames: raw, from the dictionary, or also from themselves."""
    dictionary, stored, frames = random_dictionary(size, random), [], []
    for kind in random.choice(["raw", "dictionary", "dictionary", "both"], count):
        modes = range(EARLIER + (kind == "both"))
        payload, frame = random_payload(dictionary, modes, random)
        stored.append(
            (frame, UNCOMPRESSED) if kind == "raw" else (payload, dictionary.codec(CopyRuns))
        )
        frames.append(np.frombuffer(frame, np.uint8))
    payloads = Payloads.of(stored)
    for numbers, _ in payloads.by_codec_and_size(np.full(count, size)):
        assert payloads.at(numbers).is_sound(size)
    return payloads, np.stack(frames)


def rebuilt(payloads, numbers, size, depths):
    """Returns, for each depth, stacks of the first so many frames in numbers[sample, time]."""
    samples, times, slots = numbers.shape
    targets = [
        Target(0, times, 0, depth, size, piece=1 if depth > 1 else size, channels=1)
        for depth in depths
    ]
    lengths = [samples * times * depth * size for depth in depths]
    offsets = np.cumsum([0, *map(memory.padded, lengths)])
    output_buffer = memory.huge_paged(int(offsets[-1]))
    rebuilder = Rebuilder(times, np.full(slots, size), targets, size)
    selection = Selection(sample_layout(0, times, slots, 0, 0), samples)
    selection.frames = payloads.at(numbers)
    inputs = (
        address_of_array(array) for array in (selection.payload_refs, selection.headers["codecs"])
    )
    outputs = address_of_array(output_buffer) + offsets
    rebuilding = rebuilder.rebuilding(len(output_buffer) > 1 << 23).address
    assert rebuild_all(rebuilding, *inputs, selection.layout.size, samples, outputs.ctypes.data, 0)
    return [
        output_buffer[offset : offset + length].reshape(samples, times, size, depth)
        for offset, length, depth in zip(offsets, lengths, depths)
    ]


@pytest.mark.parametrize("size", [63, 64, 65, 127, 1024, 2500, 7056, 70_000])
def test_any_sound_tokens_are_decoded_alone_and_in_stacks(size):
    """Stacks of 2 and 4 take line tables, unless the frames are the smallest or the largest."""
    count, depths = 8 if size > 10_000 else 60, [4, 3, 2, 1]
    payloads, frames = random_frames(size, count, np.random.default_rng(size))
    numbers = np.arange(count - 4)[:, None, None] + np.arange(2)[:, None] + np.arange(4)
    for depth, stacks in zip(depths, rebuilt(payloads, numbers, size, depths)):
        np.testing.assert_array_equal(stacks, frames[numbers[..., :depth]].swapaxes(2, 3))


def test_line_tables_serve_a_batch_that_is_written_past_the_cache():
    random = np.random.default_rng(0)
    payloads, frames = random_frames(7056, 20, random)
    numbers = random.integers(len(frames), size=(160, 2, 4))
    (stacks,) = rebuilt(payloads, numbers, 7056, [4])
    np.testing.assert_array_equal(stacks, frames[numbers].swapaxes(2, 3))


def test_no_access_leaves_a_frame_a_payload_or_a_line_table():
    code = """
        from tests.core.codecs import test_copy_runs as tests
        for size in (64, 127, 2500):
            tests.test_any_sound_tokens_are_decoded_alone_and_in_stacks(size)
    """
    run_python(code, NUMBA_BOUNDSCHECK="1")
