"""Every buffer behind one interface, each set up as its own documentation suggests."""

import tempfile
import unittest.mock
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import replay_tf.reverb
from replay_tf.benchmarks.measuring import spec_like
from replay_tf.benchmarks.recordings import LAST
from replay_tf.benchmarks.roster import (
    CPPRB,
    OURS,
    PY_HASHED,
    PY_UNIFORM,
    REVERB,
    STAND_IN,
    TF_HASHED,
    TF_UNIFORM,
)
from replay_tf.core.spec.trajectories import Trajectory

Datasets = dict[str, Callable[[], tf.data.Dataset]]


class Peer:
    """Batches are windows of two steps, or the same as (observation, next observation)."""

    buffer: Any

    def prepared(self, step: Trajectory, following: Trajectory | None) -> Any:
        """The argument of `add`, in the form that a driver would already have it in."""
        return step

    def add(self, prepared: Any) -> None:
        self.buffer.add_batch(prepared)

    def finish_adding(self) -> None:
        pass

    def datasets(self, batch: int) -> Datasets:
        """The ordinary ways to make a dataset, of which the benchmark takes the fastest."""
        raise NotImplementedError

    def tutorial_dataset(self, batch: int) -> tf.data.Dataset:
        """A dataset that is read ahead as in TF-Agents' tutorials."""
        return self.buffer.as_dataset(batch, 2, num_parallel_calls=3).prefetch(3)

    def unpacked(self, element: Any) -> tuple[np.ndarray, np.ndarray]:
        """The first action of each window, and its two observations."""
        items = element if hasattr(element, "observation") else element[0]
        return items.action.numpy()[:, 0], items.observation.numpy()

    def save(self, folder: Path) -> None:
        tf.train.Checkpoint(buffer=self.buffer).write(str(folder / "checkpoint"))

    def close(self) -> None:
        pass


class Ours(Peer):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        self.buffer = replay_tf.ReplayBuffer(spec_like(example), capacity)

    def datasets(self, batch: int) -> Datasets:
        return {"plain": lambda: self.buffer.as_dataset(batch, replay_tf.Window(2))}

    def tutorial_dataset(self, batch: int) -> tf.data.Dataset:
        return self.buffer.as_dataset(batch, replay_tf.Window(2), num_parallel_calls=3).prefetch(3)


class _TfAgents(Peer):
    def prepared(self, step: Trajectory, following: Trajectory | None) -> Any:
        from tf_agents import trajectories

        return trajectories.Trajectory(
            *(() if part is step.policy_info else part[None] for part in step)
        )

    def datasets(self, batch: int) -> Datasets:
        return _with_prefetch(lambda: self.buffer.as_dataset(batch, 2))


class PyHashed(_TfAgents):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        from tf_agents.replay_buffers.py_hashed_replay_buffer import PyHashedReplayBuffer

        self.buffer = PyHashedReplayBuffer(tf_agents_spec(example, as_arrays=True), capacity)

    def prepared(self, step: Trajectory, following: Trajectory | None) -> Any:
        # It keeps views of what it is given, which must not be shared with the other buffers.
        return super().prepared(step._replace(observation=step.observation.copy()), following)


class PyUniform(_TfAgents):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        from tf_agents.replay_buffers.py_uniform_replay_buffer import PyUniformReplayBuffer

        self.buffer = PyUniformReplayBuffer(tf_agents_spec(example, as_arrays=True), capacity)


class TfHashed(_TfAgents):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        self.buffer = replay_tf.TFHashedReplayBuffer(tf_agents_spec(example), 1, capacity)


class TfUniform(_TfAgents):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        from tf_agents.replay_buffers.tf_uniform_replay_buffer import TFUniformReplayBuffer

        self.buffer = TFUniformReplayBuffer(tf_agents_spec(example), 1, capacity)
        self._add = tf.function(lambda step: self.buffer.add_batch(step) and None, autograph=False)

    def add(self, prepared: Any) -> None:
        self._add(prepared)

    def datasets(self, batch: int) -> Datasets:
        return {**super().datasets(batch), "parallel": lambda: self.tutorial_dataset(batch)}


class Reverb(Peer):
    """Its server is in this process, and listens on every interface."""

    TABLE = "steps"

    def __init__(self, example: Trajectory, capacity: int) -> None:
        from tf_agents.replay_buffers import ReverbAddTrajectoryObserver, ReverbReplayBuffer
        from tf_agents.specs import tensor_spec

        reverb, spec = self._module(), tf_agents_spec(example)
        table = reverb.Table(
            self.TABLE,
            reverb.selectors.Uniform(),
            reverb.selectors.Fifo(),
            capacity,
            reverb.rate_limiters.MinSize(1),
            signature=tensor_spec.add_outer_dim(spec),
        )
        self._saved = tempfile.TemporaryDirectory()
        checkpointer = reverb.checkpointers.DefaultCheckpointer(self._saved.name)
        self.server = reverb.Server([table], checkpointer=checkpointer)
        with self._in_tf_agents():
            self.buffer = ReverbReplayBuffer(spec, self.TABLE, 2, local_server=self.server)
        self._observer = ReverbAddTrajectoryObserver(self.buffer.py_client, self.TABLE, 2)

    def prepared(self, step: Trajectory, following: Trajectory | None) -> Any:
        from tf_agents import trajectories

        return trajectories.Trajectory(*step)

    def add(self, prepared: Any) -> None:
        self._observer(prepared)

    def finish_adding(self) -> None:
        self._observer.flush()

    def datasets(self, batch: int) -> Datasets:
        def make(**options: int) -> tf.data.Dataset:
            with self._in_tf_agents():
                return self.buffer.as_dataset(batch, 2, **options)

        return {**_with_prefetch(make), "parallel": lambda: make(num_parallel_calls=2).prefetch(3)}

    def save(self, folder: Path) -> None:
        Path(self.buffer.py_client.checkpoint()).rename(folder / "reverb")

    def close(self) -> None:
        self._observer.close()
        self.server.stop()
        self._saved.cleanup()

    def _module(self) -> Any:
        import reverb

        return reverb

    def _in_tf_agents(self) -> Any:
        """`install` would be for the whole process, where both are to take turns."""
        from tf_agents.replay_buffers import reverb_replay_buffer

        return unittest.mock.patch.dict(vars(reverb_replay_buffer), reverb=self._module())


class StandIn(Reverb):
    def _module(self) -> Any:
        return replay_tf.reverb


class Cpprb(Peer):
    def __init__(self, example: Trajectory, capacity: int) -> None:
        import cpprb

        self._observation = observation = example.observation
        fields = {"obs": {"shape": observation.shape, "dtype": observation.dtype}}
        fields |= {"act": {"dtype": np.int64}, "rew": {}, "done": {}}
        # stack_compress is right only for a stack that moves by one slice of the last axis.
        stacked = "obs" if observation.shape[2:] == (4,) else None
        self.buffer = cpprb.ReplayBuffer(capacity, fields, next_of="obs", stack_compress=stacked)

    def prepared(self, step: Trajectory, following: Trajectory | None) -> Any:
        if step.step_type == LAST or following is None:
            return None
        fields = (
            step.observation,
            step.action,
            step.reward,
            1 - step.discount,
            following.observation,
        )
        return dict(zip(("obs", "act", "rew", "done", "next_obs"), fields))

    def add(self, prepared: Any) -> None:
        if prepared is None:
            self.buffer.on_episode_end()
        else:
            self.buffer.add(**prepared)

    def datasets(self, batch: int) -> Datasets:
        def batches() -> Iterator[dict[str, np.ndarray]]:
            while True:
                yield self.buffer.sample(batch)

        signature = {
            key: tf.TensorSpec(value.shape, value.dtype) for key, value in next(batches()).items()
        }
        return _with_prefetch(
            lambda: tf.data.Dataset.from_generator(batches, output_signature=signature)
        )

    def unpacked(self, element: Any) -> tuple[np.ndarray, np.ndarray]:
        return element["act"].numpy()[:, 0], np.stack([element["obs"], element["next_obs"]], axis=1)

    def save(self, folder: Path) -> None:
        self.buffer.save_transitions(str(folder / "transitions.npz"))


PEERS: dict[str, Any] = {
    OURS: Ours,
    TF_HASHED: TfHashed,
    TF_UNIFORM: TfUniform,
    PY_HASHED: PyHashed,
    PY_UNIFORM: PyUniform,
    REVERB: Reverb,
    STAND_IN: StandIn,
    CPPRB: Cpprb,
}


def tf_agents_spec(example: Trajectory, as_arrays: bool = False) -> Any:
    from tf_agents import specs, trajectories

    kind = specs.ArraySpec if as_arrays else tf.TensorSpec
    return trajectories.Trajectory(
        *tf.nest.map_structure(lambda x: kind(x.shape, x.dtype), example)
    )


def reverb_observer(port: int) -> Any:
    import reverb
    from tf_agents.replay_buffers.reverb_utils import ReverbAddTrajectoryObserver

    return ReverbAddTrajectoryObserver(reverb.Client(f"127.0.0.1:{port}"), Reverb.TABLE, 2)


def _with_prefetch(make: Callable[[], tf.data.Dataset]) -> Datasets:
    return {"plain": make, "prefetch": lambda: make().prefetch(3)}
