"""The reference training loop, which plays, learns, reports and saves in turns.

With one thread and no actor processes, a seed always gives the same run on one machine.
"""

import collections
import contextlib
import dataclasses
import math
import random
import statistics
import threading
import time
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from tf_agents.trajectories import Trajectory
from tqdm import tqdm

import replay_tf
from replay_tf.core import paths
from replay_tf.core.limits import readable_bytes
from replay_tf.core.stats import Stats
from replay_tf.training import run_folder
from replay_tf.training.actor import evaluate
from replay_tf.training.actor_pools import LocalActor, RemoteActors, started_actors
from replay_tf.training.dqn import Dqn
from replay_tf.training.environments import make_environment
from replay_tf.training.settings import Settings

_RECENT_GAMES = 20
_NO_SCORES = (math.nan,) * _RECENT_GAMES  # A checkpoint pads the recent scores with NaN.
_KEPT_CHECKPOINTS = 2


@dataclasses.dataclass
class Outcome:
    """The result of `Run.train`. The rates and the wait cover that call, and the rest the run."""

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
    """A training run in the folder `root`. It resumes from the latest checkpoint there, if any."""

    def __init__(self, settings: Settings, root: str) -> None:
        self._settings = settings
        # After Keras's own set_random_seed, older tf-keras can make no layer on Python 3.12.
        for set_seed in (random.seed, np.random.seed, tf.random.set_seed):
            set_seed(settings.train.seed)
        environment = make_environment(settings.environment, settings.train.seed)
        self._saved_steps = tf.Variable(0, dtype=tf.int64)
        self.buffer = self._make_buffer(environment, root)
        self._dqn = Dqn(settings, environment, self.buffer, root)
        checkpoint = tf.train.Checkpoint(
            agent=self._dqn.agent, replay=self.buffer, steps=self._saved_steps
        )
        self._checkpoints = _checkpoint_manager(
            checkpoint, paths.join(root, run_folder.CHECKPOINTS)
        )
        if latest := self._checkpoints.latest_checkpoint:
            _restore(checkpoint, latest)
        self._steps = int(self._saved_steps)
        # Some checkpoints lack the scores, so they are attached, and thereby restored, only now.
        checkpoint.scores = self._saved_scores = tf.Variable(_NO_SCORES, dtype=tf.float64)
        scores = (score for score in self._saved_scores.numpy().tolist() if not math.isnan(score))
        self._scores = collections.deque(scores, _RECENT_GAMES)
        self._summaries = tf.summary.create_file_writer(paths.join(root, run_folder.SUMMARIES))
        self._loss: float | None = None

    def train(self, stop: threading.Event) -> Outcome:
        """Trains until the total of steps is reached or `stop` is set, and then saves."""
        options = self._settings.train
        first_step = self._summarised_at = self._steps
        first_update = int(self._dqn.updates)
        seed = (options.seed + first_step) % 2**30
        self._start_time = time.monotonic()
        try:
            with started_actors(self._settings, self.buffer, self._dqn.network, seed) as actors:
                self._run_phase("warm-up", min(options.warmup_steps, options.steps), actors, stop)
                self._run_phase("training", options.steps, actors, stop)
        finally:
            seconds = time.monotonic() - self._start_time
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

    def _run_phase(
        self, name: str, end: int, actors: LocalActor | RemoteActors, stop: threading.Event
    ) -> None:
        """Plays and learns until the run has `end` steps, under a progress bar of its own."""
        options = self._settings.train
        if self._steps >= end:
            return
        with tqdm(desc=name, initial=self._steps, total=end, unit="step", mininterval=1) as bar:
            while self._steps < end and not stop.is_set():
                steps, scores = actors.play(end - self._steps, self._epsilon())
                self._steps += steps
                self._scores += scores
                self._learn()
                if self._steps - self._summarised_at >= options.summary_every or self._steps == end:
                    bar.set_postfix(self._summarise(), refresh=False)
                if self._steps - int(self._saved_steps) >= options.checkpoint_every:
                    self._save()
                bar.update(steps)

    def _learn(self) -> None:
        """Makes the updates that the steps so far call for."""
        options = self._settings.train
        due = int((self._steps - options.warmup_steps) / options.steps_per_update)
        # A run that resumes with another ratio catches up by at most two rounds' worth at a time.
        remote_steps = self._settings.actors.count * self._settings.actors.steps_per_refresh
        limit = int(2 * max(options.steps_per_round, remote_steps) / options.steps_per_update)
        updates = min(due - int(self._dqn.updates), max(limit, 1))
        needed = self._settings.steps_to_learn_from
        if updates <= 0:
            return
        if len(self.buffer) >= needed:
            self._loss = self._dqn.learn(updates)
        elif self._loss is None and self._settings.replay.max_bytes:
            # How many steps fit depends on the frames, so it could not be checked beforehand.
            stats = self.buffer.stats()
            if stats.steps < min(stats.steps_added, needed):
                raise replay_tf.InvalidArgumentError(
                    f"replay.max_bytes = {self._settings.replay.max_bytes:,} holds only "
                    f"{stats.steps:,} step(s), and an update needs {needed:,}; raise it"
                )

    def _epsilon(self) -> float:
        steps_after_warmup = max(self._steps - self._settings.train.warmup_steps, 0)
        progress = min(steps_after_warmup / self._settings.agent.exploration_steps, 1)
        return 1 - progress * (1 - self._settings.agent.final_epsilon)

    def _beta(self) -> float:
        replay = self._settings.replay
        return replay.beta + (1 - replay.beta) * min(self._steps / replay.beta_steps, 1)

    def _make_buffer(self, environment: gymnasium.Env, root: str) -> Any:
        replay = self._settings.replay
        spec = Trajectory(
            *replay_tf.gymnasium_spec(environment.observation_space, environment.action_space)
        )
        options: dict[str, Any] = {
            "num_streams": self._settings.actors.streams,
            "codec": replay.codec,
            "max_bytes": replay.max_bytes,
            "seed": self._settings.train.seed,
        }
        if replay.prioritized:
            options["sampler"] = replay_tf.Prioritized(replay.alpha, self._beta)
        if replay.directory:
            options.update(
                directory=paths.locate(replay.directory, root), keep_saves=_KEPT_CHECKPOINTS
            )
        if shards := self._settings.actors.ray_shards:
            return replay_tf.RayReplayBuffer(spec, replay.capacity, num_shards=shards, **options)
        return replay_tf.ReplayBuffer(spec, replay.capacity, **options)

    def _summarise(self) -> dict[str, str]:
        """Writes the summaries, and returns those that the progress bar shows."""
        self._summarised_at = self._steps
        values = {
            "score/mean": statistics.fmean(self._scores) if self._scores else None,
            "score/max": max(self._scores, default=None),
            "learner/loss": self._loss,
            "learner/epsilon": self._epsilon(),
            "learner/wait_share": self._dqn.wait_seconds / (time.monotonic() - self._start_time),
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


def _checkpoint_manager(checkpoint: tf.train.Checkpoint, folder: str) -> tf.train.CheckpointManager:
    """Returns the manager, or raises if its list is damaged, lest that pass for a new run."""
    listing = paths.join(folder, "checkpoint")
    with contextlib.suppress(ValueError):  # TensorFlow raises it for an empty list.
        if not paths.exists(listing) or tf.train.get_checkpoint_state(folder):
            return tf.train.CheckpointManager(checkpoint, folder, _KEPT_CHECKPOINTS)
    raise replay_tf.SnapshotError(
        f"cannot resume, as {listing} is damaged; make it the one line "
        'model_checkpoint_path: "ckpt-N", with the highest N in that folder'
    )


def _restore(checkpoint: tf.train.Checkpoint, path: str) -> None:
    try:
        checkpoint.restore(path).expect_partial().assert_existing_objects_matched()
    except (AssertionError, ValueError, RuntimeError, tf.errors.OpError) as error:
        cause = getattr(error, "message", str(error)).strip()[:300]
        raise replay_tf.SnapshotError(
            f"cannot resume from {path}; it is damaged, or of another config: {cause}"
        ) from None
