"""Every buffer behind one interface, each set up as its own documentation suggests."""

import itertools
import tempfile
import unittest.mock
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

import replay_tf
from replay_tf import Trajectory
from replay_tf.benchmarks.isolation import loopback_prefix
from replay_tf.benchmarks.recordings import LAST
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.workloads import map_fields, spec_like

if TYPE_CHECKING:
    import tensorflow as tf
    from tf_agents.replay_buffers import ReverbReplayBuffer

OURS = "replay_tf"
OURS_16_STREAMS = "replay_tf, 16 streams"
STAND_IN = "replay_tf as Reverb"
TF_HASHED = "TFHashedReplayBuffer"
TF_UNIFORM = "TFUniformReplayBuffer"
PY_HASHED = "PyHashedReplayBuffer"
PY_UNIFORM = "PyUniformReplayBuffer"
REVERB = "Reverb"
CPPRB = "cpprb"

# It pairs a step with the one that follows it, or with None if it is the last.
StepPair = tuple[Trajectory, Trajectory | None]
# It maps the name of each way to read a buffer to its dataset.
Ways = dict[str, "tf.data.Dataset"]


class Peer:
    """A buffer under measurement, which is made from an example step and a capacity.

    Its batches are windows of two steps, or the same as (observation, next observation). The
    methods here suit a buffer with TF-Agents' interface.
    """

    buffer: Any
    steps_per_add = 1
    parallel_calls: int | None = None  # It is None if the buffer cannot be read in parallel.

    def prepare(self, step: Trajectory, following: Trajectory | None = None) -> Any:
        """Returns the argument of `add`, as a driver would already have it. This is not timed."""
        return map_fields(lambda array: array[None], _tf_agents_trajectory(step))

    def prepare_block(self, block: list[StepPair]) -> list:
        return [self.prepare(step, following) for step, following in block]

    def add(self, prepared: Any) -> None:
        self.buffer.add_batch(prepared)

    def flush(self) -> None:
        """Waits until all that was added is stored."""

    def dataset(self, batch: int, **options: int | None) -> "tf.data.Dataset":
        return self.buffer.as_dataset(batch, 2, **options)

    def parallel_dataset(self, batch: int) -> "tf.data.Dataset":
        """Returns a dataset that is read ahead as in TF-Agents' tutorials."""
        return self.dataset(batch, num_parallel_calls=self.parallel_calls).prefetch(3)

    def ways_to_read(self, batch: int) -> Ways:
        """Returns the ordinary datasets of this buffer, of which the fastest counts."""
        ways = {"plain": self.dataset(batch), "prefetch": self.dataset(batch).prefetch(3)}
        if self.parallel_calls:
            ways["parallel"] = self.parallel_dataset(batch)
        return ways

    def unpack(self, element: Any) -> tuple[np.ndarray, np.ndarray]:
        """Returns the first action of each window in a batch, and its two observations."""
        items = element if hasattr(element, "observation") else element[0]
        return items.action.numpy()[:, 0], items.observation.numpy()

    def save(self, folder: Path) -> None:
        import tensorflow as tf

        tf.train.Checkpoint(buffer=self.buffer).write(str(folder / "checkpoint"))

    def close(self) -> None:
        """Ends any server."""


class Ours(Peer):
    """`replay_tf.ReplayBuffer` with its defaults. Only its plain dataset counts."""

    parallel_calls = 3

    def __init__(self, example: Trajectory, capacity: int) -> None:
        spec = spec_like(example)
        self.buffer = replay_tf.ReplayBuffer(spec, capacity, num_streams=self.steps_per_add)

    def prepare(self, step: Trajectory, following: Trajectory | None = None) -> Trajectory:
        return step

    def dataset(self, batch: int, **options: int | None) -> "tf.data.Dataset":
        return self.buffer.as_dataset(batch, replay_tf.Window(2), **options)

    def ways_to_read(self, batch: int) -> Ways:
        return {"plain": self.dataset(batch)}


class Ours16Streams(Ours):
    """Our buffer with 16 streams, each of which gets a consecutive sixteenth of every block."""

    steps_per_add = 16

    def prepare_block(self, block: list[StepPair]) -> list[Trajectory]:
        steps = [step for step, _ in block]
        length = len(steps) // self.steps_per_add
        groups = (steps[time::length][: self.steps_per_add] for time in range(length))
        return [map_fields(lambda *arrays: np.stack(arrays), *group) for group in groups]


class TfHashed(Peer):
    """Our drop-in replacement for `TFUniformReplayBuffer`."""

    parallel_calls = 3

    def __init__(self, example: Trajectory, capacity: int) -> None:
        self.buffer = replay_tf.TFHashedReplayBuffer(tf_agents_spec(example), 1, capacity)


class TfUniform(Peer):
    """TF-Agents' uncompressed buffer. Its adds are traced, as in a driver."""

    parallel_calls = 3

    def __init__(self, example: Trajectory, capacity: int) -> None:
        import tensorflow as tf
        from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

        self.buffer = TFUniformReplayBuffer(tf_agents_spec(example), 1, capacity)
        self._traced_add = tf.function(super().add, autograph=False)

    def add(self, prepared: Trajectory) -> None:
        self._traced_add(prepared)


class PyHashed(Peer):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        from tf_agents.replay_buffers.py_hashed_replay_buffer import PyHashedReplayBuffer

        self.buffer = PyHashedReplayBuffer(tf_agents_spec(example, as_arrays=True), capacity)

    def prepare(self, step: Trajectory, following: Trajectory | None = None) -> Trajectory:
        # It keeps views of what it is given, which must not be shared with the other buffers.
        return super().prepare(step._replace(observation=step.observation.copy()))


class PyUniform(Peer):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        from tf_agents.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer

        self.buffer = PyUniformReplayBuffer(tf_agents_spec(example, as_arrays=True), capacity)


class Reverb(Peer):
    """Reverb, through TF-Agents.

    It is a client of the server with that `port`. Without one, it starts a server in this process,
    which listens on every interface.
    """

    TABLE = "steps"
    parallel_calls = 2

    def __init__(self, example: Trajectory, capacity: int = 0, port: int | None = None) -> None:
        from tf_agents.replay_buffers import ReverbAddTrajectoryObserver

        self._spec = tf_agents_spec(example)
        self._cleanup = ExitStack()
        self.port = port or self._start_server(capacity)
        self.buffer = self._replay_buffer()
        self._observer = ReverbAddTrajectoryObserver(self.buffer.py_client, self.TABLE, 2)
        self._cleanup.callback(self._observer.close)

    def prepare(self, step: Trajectory, following: Trajectory | None = None) -> Trajectory:
        return _tf_agents_trajectory(step)

    def add(self, prepared: Trajectory) -> None:
        self._observer(prepared)

    def flush(self) -> None:
        self._observer.flush()

    def dataset(self, batch: int, **options: int | None) -> "tf.data.Dataset":
        with self._library_in_tf_agents():
            return super().dataset(batch, **options)

    def two_stream_dataset(self, batch: int) -> "tf.data.Dataset":
        """Returns a prefetched dataset that interleaves two streams of items, not the usual 32."""
        buffer = self._replay_buffer(max_cycle_length=2)
        with self._library_in_tf_agents():
            return buffer.as_dataset(batch, 2, num_parallel_calls=self.parallel_calls).prefetch(3)

    def save(self, folder: Path) -> None:
        Path(self.buffer.py_client.checkpoint()).rename(folder / "reverb")

    def close(self) -> None:
        self._cleanup.close()

    def _start_server(self, capacity: int) -> int:
        """Starts a server with one uniform table, and returns its port."""
        from tf_agents.specs import tensor_spec

        reverb = self._library()
        table = reverb.Table(
            self.TABLE,
            reverb.selectors.Uniform(),
            reverb.selectors.Fifo(),
            capacity,
            reverb.rate_limiters.MinSize(1),
            signature=tensor_spec.add_outer_dim(self._spec),
        )
        folder = self._cleanup.enter_context(tempfile.TemporaryDirectory())
        server = reverb.Server(
            [table], checkpointer=reverb.checkpointers.DefaultCheckpointer(folder)
        )
        self._cleanup.callback(server.stop)
        return server.port

    def _replay_buffer(self, **options: int) -> "ReverbReplayBuffer":
        from tf_agents.replay_buffers import ReverbReplayBuffer

        with self._library_in_tf_agents():
            return ReverbReplayBuffer(
                self._spec, self.TABLE, 2, f"localhost:{self.port}", **options
            )

    def _library(self) -> ModuleType:
        import reverb

        return reverb

    def _library_in_tf_agents(self) -> AbstractContextManager:
        """Swaps the library in for a while, since Reverb and its stand-in share a process."""
        from tf_agents.replay_buffers import reverb_replay_buffer

        return unittest.mock.patch.dict(vars(reverb_replay_buffer), reverb=self._library())


class StandIn(Reverb):
    """`replay_tf.reverb`, set up exactly as Reverb is."""

    def _library(self) -> ModuleType:
        from replay_tf import reverb

        return reverb


class Cpprb(Peer):
    """cpprb's buffer of transitions, with its compression of stacks."""

    def __init__(self, example: Trajectory, capacity: int) -> None:
        import cpprb

        observation = example.observation
        fields = {
            "obs": {"shape": observation.shape, "dtype": observation.dtype},
            "act": {"dtype": np.int64},
            "rew": {},
            "done": {},
        }
        # stack_compress is right only for a stack that moves by one slice of the last axis.
        stacked = "obs" if observation.shape[2:] == (4,) else None
        self.buffer = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress=stacked)

    def prepare(self, step: Trajectory, following: Trajectory | None = None) -> dict | None:
        if step.step_type == LAST or following is None:
            return None
        return {
            "obs": step.observation,
            "act": step.action,
            "rew": step.reward,
            "done": 1 - step.discount,
            "next_obs": following.observation,
        }

    def add(self, prepared: dict | None) -> None:
        if prepared is None:
            self.buffer.on_episode_end()
        else:
            self.buffer.add(**prepared)

    def dataset(self, batch: int, **options: int | None) -> "tf.data.Dataset":
        import tensorflow as tf

        signature = tf.nest.map_structure(tf.type_spec_from_value, self.buffer.sample(batch))
        return tf.data.Dataset.from_generator(
            lambda: map(self.buffer.sample, itertools.repeat(batch)), output_signature=signature
        )

    def unpack(self, element: dict) -> tuple[np.ndarray, np.ndarray]:
        return element["act"].numpy()[:, 0], np.stack([element["obs"], element["next_obs"]], axis=1)

    def save(self, folder: Path) -> None:
        self.buffer.save_transitions(str(folder / "transitions.npz"))


REVERBS = {STAND_IN: StandIn, REVERB: Reverb}
PEERS: dict[str, Callable[[Trajectory, int], Peer]] = {
    OURS: Ours,
    OURS_16_STREAMS: Ours16Streams,
    TF_HASHED: TfHashed,
    TF_UNIFORM: TfUniform,
    PY_HASHED: PyHashed,
    PY_UNIFORM: PyUniform,
    CPPRB: Cpprb,
    **REVERBS,
}


def available(names: list[str], options: Options, report: Report) -> list[str]:
    """Returns those of the buffers that can run here, and notes why any other cannot."""
    return [name for name in names if _can_run(name, options, report)]


def _can_run(name: str, options: Options, report: Report) -> bool:
    if options.quick and name not in (OURS, TF_UNIFORM):
        return False
    if name == REVERB:
        if not options.reverb or loopback_prefix() is None:
            report.note(
                "Skipped Reverb, which listens on every interface. It runs with --reverb, and only "
                "where a loopback-only network namespace can be made."
            )
            return False
        report.note("Reverb listens on every interface; it ran in a loopback-only namespace.")
        return report.has("reverb", name) and report.has("tf_agents", name)
    return name == OURS or report.has("cpprb" if name == CPPRB else "tf_agents", name)


def tf_agents_spec(example: Trajectory, as_arrays: bool = False) -> Trajectory:
    from tf_agents import specs

    spec_type = specs.ArraySpec if as_arrays else specs.TensorSpec
    return _tf_agents_trajectory(spec_like(example, spec_type))


def _tf_agents_trajectory(step: Trajectory) -> Trajectory:
    from tf_agents import trajectories

    return trajectories.Trajectory(*step)
