"""Who plays: the learner's own process, local processes, or Ray actors."""

import atexit
import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import replay_tf
from replay_tf.core.errors import logger
from replay_tf.training.settings import Settings

_MAX_RESTARTS = 5
_POLL_SECONDS = 0.2
_STALL_SECONDS = 600


class ActorPool(Protocol):
    def play(self, steps_left: int, epsilon: float) -> tuple[int, list[float]]:
        """Has at most `steps_left` more played. Returns the steps and scores that came in."""

    def close(self) -> None: ...


class LocalActor:
    def __init__(self, settings: Settings, buffer: Any, network: Any, seed: int) -> None:
        from replay_tf.training.actor import Actor

        self._actor = Actor(settings, buffer, seed, network)
        self._round = settings.train.steps_per_round

    def play(self, steps_left: int, epsilon: float) -> tuple[int, list[float]]:
        steps = min(steps_left, self._round)
        return steps, self._actor.play(steps, epsilon)

    def close(self) -> None:
        pass


class RemoteActors:
    """Keeps each actor busy with a few hundred steps at a time, sent with the newest weights."""

    def __init__(self, settings: Settings, writers: Any, network: Any, seed: int) -> None:
        self._settings, self._writers, self._network, self._seed = settings, writers, network, seed
        self._kind = _RayWorker if settings.actors.ray_shards else _ProcessWorker
        self._restarts = self._idle_polls = 0
        self._workers = [self._start(stream) for stream in range(settings.actors.count)]
        self._jobs: dict[concurrent.futures.Future, tuple[int, int]] = {}

    def play(self, steps_left: int, epsilon: float) -> tuple[int, list[float]]:
        unassigned = steps_left - sum(steps for _, steps in self._jobs.values())
        idle = set(range(len(self._workers))) - {stream for stream, _ in self._jobs.values()}
        for stream in sorted(idle):
            if (steps := min(unassigned, self._settings.actors.steps_per_refresh)) > 0:
                own_epsilon = max(epsilon, _ape_x_epsilon(stream, len(self._workers)))
                job = self._workers[stream].play(steps, own_epsilon, self._network.get_weights())
                self._jobs[job] = stream, steps
                unassigned -= steps
        done, _ = concurrent.futures.wait(self._jobs, _POLL_SECONDS, "FIRST_COMPLETED")
        self._idle_polls = 0 if done else self._idle_polls + 1
        if self._idle_polls * _POLL_SECONDS > _STALL_SECONDS:
            raise replay_tf.ReplayTimeoutError(f"no actor has finished a job in {_STALL_SECONDS} s")
        played, scores = 0, []
        for job in done:
            stream, steps = self._jobs.pop(job)
            if job.exception() is None:
                played += steps
                scores += job.result()
            else:
                self._replace(stream, job.exception())
        return played, scores

    def close(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _start(self, stream: int) -> Any:
        seed = self._seed + stream + self._restarts * self._settings.actors.count
        return self._kind(self._settings, self._writers.writer(stream), seed)

    def _replace(self, stream: int, error: BaseException | None) -> None:
        self._restarts += 1
        if self._restarts > _MAX_RESTARTS * len(self._workers):
            raise replay_tf.ReplayError(f"actors keep failing; the last with {error!r}") from error
        logger.warning("Actor %d failed with %.200r; starting another.", stream, error)
        self._workers[stream].stop()
        self._workers[stream] = self._start(stream)


@contextlib.contextmanager
def started(settings: Settings, buffer: Any, network: Any, seed: int) -> Iterator[ActorPool]:
    with contextlib.ExitStack() as stack:
        pool: ActorPool
        if not settings.actors.count:
            pool = LocalActor(settings, buffer, network, seed)
        elif settings.actors.ray_shards:
            pool = RemoteActors(settings, buffer, network, seed)
        else:
            pool = RemoteActors(
                settings, stack.enter_context(replay_tf.ActorHub(buffer)), network, seed
            )
        stack.callback(pool.close)
        yield pool


def _ape_x_epsilon(stream: int, count: int) -> float:
    """The spread of exploration rates in Horgan et al., 2018."""
    return 0.4 ** (1 + 7 * stream / max(count - 1, 1))


class _LazyActor:
    """An `Actor` in a process of its own, which imports TensorFlow only at its first job."""

    def __init__(self, settings: Settings, writer: Any, seed: int) -> None:
        self._arguments = settings, writer, seed
        self._actor: Any = None

    def play(self, *job: Any) -> list[float]:
        if self._actor is None:
            from replay_tf.training.quiet import held_stderr

            for kind in ("INTRA", "INTER"):
                os.environ.setdefault(f"TF_NUM_{kind}OP_THREADS", "1")
            os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The accelerator is the learner's.
            with held_stderr():
                from replay_tf.training.actor import Actor
            self._actor = Actor(*self._arguments)
        return self._actor.play(*job)


class _ProcessWorker:
    _actor: _LazyActor  # In the child.

    def __init__(self, *arguments: Any) -> None:
        spawn = multiprocessing.get_context("spawn")
        self._pool = concurrent.futures.ProcessPoolExecutor(1, spawn, self._set_up, arguments)

    def play(self, *job: Any) -> concurrent.futures.Future:
        try:
            return self._pool.submit(self._play, *job)
        except concurrent.futures.BrokenExecutor as error:
            failed: concurrent.futures.Future = concurrent.futures.Future()
            failed.set_exception(error)
            return failed

    def stop(self) -> None:
        self._pool.shutdown()

    @classmethod
    def _set_up(cls, *arguments: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # The learner decides when to stop.
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        atexit.register(os._exit, 0)  # A full shutdown makes ale-py complain of leaks.
        cls._actor = _LazyActor(*arguments)

    @classmethod
    def _play(cls, *job: Any) -> list[float]:
        return cls._actor.play(*job)


class _RayWorker:
    def __init__(self, *arguments: Any) -> None:
        import ray

        self._handle = ray.remote(num_cpus=0)(_LazyActor).remote(*arguments)

    def play(self, *job: Any) -> concurrent.futures.Future:
        return self._handle.play.remote(*job).future()

    def stop(self) -> None:
        import ray

        ray.kill(self._handle)


def _exit_with_parent() -> None:
    parent: Any = multiprocessing.parent_process()
    parent.join()
    os._exit(1)
