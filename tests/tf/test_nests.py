"""Random specs of lists and record classes through tf.data, against the oracle."""

import collections
import contextlib
import dataclasses

import numpy as np
import pytest
import tensorflow as tf

from replay_tf import ArraySpec, Episode, MonteCarlo, NStep, ReplayBuffer, Step, Window
from tests.helpers import (
    FLOAT,
    INT,
    STACK,
    assert_same,
    episode,
    filled,
    leaves,
    mapped,
    stacked,
    trajectory_spec,
)
from tests.oracle import Oracle

VIEWS = [Step(), Window(2), NStep(2, 0.5), MonteCarlo(0.5), Episode(4)]
Pair = collections.namedtuple("Pair", "z a")


@dataclasses.dataclass(frozen=True)
class State:
    z: object
    a: object


@dataclasses.dataclass
class Backwards:
    """It tells TensorFlow of its fields in another order than it has them."""

    z: object
    a: object

    def __tf_flatten__(self):
        return (), (self.a, self.z)

    @classmethod
    def __tf_unflatten__(cls, _, parts):
        return cls(*reversed(parts))


def random_spec(random, depth=0):
    if depth == 3 or depth and random.random() < 0.5:
        return [INT, FLOAT, FLOAT, ArraySpec((3,), "float32"), STACK][random.integers(5)]
    one, other = random_spec(random, depth + 1), random_spec(random, depth + 1)
    nests = [[one, one], [one, other], [one], State(one, other), State(one, [])]
    nests += [{"z": one, "a": other}, Pair(one, other)]
    return nests[random.integers(len(nests) if depth else 5)]


def eagerly(dataset):
    return list(dataset.take(2))


def traced(dataset):
    return [tf.function(lambda it: next(it))(iter(dataset))]


def in_a_graph(dataset):
    iterator = tf.compat.v1.data.make_initializable_iterator(dataset)
    with tf.compat.v1.Session() as session:
        session.run(iterator.initializer)
        return [session.run(iterator.get_next())]


WAYS = [
    eagerly,
    lambda dataset: eagerly(dataset.prefetch(2)),
    lambda dataset: eagerly(dataset.map(lambda items, info: (items, info))),
    lambda dataset: eagerly(dataset.unbatch().batch(3)),
    traced,
    in_a_graph,
]


@pytest.mark.parametrize("seed", range(30))
def test_every_leaf_comes_through_a_dataset_apart_and_in_its_place(seed):
    random = np.random.default_rng(seed)
    view, way = VIEWS[seed % len(VIEWS)], WAYS[seed % len(WAYS)]
    spec = trajectory_spec(random_spec(random))._replace(policy_info=random_spec(random))
    buffer, oracle = ReplayBuffer(spec, 7, seed=seed), Oracle(1, 7)
    for step in episode([1, 2, 3]) + episode([4, 5]) * 2:
        noise = mapped(lambda leaf: random.integers(99, size=leaf.shape), spec)
        step = step._replace(observation=noise.observation, policy_info=noise.policy_info)
        step = mapped(lambda leaf, value: np.asarray(value, leaf.dtype), spec, step)
        assert buffer.add_batch(step) == oracle.add(0, step)
    expected = oracle.items(view)
    with tf.Graph().as_default() if way is in_a_graph else contextlib.nullcontext():
        dataset = buffer.as_dataset(3, view)
        batches = way(dataset)
    assert batches
    for items, info in batches:
        tf.nest.assert_same_structure((items, info), dataset.element_spec)
        assert_same(items, stacked([expected[key] for key in np.asarray(info.keys)]))


def records():
    attr = pytest.importorskip("attr")
    by_keyword = {name: attr.ib(kw_only=True) for name in "za"}
    return attr.make_class("Plain", ["z", "_a"]), attr.make_class("ByKeyword", by_keyword)


@pytest.mark.parametrize("way", WAYS[:3])
def test_a_class_that_tensorflow_can_rebuild_comes_back_as_itself(way):
    plain, by_keyword = records()
    for kind, is_kept in ((plain, True), (Backwards, True), (by_keyword, False), (State, False)):
        buffer = filled(ReplayBuffer(kind(z=INT, a=[INT]), 3), [kind(z=1, a=[2])])
        items, _ = way(buffer.as_dataset(1))[0]
        assert (type(items).__name__, type(items) is kind) == (kind.__name__, is_kept)
        assert items.z == [1] and leaves(items) == [[1], [2]]


def test_a_private_field_keeps_its_name_in_a_dataset_and_in_a_snapshot(tmp_path):
    kind = dataclasses.make_dataclass("Private", ["_z", "a"])
    filled(ReplayBuffer(kind(INT, INT), 3), [kind(1, 2)]).save(tmp_path / "file")
    for spec in (None, kind(INT, INT)):
        items, _ = next(iter(ReplayBuffer.load(tmp_path / "file", data_spec=spec).as_dataset(1)))
        assert (items._z, items.a) == ([1], [2])
