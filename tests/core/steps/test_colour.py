"""A colour image is one frame, and grey stacks of the same shapes stay as small as they were."""

import itertools
import pickle
import zlib

import numpy as np
import pytest

from replay_tf import (
    ActorHub,
    ArraySpec,
    Episode,
    MonteCarlo,
    NStep,
    ReplayBuffer,
    SnapshotError,
    Step,
    Window,
)
from replay_tf.actors.chunks import ChunkDecoder, ChunkEncoder
from replay_tf.core.codecs.payload_refs import JOINED
from replay_tf.core.snapshots.saving import Part, as_bytes
from replay_tf.core.snapshots.stream import Snapshot
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.row_format import IDS_OFFSET
from replay_tf.core.state import State
from replay_tf.core.steps.rows import BLANK, CARRIED
from tests.core.test_interruptions import failing_at_line
from tests.core.test_properties import compare, random_step
from tests.helpers import (
    INT,
    assert_same,
    check,
    colour_sliding,
    everything,
    filled,
    restore,
    snapshot_of,
    spec_like,
    stack,
    trajectory_spec,
)
from tests.oracle import Oracle

SIX = ArraySpec((24, 24, 6), np.uint8)


@pytest.fixture(scope="module")
def greys(colour_screens):
    """Real frames, all different. The noisy row keeps one step alone from showing they are grey."""
    frames = colour_screens[:1300, ::2, ::2, 1].copy()
    frames[:, :20] = np.random.default_rng(0).integers(0, 256, frames[:, :20].shape)
    return frames


def holding(steps, **options):
    return filled(ReplayBuffer(spec_like(steps[0]), 10**4, **options), steps)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
@pytest.mark.parametrize(("images", "axis"), [(1, -1), (3, -1), (4, -1), (1, 0), (3, 0)])
def test_colour_is_seen_from_the_first_step(colour_screens, images, axis, dtype):
    screens = np.moveaxis(colour_screens[200:230].astype(dtype), -1, axis % 3 + 1)
    steps = np.stack([np.concatenate(screens[t : t + images], axis) for t in range(31 - images)])
    buffer = holding(steps)
    assert buffer.stats().frame_references == images * len(steps)
    assert buffer.stats().unique_frames == len({screen.tobytes() for screen in screens})
    assert_same(everything(buffer), steps)


def test_padding_and_black_screens_do_not_end_colour():
    steps = [colour_sliding(t) for t in range(9)]
    steps[0][..., :3] = steps[4][:] = steps[5][..., :3] = 0
    assert holding(steps).stats().frame_references == 2 * 9


ORDERS = {  # Each step's frames, by number. -1 is zeros. Then how many steps may pass for colour.
    "from mid-episode": (lambda t: [t, t + 1, t + 2], 1),
    "zero padding": (lambda t: [t - k if t % 9 >= k else -1 for k in (2, 1, 0)], 0),
    "repeated padding": (lambda t: [t - min(k, t % 9) for k in (2, 1, 0)], 0),
    "newest first": (lambda t: [t + 2, t + 1, t], 1),
    "a stride of 2": (lambda t: [2 * t, 2 * t + 1, 2 * t + 2], 1),
    "seldom changing": (lambda t: [(t + k) // 4 for k in range(3)], 0),
    "interleaved": (lambda t: [t % 6 * 200 + t // 6 + k for k in range(3)], 6),
    "shuffled": (lambda t: [t**3 % 593 + k for k in range(3)], 40),
    "nine deep": (lambda t: list(range(t, t + 9)), 1),
}


@pytest.mark.parametrize("order", ORDERS)
def test_grey_stacks_stay_as_small_as_with_their_axis_given(greys, order):
    numbers, mistaken = ORDERS[order]
    frames = np.concatenate([greys, 0 * greys[:1]])
    steps = [frames[numbers(t)].transpose(1, 2, 0) for t in range(593)]
    detected, declared = holding(steps), holding(steps, frames=-1)
    lost = declared.stats().frame_references - detected.stats().frame_references
    assert lost <= mistaken * len(numbers(0)) * 2 // 3
    allowance = 3 * mistaken * steps[0].nbytes
    assert detected.stats().bytes_used <= 1.03 * declared.stats().bytes_used + allowance
    assert_same(everything(detected), np.stack(steps))


def test_a_games_grey_stack_pays_for_one_step_at_most(seaquest):
    steps = [one.observation[..., :3] for one in seaquest[100:200]]
    detected, declared = holding(steps).stats(), holding(steps, frames=-1).stats()
    assert detected.unique_frames <= declared.unique_frames + 1
    assert detected.bytes_used <= declared.bytes_used + 1.5 * steps[0].nbytes


def test_a_sprite_that_moves_shows_grey_from_the_first_step():
    assert holding([stack(0, 1, 2)]).stats().frame_references == 3


@pytest.mark.parametrize("is_batched", [True, False])
def test_grey_is_seen_in_very_many_streams(is_batched):
    streams = 6000
    frames = np.random.default_rng(0).integers(0, 256, (streams, 14, 14, 5), np.uint8)
    buffer = ReplayBuffer(ArraySpec((14, 14, 3), np.uint8), streams, num_streams=streams)
    for t in range(2):
        if is_batched:
            buffer.add_batch(frames[..., t : t + 3])
        for stream in range(0 if is_batched else streams):
            buffer.add_batch(frames[stream, ..., t : t + 3], stream=stream)
    assert buffer.stats().frame_references > 3 * streams - 20


def test_colour_is_detected_for_each_leaf_but_learns_from_the_others(greys):
    def pair(t):
        now, then = (greys[at : at + 3].transpose(1, 2, 0) for at in (t, t + 1))
        return {"a": now, "b": then, "c": colour_sliding(t, 1, greys.shape[1:])}

    buffer = holding([pair(t) for t in range(0, 100, 5)])
    assert buffer.stats().frame_references == 20 * 7 - 2


def test_the_kind_that_is_not_used_takes_none_of_the_budget(colour_screens):
    screens = colour_screens[:900]
    detected, declared = (
        holding(screens, frames=frames, max_bytes=10**6) for frames in (None, (-1, 3))
    )
    assert detected.stats() == declared.stats()


def test_a_layout_lists_its_kinds_of_frame():
    shapes = {"a": (84, 84, 9), "b": (3, 84, 84), "c": (32, 32, 8), "d": (40, 40), "e": (3,)}
    layout = Layout({k: ArraySpec(v, np.uint8) for k, v in shapes.items()}, {"c": [-1, 4]})
    found = [spec.shape for spec in layout.frame_specs()]
    assert found == [(84, 84), (84, 84, 3), (3, 84, 84), (32, 32, 4), (40, 40)]


@pytest.mark.parametrize(("frames", "slots"), [(None, 2), (-1, 6), ((-1, 2), 3), ([2, 6], 1)])
def test_the_choice_survives_files_pickles_and_actors(frames, slots, tmp_path):
    ReplayBuffer(SIX, 9, frames=frames).save(tmp_path / "file")
    buffer = pickle.loads(pickle.dumps(ReplayBuffer.load(tmp_path / "file")))
    buffer.add_batch(colour_sliding(0))
    with ActorHub(buffer) as hub, pickle.loads(pickle.dumps(hub.writer())) as writer:
        writer.add_batch(colour_sliding(1))
    assert buffer.stats().frame_references == 2 * slots
    assert_same(everything(buffer), np.stack([colour_sliding(0), colour_sliding(1)]))


@pytest.mark.parametrize("seed", range(12))
def test_steps_of_every_kind_mix_in_one_buffer(seed):
    """It is restored into other groupings, and fed by turns directly and by an actor."""
    random, axis, depth = np.random.default_rng(seed), -(seed % 2), (6, 12, 3)[seed % 3]
    codec, dtype = ("auto", "none", "auto", zlib)[seed % 4], ("uint8", "uint16")[seed == 7]
    groupings = [None, None, axis, *((axis, n) for n in (3, 4) if depth % n == 0)]

    def observe(t, is_colour):
        shape = (19, 21)
        grey = stack(*range(t, t + depth), shape=shape)
        image = colour_sliding(t, depth // 3, shape) if is_colour else grey
        if random.random() < 0.2:
            image = random.integers(0, 256, image.shape) * random.integers(2)
        return np.moveaxis(image, -1, axis).astype(dtype)

    spec = {"one": spec_like(observe(0, True)), "other": spec_like(observe(0, True))}
    oracle, saved, times = Oracle(2, 25), None, itertools.count()
    for turn in range(6):
        frames, budget = groupings[random.integers(len(groupings))], (None, 200_000)[seed % 5 < 2]
        options = {"num_streams": 2, "codec": codec, "frames": frames, "max_bytes": budget}
        buffer = ReplayBuffer(trajectory_spec(spec), 50, seed=0, **options)
        if saved:
            restore(buffer, saved)
        encoder, colours = ChunkEncoder(buffer._core.options.portable()), random.integers(2, size=2)
        for t in itertools.islice(times, 12):
            seen = {name: observe(t, colour) for name, colour in zip(spec, colours)}
            one = random_step(random, INT, t)._replace(observation=seen)
            buffer.add_batch(one, stream=turn % 2)
            encoder.add(buffer._core.layout.nest.flatten(one))
            for stream in (0, 1):
                oracle.add(stream, one)
        steps = ChunkDecoder(buffer._core.options).decode(encoder.take())
        buffer._core.add_encoded(1 - turn % 2, steps)
        check(buffer)
        saved = snapshot_of(buffer)
        if budget:
            oracle.forget_before(buffer._core.gate.state.steps.bounds()[0].tolist())
        compare(buffer, oracle, Window(2), None)
    for view in (Step(), NStep(3, 0.5), MonteCarlo(1), Episode(5)):
        if budget:
            # Making room for the view's tables may evict steps.
            buffer._core.with_tables(State.total_weight, buffer._core.plan(view))
            oracle.forget_before(buffer._core.gate.state.steps.bounds()[0].tolist())
        compare(buffer, oracle, view, None)


def test_an_add_that_switches_between_grey_and_colour_can_be_interrupted_anywhere():
    steps = [stack(*range(6)) // 255, colour_sliding(0), colour_sliding(0)[..., ::-1]]
    for count in itertools.count(0, 3):
        buffer = holding(steps[:1])
        with failing_at_line(count, KeyboardInterrupt) as raised:
            filled(buffer, steps[1:])
        stored = len(buffer)
        assert_same(everything(filled(buffer, steps)), np.stack(steps[:stored] + steps))
        check(buffer)
        if not raised:
            break


J = JOINED
MISPLACED = [
    [J, 0, J, 1, J, J],
    [0, J, J, J, J, J],
    [0, J, J, 1, J, 1],
    [0, J, J, J, 1, J],
    [0, J, 1, J, 1, J],
    [0, 0, 0, 1, J, J],
    [0, J, J, BLANK, J, J],
    [0, J, J, 1, J, BLANK],
    [0, J, J, 1, J, CARRIED],
    [0, J, J, 2, J, J],
    [J] * 6,
]


@pytest.mark.parametrize("ids", MISPLACED, ids=str)
def test_a_misplaced_marker_is_refused_from_a_file_and_from_an_actor(ids):
    good, bad = (np.array(one, np.int32).tobytes() for one in ([0, J, J, 1, J, J], ids))
    buffer = holding([colour_sliding(0)], codec="none")
    manifest, parts = buffer._core.get_state()
    body = b"".join(as_bytes(chunk) for part in parts for chunk in part.chunks)
    assert body.count(good) == 1
    with pytest.raises(SnapshotError, match="damaged"):
        restore(buffer, b"".join(Snapshot(manifest, [Part(len(body), [body.replace(good, bad)])])))
    options = buffer._core.options
    (encoder := ChunkEncoder(options)).add([colour_sliding(0)])
    steps = ChunkDecoder(options).decode(encoder.take())
    (rows := steps.rows.copy())[0, IDS_OFFSET : IDS_OFFSET + 24] = list(bad)
    with pytest.raises(ValueError, match="a row|a payload"):
        ChunkDecoder(options)._checked(steps._replace(rows=rows))
