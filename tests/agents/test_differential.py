"""Seeded random programs, each run on a drop-in and on its original.

Whatever the original accepts, ours must accept, with the same structure, shapes, dtypes and stored
values. REPLAY_TF_SEEDS=100:400 runs other seeds.
"""

import collections
import contextlib
import copy
import os

import attr
import numpy as np
import pytest
import tensorflow as tf
from tf_agents.replay_buffers import py_hashed_replay_buffer, py_uniform_replay_buffer
from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer
from tf_agents.specs import ArraySpec, tensor_spec
from tf_agents.trajectories.trajectory import Trajectory

import replay_tf
from tests.helpers import frame
from tests.oracle import Oracle

Pair = collections.namedtuple("Pair", "z a")
Record = attr.make_class("Record", ["z", "_a"])
SHAPES = [(), (), (), (1,), (3,), (2, 0), (1, 2), (24, 24), (12, 12, 4), (3, 12, 12, 3)]
DTYPES = [
    *["uint8", "uint8", "float32", "float32", "int32", "bool", "int8", "int16", "int64", "uint16"],
    *["uint32", "uint64", "float16", "float64", "complex64", "complex128", "bfloat16"],
]
REFUSALS = (ValueError, TypeError, NotImplementedError, tf.errors.InvalidArgumentError)
flatten, map_structure = tf.nest.flatten, tf.nest.map_structure


def seeds(count):
    return range(*map(int, os.environ.get("REPLAY_TF_SEEDS", f"0:{count}").split(":")))


def pick(random, *choices):
    return choices[random.integers(len(choices))]


def random_leaf(random, shapes=SHAPES):
    return ArraySpec(pick(random, *shapes), tf.as_dtype(pick(random, *DTYPES)).as_numpy_dtype)


def random_spec(random, shapes=SHAPES, depth=0):
    if depth == 2 or random.random() < 0.35:
        return random_leaf(random, shapes)
    one, other = (random_spec(random, shapes, depth + 1) for _ in range(2))
    return pick(
        random,
        {"z": one, "a/b": other},
        {7: one, 2: other},
        collections.OrderedDict(z=one, a=(), b=other),
        (one, other),
        (one,),
        [one, other],
        Pair(one, other),
        Record(one, other),
    )


def random_array(random, spec, outer):
    """Returns small whole numbers, which every dtype holds. Images are made of a few frames."""
    if len(spec.shape) == 3:
        numbers = random.integers(6, size=(*outer, spec.shape[-1]))
        frames = np.array([frame(number, spec.shape[:2]) % 100 for number in numbers.flat])
        values = np.moveaxis(frames.reshape(*numbers.shape, *spec.shape[:2]), -3, -1)
    else:
        values = random.integers(100, size=(*outer, *spec.shape))
    return np.asarray(values).astype(spec.dtype)


def in_another_dtype(random, array):
    is_plain = array.dtype.kind in "iuf" and array.dtype.itemsize < 8
    return array.astype(pick(random, "float64", "int64")) if is_plain else array


def structure(nest):
    return [(np.shape(leaf), np.asarray(leaf).dtype) for leaf in flatten(nest)]


def contents(nest):
    return [np.asarray(leaf).tobytes() for leaf in flatten(nest)]


def assert_alike(ours, theirs):
    tf.nest.assert_same_structure(ours, theirs)
    assert structure(ours) == structure(theirs)


def assert_equal(ours, theirs):
    assert_alike(ours, theirs)
    assert contents(ours) == contents(theirs)


def assert_as_static(ours, theirs):
    for mine, other in zip(flatten(ours), flatten(theirs), strict=True):
        assert mine.dtype == other.dtype and mine.shape.is_subtype_of(other.shape)


def windows_of(items, batch, steps, stacked=True):
    """Returns each sampled window, as leaves with a time axis."""
    if steps is not None and not stacked:
        parts = zip(*map(flatten, items))
        items = [np.stack(times, int(batch is not None)) for times in parts]
    leaves = [np.asarray(leaf) for leaf in flatten(items)]
    leaves = [leaf[None] if batch is None else leaf for leaf in leaves]
    leaves = [leaf[:, None] if steps is None else leaf for leaf in leaves]
    return list(zip(*leaves))


def assert_stored(window, stored, starts):
    """`stored` has leaves of [stream, time]."""
    leaves, length = flatten(stored), len(window[0])
    assert contents(window) in (
        contents([leaf[stream, start : start + length] for leaf in leaves])
        for stream in range(len(leaves[0]))
        for start in starts
    )


def as_numpy(nest):
    return map_structure(lambda leaf: leaf.numpy() if tf.is_tensor(leaf) else leaf, nest)


class Eager:
    """Runs calls whose `tensors` are fed. Each gives what is known before it runs, and values."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def initialize(self):
        pass

    def call(self, function, *tensors):
        return [], as_numpy(function(*map(tf.constant, tensors)))

    def elements(self, make_dataset, *tensors):
        dataset = make_dataset(*map(tf.constant, tensors))
        return dataset.element_spec, [as_numpy(element) for element in dataset]


class Traced(Eager):
    def call(self, function, *tensors):
        tensors = list(map(tf.constant, tensors))
        concrete = tf.function(function, autograph=False).get_concrete_function(*tensors)
        return concrete.structured_outputs, as_numpy(concrete(*tensors))

    def elements(self, make_dataset, *tensors):
        dataset = tf.function(make_dataset, autograph=False)(*map(tf.constant, tensors))
        iterator, found = iter(dataset), []
        step = tf.function(lambda: next(iterator), autograph=False)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                found.append(as_numpy(step()))
        return dataset.element_spec, found


class Graph:
    def __enter__(self):
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = True  # For speed.
        self.session = tf.compat.v1.Session(graph=tf.Graph(), config=config).__enter__()
        return self

    def __exit__(self, *exception):
        self.session.__exit__(*exception)

    def initialize(self):
        self.session.run(tf.compat.v1.global_variables_initializer())

    def call(self, function, *tensors):
        inputs, feed = self._fed(tensors)
        outputs = function(*inputs)
        if isinstance(outputs, tf.Operation):
            return [], self.session.run(outputs, feed)
        return outputs, self._run(outputs, feed)

    def elements(self, make_dataset, *tensors):
        inputs, feed = self._fed(tensors)
        dataset, found = make_dataset(*inputs), []
        iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
        element = iterator.get_next()
        self.session.run(iterator.initializer, feed)
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                found.append(self._run(element))
        return dataset.element_spec, found

    def _run(self, outputs, feed=None):
        return tf.nest.pack_sequence_as(outputs, self.session.run(flatten(outputs), feed))

    def _fed(self, values):
        inputs = [tf.compat.v1.placeholder(value.dtype, value.shape) for value in values]
        return inputs, dict(zip(inputs, values))


MODES = [Eager, Traced, Graph]


class Sizes:
    """A `sample_batch_size` and a `num_steps`: None, numbers, constants or fed tensors."""

    def __init__(self, random, least=1):
        self.values = [pick(random, None, None, least, 1, 2, 2, 3, 5) for _ in range(2)]
        self.ways = [pick(random, int, int, int, np.int64, "constant", "fed") for _ in range(2)]
        self.fed = [np.int64(value or 0) for value in self.values]

    def given(self, *fed):
        ways = (
            {"constant": lambda x: tf.constant(x, tf.int64), "fed": lambda _, x=tensor: x}.get(
                way, way
            )
            for way, tensor in zip(self.ways, fed)
        )
        return [None if value is None else way(value) for way, value in zip(ways, self.values)]


class TFProgram:
    def __init__(self, random, mode):
        self.random, self.mode = random, mode
        self.spec = random_spec(random, pick(random, SHAPES, SHAPES, [()]))
        self.streams, self.length = int(random.integers(1, 5)), pick(random, 1, 2, 5, 9, 20)
        self.drop, self.shift = random.random() < 0.4, pick(random, None, None, 1, 2, 4)
        options = {"dataset_drop_remainder": self.drop, "dataset_window_shift": self.shift}
        options["stateful_dataset"] = random.random() < 0.2
        spec = map_structure(tensor_spec.from_spec, self.spec)
        self.ours, self.theirs = (
            kind(spec, self.streams, self.length, **options)
            for kind in (replay_tf.TFHashedReplayBuffer, TFUniformReplayBuffer)
        )
        mode.initialize()
        self.added, self.gathered = 0, None
        for name in ("data_spec", "scope", "device", "table_fn", "stateful_dataset"):
            mine, other = (flatten(getattr(one, name)) for one in (self.ours, self.theirs))
            assert mine == other
        assert_equal(*(tf.get_static_value(one.capacity) for one in (self.ours, self.theirs)))

    def both(self, run, function, *tensors):
        """Returns our values and theirs, or None if the original refuses."""
        try:
            known, theirs = run(lambda *fed: function(self.theirs, *fed), *tensors)
        except REFUSALS as error:
            if isinstance(error, tf.errors.InvalidArgumentError) and "is empty" in error.message:
                with pytest.raises(type(error), match="TFUniformReplayBuffer is empty"):
                    run(lambda *fed: function(self.ours, *fed), *tensors)
            return None
        static, ours = run(lambda *fed: function(self.ours, *fed), *tensors)
        assert_as_static(static, known)
        return ours, theirs

    def stored(self):
        if self.gathered is None:
            self.gathered = self.mode.call(self.theirs.gather_all)[1]
        return self.gathered

    def add(self):
        random = self.random
        are_scalars = all(leaf.shape == () for leaf in flatten(self.spec))
        outer = () if are_scalars and random.random() < 0.5 else (self.streams,)
        step = map_structure(lambda leaf: random_array(random, leaf, outer), self.spec)
        fed = flatten(step) if random.random() < 0.6 else []
        if not fed and self.mode.__class__ is Eager:
            step = map_structure(lambda array: in_another_dtype(random, array), step)

        def add(buffer, *tensors):
            return buffer.add_batch(tf.nest.pack_sequence_as(step, tensors) if tensors else step)

        for buffer in (self.theirs, self.ours):
            self.effect(lambda *tensors, buffer=buffer: add(buffer, *tensors), *fed)
        self.added, self.gathered = self.added + 1, None

    def effect(self, function, *tensors):
        if isinstance(self.mode, Graph):
            self.mode.call(function, *tensors)
        else:
            self.mode.call(lambda *fed: (function(*fed), ())[1], *tensors)

    def clear(self):
        self.effect(self.ours.clear), self.effect(self.theirs.clear)
        self.added, self.gathered = 0, None

    def look(self):
        assert_equal(*self.both(self.mode.call, lambda one: (one.num_frames(), one.gather_all())))

    def duplicate(self):
        if not isinstance(self.mode, Graph):
            self.ours = copy.deepcopy(self.ours)

    def get_next(self):
        sizes, stacked = Sizes(self.random, least=0), self.random.random() < 0.7
        if sizes.values[0] == 0 and sizes.values[1] is not None and stacked:
            return  # There the original fails, or loses the time axis.
        get = lambda buffer, *fed: buffer.get_next(*sizes.given(*fed), stacked)  # noqa: E731
        if found := self.both(self.mode.call, get, *sizes.fed):
            self.check_samples([found[0]], [found[1]], *sizes.values, stacked)

    def sample_dataset(self):
        sizes, calls = Sizes(self.random), pick(self.random, None, None, 1, 3, tf.data.AUTOTUNE)

        def make(buffer, *fed):
            return buffer.as_dataset(*sizes.given(*fed), calls).take(3)

        if found := self.both(self.mode.elements, make, *sizes.fed):
            self.check_samples(*found, *sizes.values)

    def check_samples(self, ours, theirs, batch, steps, stacked=True):
        assert_alike(ours, theirs)
        stored, oldest = self.stored(), max(self.added - self.length, 0)
        for (items, info), (_, expected) in zip(ours, theirs):
            np.testing.assert_allclose(info.probabilities, expected.probabilities, rtol=1e-6)
            if steps == 0:
                continue
            windows = (windows_of(part, batch, steps, stacked) for part in (items, info.ids))
            for window, (ids,) in zip(*windows, strict=True):
                assert (np.diff(ids) == 1).all()
                assert_stored(window, stored, [ids[0] - oldest])

    def single_pass(self):
        sizes, calls = Sizes(self.random), pick(self.random, None, None, 3)
        batch, steps = sizes.values
        groups = (self.streams + (batch - 1) * (not self.drop)) // batch if batch else 0
        are_windows_apart = self.shift in (None, steps) and steps
        if steps and groups > 1:
            if not are_windows_apart or min(self.added, self.length) % steps:
                return  # There the original's windows run on into the next streams.

        def make(buffer, *fed):
            return buffer.as_dataset(*sizes.given(*fed), calls, True)

        if found := self.both(self.mode.elements, make, *sizes.fed):
            assert_alike(*found)
            assert_equal(*([info for _, info in elements] for elements in found))
            if self.added <= self.length:
                return assert_equal(*found)
            stored = self.stored()  # After a wrap the original mixes the streams.
            for items, _ in found[0]:
                for window in windows_of(items, batch, steps):
                    assert_stored(window, stored, range(self.length))


@pytest.mark.parametrize("seed", seeds(12))
def test_the_tensorflow_drop_in_does_what_the_original_does(seed):
    random = np.random.default_rng(seed)
    with MODES[seed % 3]() as mode:
        program = TFProgram(random, mode)
        reads = [program.get_next, program.sample_dataset, program.single_pass]
        for round_number in range(3):
            for _ in range(random.integers(0 if round_number == 0 else 1, 5)):
                program.add()
            for read in reads:
                read()
            pick(random, program.get_next, program.look, program.duplicate, program.clear)()
        program.look()


def python_step(random, spec, exact):
    """Returns a batch of one, some of whose leaves are a little off in dtype or shape."""

    def leaf_value(leaf):
        array, luck = random_array(random, leaf, (1,)), random.random()
        if leaf is exact or luck > 0.3:
            return array
        if luck < 0.1 and leaf is not flatten(spec)[0] and array.size:
            return pick(random, array[None], array[..., :1], array.reshape(-1)[:1])
        return in_another_dtype(random, array)

    return map_structure(leaf_value, spec)


@pytest.mark.parametrize("seed", seeds(30))
def test_the_python_drop_in_does_what_both_originals_do(seed):
    random = np.random.default_rng(seed)
    kind, spec, image = py_uniform_replay_buffer.PyUniformReplayBuffer, random_spec(random), None
    if seed % 2:
        kind, image = py_hashed_replay_buffer.PyHashedReplayBuffer, random_leaf(random, SHAPES[7:])
        number, real = (lambda dtype=dtype: ArraySpec((), dtype) for dtype in ("int32", "float32"))
        spec = Trajectory(number(), image, random_leaf(random), spec, number(), real(), real())
    capacity = pick(random, 1, 2, 5, 9)
    with MODES[seed % 3]() as mode:
        ours, theirs = replay_tf.PyHashedReplayBuffer(spec, capacity), kind(spec, capacity)
        assert (ours.capacity, ours.stateful_dataset) == (theirs.capacity, theirs.stateful_dataset)
        assert flatten(ours.data_spec) == flatten(theirs.data_spec)
        for _ in range(40):
            luck, (batch, steps) = random.random(), Sizes(random).values
            if luck < 0.55:
                step = python_step(random, spec, image)
                try:
                    copy.deepcopy(theirs._storage).set(0, python_item(theirs, step))
                except REFUSALS:  # Tried apart, since the original does not survive a refusal.
                    continue
                assert ours.add_batch(step) is theirs.add_batch(step) is None
            elif luck < 0.58:
                assert ours.clear() is theirs.clear() is None
            elif luck < 0.62:
                ours = copy.deepcopy(ours)
            elif luck < 0.92:
                options = batch, steps, random.random() < 0.7
                with contextlib.suppress(OriginalRefuses):
                    expected = accepted(theirs.get_next, *options)
                    with refusal_if_nothing_happened(theirs, steps):
                        found = ours.get_next(*options)
                        check_python_samples([found], [expected], theirs, *options)
            elif not 0 < theirs.size < (steps or 1):
                with contextlib.suppress(OriginalRefuses):
                    known, expected = accepted(mode.elements, two_of(theirs, batch, steps))
                    with refusal_if_nothing_happened(theirs, steps):
                        static, found = mode.elements(two_of(ours, batch, steps))
                        assert_as_static(static, known)
                        check_python_samples(found, expected, theirs, batch, steps)
            assert ours.size == theirs.size
            if theirs.size:
                assert_equal(ours.gather_all(), oldest_first(theirs))


class OriginalRefuses(Exception):
    pass


def accepted(function, *arguments):
    try:
        return function(*arguments)
    except REFUSALS as error:
        raise OriginalRefuses from error


def refusal_if_nothing_happened(original, steps):
    """The original makes steps up while it is empty, and its windows pass any reset."""
    has_window = original.size > 0 or steps == 0
    if original.size and steps and isinstance(stored := oldest_first(original), Trajectory):
        oracle = Oracle(1, original.size)
        for time in range(original.size):
            oracle.add(0, map_structure(lambda leaf, time=time: leaf[0, time], stored))
        has_window = any(
            not oracle.has_gap(0, at, steps) for at in range(original.size - steps + 1)
        )
    if has_window:
        return contextlib.nullcontext()
    return pytest.raises((replay_tf.NotEnoughDataError, tf.errors.OpError), match="have .* need")


def two_of(buffer, batch, steps):
    return lambda: buffer.as_dataset(batch, steps).take(2)


def python_item(original, step):
    item = map_structure(lambda array: array[0], step)
    is_hashed = isinstance(original, py_hashed_replay_buffer.PyHashedReplayBuffer)
    return item._replace(observation=0) if is_hashed else item


def oldest_first(original):
    """Returns the stored steps, where its `gather_all` gives every slot in ring order."""
    slots = (original._np_state.cur_id - np.arange(original.size, 0, -1)) % original.capacity
    steps = [original._decode(original._storage.get(slot)) for slot in slots]
    return map_structure(lambda *leaves: np.stack(leaves)[None], *steps)


def check_python_samples(ours, theirs, original, batch, steps, stacked=True):
    assert_alike(ours, theirs)
    for items in ours if original.size else ():
        for window in windows_of(items, batch, steps, stacked):
            assert_stored(window, oldest_first(original), range(original.size))


@pytest.mark.parametrize("seed", seeds(20))
def test_the_frame_buffer_does_what_the_original_does(seed):
    random = np.random.default_rng(seed)
    kinds = replay_tf.FrameBuffer, py_hashed_replay_buffer.FrameBuffer
    buffers, held = [kind() for kind in kinds], []
    spec = random_leaf(random, [(3,), (1, 2), *SHAPES[7:]])
    # The original takes frames of equal bytes for one, whatever their shapes.
    axis = int(random.integers(-len(spec.shape), len(spec.shape)))
    for _ in range(60):
        luck, array = random.random(), random_array(random, spec, ())
        if luck < 0.4:
            held.append([buffer.compress(array, axis) for buffer in buffers])
            assert_alike(*held[-1])
        elif luck < 0.55:
            handles = [buffer.add_frame(array.take([0], axis)) for buffer in buffers]
            assert type(handles[0]) is type(handles[1])
            held.append([[handle] for handle in handles])
        elif luck < 0.85 and held:
            for buffer, handles in zip(buffers, held.pop(random.integers(len(held)))):
                buffer.on_delete(handles, axis)
        elif 0.85 < luck < 0.88:
            buffers[0].clear(), buffers[1].clear(), held.clear()
        elif 0.88 < luck < 0.94:
            saved, buffers = [buffer.serialize() for buffer in buffers], [kind() for kind in kinds]
            for buffer, data in zip(buffers, saved):
                buffer.deserialize(data)
        elif luck > 0.94:
            buffers = copy.deepcopy(buffers)
        assert len(buffers[0]) == len(buffers[1])
        for pair in held[-3:]:
            assert_equal(*(one.decompress(handles, axis) for one, handles in zip(buffers, pair)))
