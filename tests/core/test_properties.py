"""Random specs and random histories of use, against the oracle."""

import collections
import threading
import zlib

import numpy as np
import pytest

from replay_tf import (
    ArraySpec,
    Chunk,
    Episode,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    Prioritized,
    ReplayBuffer,
    Sequence,
    Step,
    Uniform,
    Window,
)
from replay_tf.core.frames import frame_index
from replay_tf.core.spec.nests import Nest
from tests.helpers import (
    FIRST,
    LAST,
    MID,
    assert_same,
    check,
    frame,
    mapped,
    restore,
    snapshot_of,
    stacked,
    step,
    strings,
    trajectory_spec,
)
from tests.oracle import Oracle

Pair = collections.namedtuple("Pair", "s_tm1 s_t")
SHAPES = [
    *[(), (3,), (2, 0), (5000,), (30, 30), (24, 24, 1), (3, 12, 12, 3), (16, 16, 3, 2)],
    *[(19, 21, depth) for depth in (2, 3, 4, 5, 9)],
    *[(depth, 19, 21) for depth in (4, 9)],
]
DTYPES = ["uint8"] * 6 + ["bool", "int16", "float16", "float32", "uint64", "complex128"]


def random_spec(random, depth=0):
    if depth == 2 or random.random() < 0.4:
        return ArraySpec(SHAPES[random.integers(len(SHAPES))], random.choice(DTYPES))
    one, other = random_spec(random, depth + 1), random_spec(random, depth + 1)
    return [{"b": one, "a": other}, (one, other), [one], Pair(one, one)][random.integers(4)]


def with_shared_leaves(random, spec):
    words = ArraySpec([(), (), (3,), (2, 2), (0,)][random.integers(5)], bytes)
    return {"a": words, "b": spec, "c": ArraySpec((300,), np.float32), "d": ArraySpec((), str)}


def random_value(random, spec, t):
    """Mostly a sliding stack along the shorter end axis, sometimes noise or zeros."""
    luck = random.random()
    if spec.is_string:
        # One is the very bytes of a frame that may be stored beside it, compressed.
        known = [b"", b"\0", b"\0\0", b"go\0", b"\xff", frame(t, (19, 21)).tobytes(), b"%d" % t]
        return strings(known)[random.integers(len(known), size=spec.shape), ...]
    if spec.shape == (300,) and luck < 0.7:
        return np.full(spec.shape, t // 9, spec.dtype)
    if luck < 0.1:
        return np.zeros(spec.shape, spec.dtype)
    if luck < 0.2 or len(spec.shape) < 3:
        return random.integers(0, 256, spec.shape).astype(spec.dtype)
    axis = 0 if spec.shape[0] < spec.shape[-1] else -1
    shape = tuple(np.delete(spec.shape, axis))
    frames = [frame(t + at, shape) for at in range(spec.shape[axis])]
    return np.stack(frames, axis).astype(spec.dtype)


def random_step(random, spec, t, rewards=(), discounts=()):
    # Rewards, discounts and gamma are exact in binary, so any order of summing gives the same bits.
    return step(
        mapped(lambda leaf: random_value(random, leaf, t), spec),
        np.int32(random.choice([FIRST, MID, LAST], p=[0.12, 0.78, 0.1])),
        np.int32(random.choice([MID, LAST], p=[0.9, 0.1])),
        np.float32(random.integers(1, 4, rewards)),
        np.float32(random.choice([0, 1], discounts, p=[0.1, 0.9]) * (random.random() > 0.1)),
        np.int32(t),
    )


def random_chunk(random, spec):
    """Its paths may overlap, and its offsets come in any order, repeat, and may lack 0."""
    paths = [part.path for part in Nest.of(spec, []).descendants()[1:]]
    offsets = {}
    for path in random.choice(paths, random.integers(1, 5)).tolist():
        lowest = random.integers(-4, 3)
        offsets[path] = random.integers(lowest, lowest + 4, random.integers(1, 5))
    padding = ["edge", "zeros"][random.integers(2)]
    return Chunk(offsets, padding=padding, whole=random.random() < 0.3)


def compare(buffer, oracle, view, alpha):
    expected = oracle.items(view)
    assert buffer.starts(view).tolist() == list(expected)
    draw_weights = {
        key: 1.0 if alpha is None else oracle.priorities[key] ** alpha for key in expected
    }
    total = sum(draw_weights.values())
    batches = [buffer.get(list(expected), view)] if expected else []
    if total:
        batches.append(buffer.sample(5, view))
        assert all(draw_weights[key] for key in batches[-1][1].keys)
    else:
        with pytest.raises(NotEnoughDataError, match="have .* need"):
            buffer.sample(5, view)
    for items, info in batches:
        assert_same(items, stacked([expected[key] for key in info.keys]))
        chances = [draw_weights[key] / (total or 1) for key in info.keys]
        np.testing.assert_allclose(info.probabilities, chances, rtol=1e-6)


def update(buffer, oracle, random, keys, steps):
    """Gives the keys some of the fields of these steps."""
    fields = ["action", "reward", "discount", "observation"][: 3 if oracle.history else 4]
    fields = random.choice(fields, random.integers(1, len(fields) + 1), replace=False).tolist()
    values = mapped(lambda leaf: leaf.reshape(*keys.shape, *leaf.shape[1:]), stacked(steps))
    buffer.update(keys, {field: getattr(values, field) for field in fields})
    for key, one in zip(keys.flat, steps):
        oracle.update(key, **{field: getattr(one, field) for field in fields})


def extend(buffer, oracle, random, new_step):
    """Of every stream, or of one."""
    stream = int(random.integers(buffer.num_streams)) if random.random() < 0.5 else None
    streams = range(buffer.num_streams) if stream is None else [stream]
    steps = [
        [new_step(t) for t in range(length)] for length in [random.integers(1, 12)] * len(streams)
    ]
    priorities = np.full((len(streams), len(steps[0])), None)
    given = {"steps": stacked([*map(stacked, steps)])}
    if buffer._core.is_prioritized and random.random() < 0.5:
        given["priorities"] = priorities = random.random(priorities.shape) * 3
    keys = np.array(
        [[*map(oracle.add, [at] * 99, *pair)] for at, *pair in zip(streams, steps, priorities)]
    )
    if len(streams) == 1 and random.random() < 0.7:
        given, keys = mapped(lambda leaf: leaf[0], given), keys[0]
    assert_same(buffer.extend(**given, stream=stream), keys)


@pytest.mark.parametrize("seed", range(60))
def test_a_buffer_behaves_like_lists_of_whole_steps(seed, tmp_path):
    random = np.random.default_rng(seed)
    observation = random_spec(random)
    if seed % 3 == 0:
        observation = with_shared_leaves(random, observation)
    streams, length = int(random.integers(1, 4)), int(random.choice([1, 2, 3, 7, 20, 70]))
    history = [None, None, 1, 4][random.integers(4)]
    alpha = [None, 0.5, 1.0][random.integers(3)]
    codec = ["auto", "auto", "auto", "none", "zstd", "snappy", zlib][random.integers(7)]
    widths = [((), ()), ((), ()), ((2,), ()), ((2,), (2,)), ((), (3,))][seed % 5]
    reward, discount = (ArraySpec(shape, np.float32) for shape in widths)
    buffer = ReplayBuffer(
        trajectory_spec(observation)._replace(reward=reward, discount=discount),
        streams * length,
        num_streams=streams,
        sampler=Uniform() if alpha is None else Prioritized(alpha),
        codec=codec,
        history=history,
        seed=seed,
    )
    oracle = Oracle(streams, length, history)
    views = [Step(), Window(3), NStep(1, 0.5), NStep(4, 0.5), MonteCarlo(1), Episode(5)]
    views += [Episode(4, "zeros"), Sequence(1), Sequence(3, burn_in=2, stride=2)]
    views += [Sequence(2, stride=3), Sequence(2, burn_in=4)]
    views += [Sequence(2, burn_in=seed % 2, stride=1 + seed % 3, whole=True)]
    views += [random_chunk(random, buffer.data_spec) for _ in range(2)]
    for t in range(160):
        luck, stream = random.random(), int(random.integers(streams))
        if luck < 0.04:
            extend(buffer, oracle, random, lambda at: random_step(random, observation, at, *widths))
        elif luck < 0.6:
            steps = [random_step(random, observation, t, *widths) for _ in range(streams)]
            keys = buffer.add_batch(stacked(steps))
            assert keys.tolist() == [oracle.add(*pair) for pair in enumerate(steps)]
        elif luck < 0.72:
            one = random_step(random, observation, t, *widths)
            priority = alpha and random.random() * 3
            (key,) = buffer.add_batch(one, stream=stream, priorities=priority)
            assert key == oracle.add(stream, one, priority)
        elif luck < 0.8 and alpha:
            keys, priorities = random.integers(0, t * streams + 1, 6), random.integers(0, 5, 6)
            buffer.update_priorities(keys, priorities)
            for key, priority in zip(keys, priorities):
                oracle.set_priority(key, float(priority))
        elif 0.8 < luck < 0.83:
            buffer.cut(stream)
            oracle.cut(stream)
        elif 0.83 < luck < 0.84:
            buffer.clear()
            oracle.clear()
        elif 0.84 < luck < 0.86:
            buffer.save(tmp_path / "saved")
            buffer = ReplayBuffer.load(tmp_path / "saved", data_spec=buffer.data_spec, codec=codec)
        elif 0.86 < luck < 0.92:
            keys = random.integers(max(t // 2 - length, -1), t + 1, (2, 3)) * streams + stream
            steps = [random_step(random, observation, t, *widths) for _ in range(keys.size)]
            update(buffer, oracle, random, keys.clip(-1), steps)
        elif luck > 0.92:
            compare(buffer, oracle, views[random.integers(len(views))], alpha)
        assert len(buffer) == len(oracle)
        check(buffer)
    for view in views:
        compare(buffer, oracle, view, alpha)
    for got, expected in zip(buffer.episodes(), oracle.episodes(), strict=True):
        assert_same(got, expected)


class Budgeted:
    """A buffer with `max_bytes` and uneven streams, and its oracle."""

    def __init__(self, seed):
        self.random = random = np.random.default_rng(seed)
        shape = [(4,), (100,), (16, 32), (19, 21, 3), (19, 21, 3)][seed % 5]
        self.observation = ArraySpec(shape, np.uint8)
        self.weights = random.dirichlet([0.3] * int(random.choice([1, 2, 5])))
        self.alpha, self.history = [None, 1.0][random.integers(2)], [None, None, 2][seed % 3]
        self.oracle, self.time = Oracle(len(self.weights), 0, self.history), 0
        self.renew()

    def renew(self):
        streams, length = len(self.weights), int(self.random.choice([40, 10**6, 10**6]))
        self.budget = 80_000 + 12_000 * streams + int(self.random.choice([0, 60_000]))
        self.oracle.length = length
        self.buffer = ReplayBuffer(
            trajectory_spec(self.observation),
            streams * length,
            num_streams=streams,
            sampler=Uniform() if self.alpha is None else Prioritized(self.alpha),
            history=self.history,
            max_bytes=self.budget,
            seed=0,
        )

    def new_steps(self, count):
        self.time += count
        streams = self.random.choice(len(self.weights), count, p=self.weights).tolist()
        steps = (random_step(self.random, self.observation, self.time + t) for t in range(count))
        return list(zip(streams, steps))

    def follow(self):
        """Steps go only for a budget that is nearly used up, and from the longest streams."""
        oracle, used = self.oracle, self.buffer.stats().bytes_used
        before = np.array([len(oracle.stored(stream)) for stream in range(len(self.weights))])
        oldest, end = self.buffer._core.gate.state.steps.bounds()
        assert end.tolist() == [len(steps) for steps in oracle.steps]
        oracle.forget_before(oldest.tolist())
        assert used <= self.budget
        if (shortened := end - oldest < before).any():
            assert used > 0.6 * self.budget
        return (end - oldest)[shortened], (end - oldest).max()

    def add(self, count):
        for stream, one in self.new_steps(count):
            assert self.buffer.add_batch(one, stream=stream) == self.oracle.add(stream, one)
            shortened, longest = self.follow()
            assert (shortened == longest).all()

    def restore_under_a_writer(self):
        data, saved, steps = snapshot_of(self.buffer), self.buffer.stats(), self.new_steps(40)
        self.renew()
        add = self.buffer.add_batch
        writer = threading.Thread(target=lambda: [add(one, stream=at) for at, one in steps])
        writer.start()
        restore(self.buffer, data)
        writer.join()
        replaced = len(steps) - (self.buffer.stats().steps_added - saved.steps_added)
        self.oracle.rewound = {stream for stream, _ in steps[:replaced]}
        for stream, one in steps[replaced:]:
            self.oracle.add(stream, one)
        self.follow()


@pytest.mark.parametrize("seed", range(10))
def test_a_budget_holds_through_samples_uneven_streams_and_restores(seed, monkeypatch):
    monkeypatch.setattr(frame_index, "_MOST_REBUILT", 100)  # As a large index does.
    run, views = (
        Budgeted(seed),
        [
            Window(3),
            NStep(2, 0.5),
            MonteCarlo(1),
            MonteCarlo(0),
            Episode(5),
            Sequence(3, burn_in=1, stride=2),
            Chunk({"observation": [-1, 0], "action": range(3)}, whole=seed % 2),
        ],
    )
    for _ in range(14):
        run.add(int(run.random.choice([30, 500])))
        luck, view = run.random.random(), views[run.random.integers(len(views))]
        if luck < 0.3:
            run.restore_under_a_writer()
        elif luck < 0.5 and run.alpha:
            for key in run.random.choice(run.buffer.starts(), 9).tolist():
                run.buffer.update_priorities([key], priority := float(key % 4))
                run.oracle.set_priority(key, priority)
        elif luck > 0.7:
            keys = run.random.choice(run.buffer.starts(), 30)
            update(run.buffer, run.oracle, run.random, keys, [one for _, one in run.new_steps(30)])
            run.follow()
        batch, info = run.buffer.sample(20, view)
        run.follow()
        assert_same(batch, stacked([run.oracle.item(view, key) for key in info.keys]))
        check(run.buffer)
    compare(run.buffer, run.oracle, view, run.alpha)


@pytest.mark.parametrize("seed", range(15))
def test_any_nest_comes_back_exactly_with_any_stack_axis(seed):
    random = np.random.default_rng(seed)
    spec = {"z": random_spec(random), "image": ArraySpec((5, 40, 7), random.choice(DTYPES))}
    frames = {"image": [0, 1, 2, -1, "whole", "column"][seed % 6]}
    buffer, oracle = ReplayBuffer(spec, 9, frames=frames), Oracle(1, 9)
    for t in range(25):
        value = mapped(lambda leaf, t=t: random_value(random, leaf, t), spec)
        assert buffer.add_batch(value) == oracle.add(0, value)
    check(buffer)
    for view in (Step(), Window(4)):
        compare(buffer, oracle, view, None)
