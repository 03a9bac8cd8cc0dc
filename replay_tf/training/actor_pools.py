"""Runs a training run's actors: in the learner's own process, in local processes, or on Ray.

Actor processes import this module, so it imports TensorFlow only where that is needed.
"""

import atexit
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import replay_tf
from replay_tf.core.errors import logger
from replay_tf.training.quiet import held_stderr
from replay_tf.training.settings import Actors, Settings

if TYPE_CHECKING:
    from replay_tf.training.networks import QNetwork

_MAX_RESTARTS_PER_ACTOR = 5
_POLL_SECONDS = 0.2
_STALL_SECONDS = 600


class LocalActor:
    """Plays in the learner's process with the learner's own network, a round at a time."""

    def __init__(
        self, settings: Settings, buffer: "replay_tf.ReplayBuffer", network: "QNetwork", seed: int
    ) -> None:
        from replay_tf.training.actor import Actor

        self._actor = Actor(settings, buffer, seed, network)
        self._steps_per_round = settings.train.steps_per_round

    def play(self, steps_left: int, epsilon: float) -> tuple[int, list[float]]:
        """Plays at most `steps_left` steps. Returns how many, and the finished games' scores."""
        steps = min(steps_left, self._steps_per_round)
        return steps, self._actor.play(steps, epsilon)


class RemoteActors:
    """Keeps each actor busy with a job of a few hundred steps, and publishes the weights for it.

    Actor N writes to stream N of the `hub`.
    """

    def __init__(
        self,
        settings: Settings,
        hub: "replay_tf.ActorHub | replay_tf.RayReplayBuffer",
        network: "QNetwork",
        seed: int,
    ) -> None:
        self._settings = settings
        self._hub = hub
        self._network = network
        self._seed = seed
        self._restarts = self._idle_polls = 0
        self._workers = [self._start(stream) for stream in range(settings.actors.count)]
        self._jobs: dict[concurrent.futures.Future, tuple[int, int]] = {}  # Stream and steps.

    def play(self, steps_left: int, epsilon: float) -> tuple[int, list[float]]:
        """Gives idle actors a job, and returns the steps and scores of the jobs that have ended."""
        unassigned = steps_left - sum(steps for _, steps in self._jobs.values())
        busy = {stream for stream, _ in self._jobs.values()}
        if unassigned > 0 and len(busy) < len(self._workers):
            self._hub.publish(self._network.get_weights())
        for stream, worker in enumerate(self._workers):
            steps = min(unassigned, self._settings.actors.steps_per_refresh)
            if steps > 0 and stream not in busy:
                # The actors' exploration rates are spread as in Ape-X (Horgan et al., 2018).
                floor = 0.4 ** (1 + 7 * stream / max(len(self._workers) - 1, 1))
                job = worker.submit(steps, max(epsilon, floor))
                self._jobs[job] = stream, steps
                unassigned -= steps
        done, _ = concurrent.futures.wait(self._jobs, _POLL_SECONDS, "FIRST_COMPLETED")
        self._idle_polls = 0 if done else self._idle_polls + 1
        if self._idle_polls * _POLL_SECONDS > _STALL_SECONDS:
            raise replay_tf.ReplayTimeoutError(f"no actor has finished a job in {_STALL_SECONDS} s")
        played = 0
        scores = []
        for job in done:
            stream, steps = self._jobs.pop(job)
            if job.exception() is None:
                played += steps
                scores += job.result()
            else:
                self._restart(stream, job.exception())
        return played, scores

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _start(self, stream: int) -> "_RayWorker | _ProcessWorker":
        seed = self._seed + stream + self._restarts * self._settings.actors.count
        if self._settings.actors.ray_shards:
            return _RayWorker(self._settings, self._hub.writer(stream), seed)
        return _ProcessWorker(self._settings, self._hub.writer(stream), seed)

    def _restart(self, stream: int, error: BaseException | None) -> None:
        self._restarts += 1
        if self._restarts > _MAX_RESTARTS_PER_ACTOR * len(self._workers):
            raise replay_tf.ReplayError(f"actors keep failing; the last with {error!r}") from error
        logger.warning("Actor %d failed with %.200r; starting another.", stream, error)
        self._workers[stream].stop()
        self._workers[stream] = self._start(stream)


@contextlib.contextmanager
def started_actors(
    settings: Settings, buffer: Any, network: "QNetwork", seed: int
) -> Iterator[LocalActor | RemoteActors]:
    """Starts the actors that the settings ask for, and stops them after the block."""
    if not settings.actors.count:
        yield LocalActor(settings, buffer, network, seed)
        return
    with contextlib.ExitStack() as stack:
        is_on_ray = settings.actors.ray_shards > 0
        hub = buffer if is_on_ray else stack.enter_context(replay_tf.ActorHub(buffer))
        yield stack.enter_context(contextlib.closing(RemoteActors(settings, hub, network, seed)))


@contextlib.contextmanager
def connected_to_ray(actors: Actors) -> Iterator[None]:
    """Joins a running Ray cluster for the block, if the settings ask for shards.

    It never starts a cluster, because how Ray listens is for the user to decide.
    """
    if not actors.ray_shards:
        yield
        return
    if actors.count < actors.ray_shards:
        raise replay_tf.InvalidArgumentError("actors.count must be at least actors.ray_shards")
    from replay_tf.actors.ray.calls import ray  # If Ray is missing, this says how to install it.

    try:
        ray.init(actors.ray_address or "auto", logging_level="ERROR")
    except (ConnectionError, ValueError) as error:
        raise replay_tf.ReplayError(
            f"found no Ray cluster; start one with `ray start --head`, or set RAY_ADDRESS ({error})"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


class _LazyActor:
    """An `Actor` in a process of its own, which imports TensorFlow only for its first job."""

    def __init__(self, settings: Settings, writer: "replay_tf.Writer", seed: int) -> None:
        self._arguments: dict[str, Any] = {"settings": settings, "target": writer, "seed": seed}
        self._actor: Any = None

    def play(self, steps: int, epsilon: float) -> list[float]:
        if self._actor is None:
            os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
            os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The accelerator is the learner's.
            with held_stderr():
                from replay_tf.training.actor import Actor
            self._actor = Actor(**self._arguments)
        return self._actor.play(steps, epsilon)


class _ProcessWorker:
    """Runs a `_LazyActor` in a child process."""

    _actor: _LazyActor  # It is set only in the child.

    def __init__(self, settings: Settings, writer: "replay_tf.Writer", seed: int) -> None:
        self._pool = concurrent.futures.ProcessPoolExecutor(
            max_workers=1,
            mp_context=multiprocessing.get_context("spawn"),
            initializer=self._set_up_child,
            initargs=(_LazyActor(settings, writer, seed),),
        )

    def submit(self, steps: int, epsilon: float) -> concurrent.futures.Future:
        try:
            return self._pool.submit(self._play_in_child, steps, epsilon)
        except concurrent.futures.BrokenExecutor as error:  # The child died between two jobs.
            failed: concurrent.futures.Future = concurrent.futures.Future()
            failed.set_exception(error)
            return failed

    def stop(self) -> None:
        self._pool.shutdown()

    @classmethod
    def _set_up_child(cls, actor: _LazyActor) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The learner decides when to stop.
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        atexit.register(os._exit, 0)  # A full shutdown makes ale-py complain of leaks.
        cls._actor = actor

    @classmethod
    def _play_in_child(cls, steps: int, epsilon: float) -> list[float]:
        return cls._actor.play(steps, epsilon)


class _RayWorker:
    """Runs a `_LazyActor` as a Ray actor."""

    def __init__(self, settings: Settings, writer: "replay_tf.Writer", seed: int) -> None:
        import ray

        self._handle = ray.remote(num_cpus=0)(_LazyActor).remote(settings, writer, seed)

    def submit(self, steps: int, epsilon: float) -> concurrent.futures.Future:
        return self._handle.play.remote(steps, epsilon).future()

    def stop(self) -> None:
        import ray

        ray.kill(self._handle)


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
