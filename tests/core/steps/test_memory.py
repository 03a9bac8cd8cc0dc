"""Memory use, by the buffer's own count. `replay-tf bench` compares that with resident memory."""

import gc
import weakref

import numpy as np
import pytest

from replay_tf import ArraySpec, Prioritized, ReplayBuffer
from replay_tf.benchmarks.workloads import Workload
from replay_tf.core.buffer import Buffer
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.options import Options
from replay_tf.core.snapshots.stream import Snapshot, loaded
from tests.helpers import STACK, assert_same, check, everything, filled, frame, sliding

IMAGE = ArraySpec((48, 48), np.uint8)


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, IMAGE.shape, np.uint8)


@pytest.mark.parametrize("make", [noise, lambda t: frame(t, IMAGE.shape)])
@pytest.mark.parametrize("streams", [1, 3])
def test_max_bytes_evicts_the_oldest_steps(make, streams):
    options = {"num_streams": streams, "max_bytes": 300_000, "sampler": Prioritized()}
    buffer = ReplayBuffer(IMAGE, 10**9, **options)
    for t in range(0, 6000, streams):
        buffer.add_batch([make(t + stream) for stream in range(streams)])
        if t % 30 == 0:
            assert buffer.stats().bytes_used <= 300_000
    assert 240_000 < buffer.stats().bytes_used <= 300_000
    keys = np.sort(buffer.starts())
    assert keys.tolist() == list(range(6000 - len(keys), 6000)) and keys[0] > 0
    assert_same(buffer.get(keys)[0], np.stack([make(key) for key in keys]))
    check(buffer)


def test_a_tight_budget_goes_to_steps_and_not_to_the_encoders_tables():
    buffer = ReplayBuffer(ArraySpec((300, 300), np.uint8), 999, max_bytes=1_500_000)
    assert len(filled(buffer, (frame(t, (300, 300)) for t in range(200)))) == 200


def test_frames_that_recur_for_ever_pin_no_dead_space():
    buffer, used = ReplayBuffer(IMAGE, 1000), []
    for wrap in range(12):
        # Each wrap gains one more frame that never leaves.
        numbers = [
            t // 50 if t % 50 == 0 and t // 50 <= wrap else 1000 * wrap + t + 99
            for t in range(1000)
        ]
        used.append(filled(buffer, map(noise, numbers)).stats().bytes_used)
        assert_same(everything(buffer), np.stack([noise(number) for number in numbers]))
    assert max(used) < 1.22 * 1000 * IMAGE.nbytes
    check(buffer)


def with_new_rows(background, t, rows):
    screen = background.copy()
    screen[t % 40 : t % 40 + rows] = noise(1000 + t)[:rows]
    return screen


def dictionaries(buffer):
    return {
        codec.dictionary
        for codec in buffer._core.gate.state.store.frames._tables.codecs
        if codec.dictionary
    }


def test_references_are_renewed_when_the_screens_change_and_freed_with_their_users():
    def screens(game, count):
        for t in range(count):
            yield noise(0) if t % 500 == 0 else with_new_rows(noise(game), t, 1)

    buffer = ReplayBuffer(IMAGE, 1500, max_bytes=1_000_000)
    first = filled(buffer, screens(0, 6000)).stats().bytes_used
    old_dictionaries = dictionaries(buffer)
    # A dictionary that is not full would simply take the new screens.
    assert all(dictionary.count == dictionary.capacity for dictionary in old_dictionaries)
    last = filled(buffer, screens(1, 4000)).stats().bytes_used
    assert old_dictionaries and not old_dictionaries & dictionaries(buffer)
    assert last < 1.5 * first
    assert_same(everything(buffer), np.stack(list(screens(1, 4000))[-1500:]))
    check(buffer)


def test_references_are_renewed_though_the_new_screens_could_be_copied_from_themselves():
    buffer = filled(ReplayBuffer(IMAGE, 1500), (with_new_rows(noise(0), t, 5) for t in range(9000)))
    (old,) = dictionaries(buffer)
    assert old.count == old.capacity
    tiled = np.tile(noise(1)[:3], (16, 1))
    filled(buffer, (with_new_rows(tiled, t, 1) for t in range(2500)))
    assert old not in dictionaries(buffer)
    check(buffer)


def test_references_are_renewed_when_the_screens_change_just_as_the_dictionary_fills():
    buffer = ReplayBuffer(IMAGE, 300, max_bytes=1_000_000)
    for t in range(9000):
        buffer.add_batch(with_new_rows(noise(0), t, 1))
        (old,) = dictionaries(buffer)
        if old.count == old.capacity - 1:
            break
    # The dictionary has room for only one of these, and the other costs a third of its size.
    scenes = noise(1), np.vstack([noise(1)[:32], noise(2)[32:]])
    filled(buffer, (with_new_rows(scenes[t % 2], t, 1) for t in range(2000)))
    assert old.count == old.capacity and old not in dictionaries(buffer)
    check(buffer)


def test_a_full_dictionary_stays_though_it_filled_on_somewhat_quieter_screens():
    buffer, seen, rows = ReplayBuffer(IMAGE, 300, max_bytes=1_000_000), set(), 1
    for t in range(12_000):
        buffer.add_batch(with_new_rows(noise(0), t, rows))
        seen |= dictionaries(buffer)
        if any(dictionary.count == dictionary.capacity for dictionary in seen):
            rows = 2
    assert rows == 2 and len(seen) == 1


def test_screens_just_too_costly_for_the_dictionary_are_searched_in_the_end():
    def screens(count, new_bytes, period):
        for _ in range(count):
            screen = background.copy()
            screen[:new_bytes] = np.resize(random.integers(0, 256, period), new_bytes)
            yield screen.reshape(84, 84)

    random = np.random.default_rng(0)
    background = random.integers(0, 256, 84 * 84, np.uint8)
    buffer = ReplayBuffer(ArraySpec((84, 84), np.uint8), 3000)
    before = filled(buffer, screens(11_000, 1000, 1000)).stats().bytes_used
    after = filled(buffer, screens(14_000, 1200, 100)).stats().bytes_used
    assert after < 0.7 * before


def test_noise_costs_little_more_than_its_raw_frames():
    buffer = ReplayBuffer(ArraySpec((84, 84, 4), np.uint8), 3000)
    stats = filled(buffer, (step.observation for step in Workload("noise").steps(3000))).stats()
    assert stats.bytes_used < 1.05 * stats.unique_frames * 84 * 84


def test_clear_gives_the_memory_back():
    buffer = filled(ReplayBuffer(STACK, 999), map(sliding, range(999)))
    buffer.clear()
    assert (buffer.stats().unique_frames, buffer.stats().bytes_used < 1000) == (0, True)


def test_every_page_of_payloads_comes_from_the_allocator():
    given, alive = [], weakref.WeakValueDictionary()

    class Watching(PageAllocator):
        def allocate(self, size):
            page = super().allocate(size)
            alive[len(given)] = page.data
            given.append(size)
            return page

    images = np.random.default_rng(0).integers(0, 256, (300, 64, 64), np.uint8)
    buffer = Buffer(Options(ArraySpec((64, 64), np.uint8), 40, codec="none"), Watching())
    for _ in range(2):
        buffer.clear()
        for image in images:
            buffer.add([image])
        loaded(buffer.read_state, b"".join(Snapshot(*buffer.get_state())))()
        gc.collect()
        held = b"".join(page.tobytes() for page in alive.values())
        assert all(image.tobytes() in held for image in images[-40:]) and len(alive) < 6
    assert len(given) > 30
