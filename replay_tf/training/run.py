"""The reference training loop: play, learn, report and checkpoint, in turns."""

import collections
import contextlib
import dataclasses
import math
import random
import statistics
import threading
import time
from typing import Any

import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tqdm import tqdm

import replay_tf
from replay_tf.core import paths
from replay_tf.core.limits import readable_bytes
from replay_tf.core.stats import Stats
from replay_tf.training import actor_pools, run_folder
from replay_tf.training.actor import evaluate
from replay_tf.training.dqn import Dqn
from replay_tf.training.environments import make_environment
from replay_tf.training.settings import Settings

_RECENT_GAMES = 20
_NO_SCORES = (math.nan,) * _RECENT_GAMES
_KEPT_CHECKPOINTS = 2


@dataclasses.dataclass
class Outcome:
    """Rates and the learner's wait are of this sitting; the rest is of the whole run."""

    steps: int
    resumed_at: int
    updates: int
    steps_per_second: float
    updates_per_second: float
    wait_share: float
    recent_scores: list[float]
    evaluation_scores: list[float]
    stats: Stats


class Run:
    """A new run in `root`, or the one that was saved there."""

    def __init__(self, settings: Settings, root: str) -> None:
        self._settings = settings
        # After Keras's own set_random_seed, older tf-keras can make no layer on Python 3.12.
        for set_seed in (random.seed, np.random.seed, tf.random.set_seed):
            set_seed(settings.train.seed)
        environment = make_environment(settings.environment, settings.train.seed)
        self._steps = 0
        self._saved_steps = tf.Variable(0, dtype=tf.int64)
        self.buffer = self._make_buffer(environment, root)
        self._dqn = Dqn(settings, environment, self.buffer, root)
        checkpoint = tf.train.Checkpoint(
            agent=self._dqn.agent, replay=self.buffer, steps=self._saved_steps
        )
        self._checkpoints = _manager(checkpoint, paths.join(root, run_folder.CHECKPOINTS))
        if latest := self._checkpoints.latest_checkpoint:
            _restore(checkpoint, latest)
            self._steps = int(self._saved_steps)
        # Attached after the check, as older runs lack it. It is restored on attaching.
        checkpoint.scores = self._saved_scores = tf.Variable(_NO_SCORES, dtype=tf.float64)
        scores = (score for score in self._saved_scores.numpy().tolist() if not math.isnan(score))
        self._scores = collections.deque(scores, _RECENT_GAMES)
        self._summaries = tf.summary.create_file_writer(paths.join(root, run_folder.SUMMARIES))
        self._loss: float | None = None

    def train(self, stop: threading.Event) -> Outcome:
        """Goes on until the total of steps is reached or `stop` is set, and then saves."""
        options, first_step, first_update = (
            self._settings.train,
            self._steps,
            int(self._dqn.updates),
        )
        seed = (options.seed + first_step) % 2**30
        self._started, self._summarised = time.monotonic(), first_step
        try:
            with actor_pools.started(self._settings, self.buffer, self._dqn.network, seed) as pool:
                self._phase("warm-up", min(options.warmup_steps, options.steps), pool, stop)
                self._phase("training", options.steps, pool, stop)
        finally:
            seconds = time.monotonic() - self._started
            if self._steps > int(self._saved_steps):
                self._save()
        updates = int(self._dqn.updates)
        scores = [] if stop.is_set() else evaluate(self._settings, self._dqn.network, seed + 1)
        with self._summaries.as_default(self._steps):
            if scores:
                tf.summary.scalar("score/evaluation", statistics.fmean(scores))
        self._summaries.close()
        return Outcome(
            steps=self._steps,
            resumed_at=first_step,
            updates=updates,
            steps_per_second=(self._steps - first_step) / seconds,
            updates_per_second=(updates - first_update) / seconds,
            wait_share=self._dqn.wait_seconds / seconds,
            recent_scores=list(self._scores),
            evaluation_scores=scores,
            stats=self.buffer.stats(),
        )

    def _phase(
        self, name: str, end: int, pool: actor_pools.ActorPool, stop: threading.Event
    ) -> None:
        options = self._settings.train
        if self._steps >= end:
            return
        with tqdm(desc=name, initial=self._steps, total=end, unit="step", mininterval=1) as bar:
            while self._steps < end and not stop.is_set():
                steps, scores = pool.play(end - self._steps, self._epsilon())
                self._steps += steps
                self._scores += scores
                self._learn()
                if self._steps - self._summarised >= options.summary_every or self._steps == end:
                    bar.set_postfix(self._summarise(), refresh=False)
                if self._steps - int(self._saved_steps) >= options.checkpoint_every:
                    self._save()
                bar.update(steps)

    def _learn(self) -> None:
        options = self._settings.train
        due = int((self._steps - options.warmup_steps) / options.steps_per_update)
        # The cap matters when a run resumes with another ratio.
        most = 2 * max(options.steps_per_round, self._round_steps()) / options.steps_per_update
        updates = min(due - int(self._dqn.updates), max(int(most), 1))
        if updates <= 0:
            return
        if len(self.buffer) >= self._settings.steps_to_learn_from:
            self._loss = self._dqn.learn(updates)
        elif self._loss is None and self._settings.replay.max_bytes:
            self._check_budget()

    def _check_budget(self) -> None:
        """What a budget holds depends on the frames, so only the steps themselves can tell."""
        stats, needed = self.buffer.stats(), self._settings.steps_to_learn_from
        if stats.steps < min(stats.steps_added, needed):
            raise replay_tf.InvalidArgumentError(
                f"replay.max_bytes = {self._settings.replay.max_bytes:,} holds only "
                f"{stats.steps:,} step(s), and an update needs {needed:,}; raise it"
            )

    def _round_steps(self) -> int:
        return self._settings.actors.count * self._settings.actors.steps_per_refresh

    def _epsilon(self) -> float:
        agent, warmup = self._settings.agent, self._settings.train.warmup_steps
        done = min(max(self._steps - warmup, 0) / agent.exploration_steps, 1)
        return 1 - done * (1 - agent.final_epsilon)

    def _beta(self) -> float:
        replay = self._settings.replay
        return replay.beta + (1 - replay.beta) * min(self._steps / replay.beta_steps, 1)

    def _make_buffer(self, environment: Any, root: str) -> Any:
        replay, actors = self._settings.replay, self._settings.actors
        spec = replay_tf.gymnasium_spec(environment.observation_space, environment.action_space)
        sampler = replay_tf.Prioritized(replay.alpha, self._beta) if replay.prioritized else None
        options: dict[str, Any] = {
            "num_streams": actors.streams,
            "sampler": sampler or replay_tf.Uniform(),
            "codec": replay.codec,
            "max_bytes": replay.max_bytes,
            "seed": self._settings.train.seed,
        }
        if replay.directory:
            options.update(
                directory=paths.locate(replay.directory, root), keep_saves=_KEPT_CHECKPOINTS
            )
        spec = Trajectory(*spec)
        if actors.ray_shards:
            return replay_tf.RayReplayBuffer(
                spec, replay.capacity, num_shards=actors.ray_shards, **options
            )
        return replay_tf.ReplayBuffer(spec, replay.capacity, **options)

    def _summarise(self) -> dict[str, str]:
        """Writes the summaries, and returns those that the progress bar shows."""
        self._summarised = self._steps
        seconds = time.monotonic() - self._started
        values = {
            "score/mean": statistics.fmean(self._scores) if self._scores else None,
            "score/max": max(self._scores, default=None),
            "learner/loss": self._loss,
            "learner/epsilon": self._epsilon(),
            "learner/wait_share": self._dqn.wait_seconds / seconds,
        }
        with self._summaries.as_default():
            replay_tf.write_summaries(self.buffer, self._steps)
            for name, value in values.items():
                if value is not None:
                    tf.summary.scalar(name, value, self._steps)
        shown = {"score": values["score/mean"], "loss": self._loss}
        texts = {name: f"{value:.3g}" for name, value in shown.items() if value is not None}
        return {**texts, "buffer": readable_bytes(self.buffer.stats().bytes_used)}

    def _save(self) -> None:
        self._saved_steps.assign(self._steps)
        self._saved_scores.assign([*_NO_SCORES, *self._scores][-_RECENT_GAMES:])
        try:
            self._checkpoints.save(self._steps)
        except tf.errors.OpError as error:
            raise replay_tf.ReplayError(f"cannot save a checkpoint: {error.message}") from None
        self._summaries.flush()


def _manager(checkpoint: tf.train.Checkpoint, folder: str) -> tf.train.CheckpointManager:
    """Refuses a list of checkpoints that it cannot read, which TensorFlow takes for a new run."""
    listing = paths.join(folder, "checkpoint")
    with contextlib.suppress(ValueError):  # The list is empty.
        if not paths.exists(listing) or tf.train.get_checkpoint_state(folder):
            return tf.train.CheckpointManager(checkpoint, folder, _KEPT_CHECKPOINTS)
    raise replay_tf.SnapshotError(
        f"cannot resume, as {listing} is damaged; make it the one line "
        'model_checkpoint_path: "ckpt-N", with the highest N in that folder'
    )


def _restore(checkpoint: tf.train.Checkpoint, path: str) -> None:
    status = None
    try:
        status = checkpoint.restore(path)
        status.assert_existing_objects_matched()
    except (AssertionError, ValueError, RuntimeError, tf.errors.OpError) as error:
        cause = getattr(error, "message", str(error)).strip()[:300]
        raise replay_tf.SnapshotError(
            f"cannot resume from {path}; it is damaged, or of another config: {cause}"
        ) from None
    finally:
        if status is not None:
            status.expect_partial()
