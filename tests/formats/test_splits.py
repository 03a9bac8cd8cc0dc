"""Tests the syntax of `split` against TFDS's own."""

import random

import pytest
import tensorflow_datasets as tfds

from replay_tf import InvalidArgumentError
from replay_tf.formats.reader import Reader
from replay_tf.formats.splits import resolve_split


class Sharded(Reader):
    def __init__(self, lengths):
        self.splits = {name: sum(shards) for name, shards in lengths.items()}
        self.shard_lengths = lengths.get


def ours(split, lengths):
    return [
        (name, number)
        for name, numbers in resolve_split(split, Sharded(lengths), "data")
        for number in (range(sum(lengths[name])) if numbers is None else numbers)
    ]


def theirs(split, lengths):
    def info(name):
        template = tfds.core.ShardedFileTemplate(
            data_dir=".", dataset_name="set", split=name, filetype_suffix="tfrecord"
        )
        return tfds.core.SplitInfo(name, lengths[name], 0, filename_template=template)

    episodes = []
    for read in tfds.core.SplitDict(map(info, lengths))[split].file_instructions:
        name = "train" if "train" in read.filename else "val"
        first = sum(lengths[name][: int(read.filename.split("-")[-3])]) + read.skip
        count = read.examples_in_shard - read.skip if read.take == -1 else read.take
        episodes += [(name, number) for number in range(first, first + count)]
    return episodes


def test_random_splits_give_what_tfds_gives():
    rng = random.Random(0)

    def term(lengths):
        name = rng.choice(list(lengths))
        total, shards = sum(lengths[name]), len(lengths[name])
        bound = rng.choice(
            [
                lambda: str(rng.randint(-total, total)),
                lambda: f"{rng.randint(-100, 100)}%",
                lambda: f"{rng.randint(-8, 8) * 12.5}%",  # These often fall on a half.
                lambda: f"{rng.choice([1, -1]) * rng.randint(1, shards)}shard",
            ]
        )
        shard = rng.randrange(shards)
        slices = [f"[{bound()}:]", f"[:{bound()}]", f"[{bound()}:{bound()}]", f"[{shard}shard]"]
        return rng.choice(["all", name, *(name + one for one in slices * 3)])

    for _ in range(500):
        lengths = {
            name: [rng.randint(1, 9) for _ in range(rng.randint(1, 4))] for name in ("val", "train")
        }
        split = rng.choice(["+", " + "]).join(term(lengths) for _ in range(rng.randint(1, 3)))
        # Of a slice that ends before it starts, TFDS may read the rest of a shard. We read nothing.
        slices = [numbers for _, numbers in resolve_split(split, Sharded(lengths), "data")]
        if all(numbers is None or numbers.start <= numbers.stop for numbers in slices):
            assert ours(split, lengths) == theirs(split, lengths), (split, lengths)


@pytest.mark.parametrize("split", ["train[10:50%]", "train[:1_0]", "train[-1shard]", "train[-0%:]"])
def test_rare_spellings_give_what_tfds_gives(split):
    assert ours(split, {"train": [7, 8]}) == theirs(split, {"train": [7, 8]})


def test_masks_can_be_sliced_and_are_not_in_all():
    lengths = {"train": [2], "mask/20_percent": [2]}
    assert ours("mask/20_percent[1:]", lengths) == [("mask/20_percent", 1)]
    assert ours("all", lengths) == ours(tfds.Split.TRAIN, lengths) == [("train", 0), ("train", 1)]


@pytest.mark.parametrize(
    ("split", "message"),
    [
        *((one, "must be written like") for one in ["", "train+", "train[", "train[]", "train[1]"]),
        *((f"train[{one}]", "must be written like") for one in ["::2", ":0.8", "1%:2shard", "a:"]),
        ("train[:6]", "beyond the 5 episodes"),
        ("train[-101%:]", "beyond the 100 percent"),
        ("train[2shard]", "beyond the 2 shards"),
        ("all[:1]", "cannot be sliced"),
        ("test[:1]", "no split 'test', only"),
        (["train"], "must be a string"),
    ],
)
def test_a_bad_split_is_refused(split, message):
    with pytest.raises(InvalidArgumentError, match=message):
        ours(split, {"train": [2, 3]})
