"""A user's type checker knows what the public classes take and give."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytest.importorskip("mypy")

# A line that ends in "# error: code" must be reported with that code, and no other line at all.
PROGRAM = """
import dataclasses
import gzip
import io
import pathlib
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from typing_extensions import assert_type

import replay_tf
from replay_tf import ArraySpec, NStep, ReplayBuffer, SampleInfo, Transition


class Pair(NamedTuple):
    first: ArraySpec
    second: list[ArraySpec]


@dataclasses.dataclass
class Record:
    value: ArraySpec


class Subclass(ReplayBuffer):
    pass


def priority(batch: replay_tf.SequenceBatch, loss_info: Any) -> np.ndarray:
    return np.ones(8)


leaf = ArraySpec((84, 84, 4), np.uint8)
buffer = ReplayBuffer({"a": leaf, "b": (tf.TensorSpec([3]), Pair(leaf, [leaf]))}, 100)
ReplayBuffer(Record(leaf), 100, codec=zlib, frames={"value": (-1, 4)}, directory=pathlib.Path())
ReplayBuffer(leaf, 100, codec="zstd", frames=-1, sampler=replay_tf.Prioritized(), keep_saves=None)

keys = buffer.add_batch({"a": np.zeros(3), "b": (1.0, [tf.zeros(3), "text"])}, priorities=2.0)
buffer.extend([[1, 2], [3, 4]], stream=0, priorities=np.ones(2))
buffer.update_priorities(keys, [1.0])
buffer.update([0, 1], {"a": np.zeros((2, 3))})
buffer.stack_observation({"pixels": np.zeros(3)}, 0)
buffer.save(pathlib.Path("file"))
buffer.save(io.BytesIO())
buffer.save(gzip.open("file", "wb"))
with buffer.prefill():
    replay_tf.write_summaries(buffer, tf.Variable(0))

assert_type(buffer.sample(32, NStep(3, 0.99)), tuple[Transition, SampleInfo])
assert_type(buffer.sample(32), tuple[Any, SampleInfo])
assert_type(buffer.sample(32, replay_tf.Window(2)), tuple[Any, SampleInfo])
assert_type(buffer.get(keys, replay_tf.Episode(9)), tuple[replay_tf.EpisodeBatch, SampleInfo])
assert_type(buffer.batches(32, NStep(3, 0.99)), Iterator[tuple[Transition, SampleInfo]])
assert_type(buffer.stats(), replay_tf.Stats)
assert_type(buffer.name, str)
with Subclass.load("file", data_spec=leaf) as loaded:
    assert_type(loaded, Subclass)

py_buffer = replay_tf.PyHashedReplayBuffer(leaf, 100, codec="none")
tf_buffer = replay_tf.TFHashedReplayBuffer(tf.TensorSpec([3]), batch_size=2, max_length=9)
py_buffer.add_batch(np.zeros(3))
tf_buffer.get_next(8, num_steps=2)
tf_buffer.as_dataset(tf.constant(8), sequence_preprocess_fn=lambda item: item)
assert_type(replay_tf.import_checkpoint("folder", tf_buffer), int)
replay_tf.Observer(py_buffer)({"a": 1})

mixture = replay_tf.Mixture([buffer, py_buffer], [0.25, 0.75])
replay_tf.Mixture((buffer, buffer), lambda number: np.ones(2) / 2)
assert_type(mixture.sample(8, replay_tf.MonteCarlo(0.9))[0], replay_tf.MonteCarloBatch)
chunk = replay_tf.Chunk({"a": range(-1, 1), "b/0": [0, 2], "b/1": np.arange(3)}, whole=True)
assert_type(mixture.sample(8, chunk)[0], replay_tf.ChunkBatch)
replay_tf.learner_arguments(mixture, 8, replay_tf.Sequence(4), priority_fn=priority)

frames = replay_tf.FrameBuffer(codec=zlib)
frames.on_delete(frames.compress(np.zeros((8, 8, 4))))
assert_type(frames.add_frame([1, 2]), int)

ReplayBuffer(leaf, "many")  # error: arg-type
ReplayBuffer(leaf, 100, sampler="uniform")  # error: arg-type
ReplayBuffer(leaf, 100, num_stream=2)  # error: call-arg
buffer.sample("32")  # error: call-overload
buffer.sample(32, "NStep")  # error: call-overload
buffer.sample(32, NStep(3, 0.99))[0].observation  # error: attr-defined
buffer.add_batch(None)  # error: arg-type
buffer.add_batch(1, 0)  # error: misc
buffer.add(1)  # error: attr-defined
mixture.add_batch(1)  # error: attr-defined
frames.add(1)  # error: attr-defined
py_buffer.sample(32)  # error: attr-defined
py_buffer.get_next(batch_size=8)  # error: call-arg
tf_buffer.as_dataset(num_steps="2")  # error: arg-type
replay_tf.TFHashedReplayBuffer(leaf)  # error: call-arg
replay_tf.Observer(mixture)  # error: arg-type
replay_tf.write_summaries(frames)  # error: arg-type
replay_tf.learner_arguments(py_buffer, 8, NStep(3, 0.99))  # error: arg-type
"""


@pytest.mark.long
def test_mypy_accepts_the_right_calls_and_reports_each_wrong_one(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM, "utf-8")
    options = ["--follow-imports=silent", f"--config-file={ROOT / 'pyproject.toml'}"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, f"--cache-dir={os.devnull}", program.name],
        cwd=tmp_path,
        env={**os.environ, "MYPYPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    reported = re.findall(r"^program\.py:(\d+): error: .*\[(.+)\]$", done.stdout, re.MULTILINE)
    expected = [
        (str(number), line.partition("# error: ")[2])
        for number, line in enumerate(PROGRAM.splitlines(), start=1)
        if "# error: " in line
    ]
    assert reported == expected, done.stdout + done.stderr
