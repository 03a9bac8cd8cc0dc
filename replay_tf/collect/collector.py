"""Collection on a background thread."""

import collections
import statistics
import threading
from typing import Any

from tqdm import tqdm

from replay_tf.collect.gymnasium_writer import GymnasiumWriter
from replay_tf.collect.loops import GymnasiumLoop, Loop
from replay_tf.collect.vector_loop import VectorLoop
from replay_tf.collect.vector_writer import VectorWriter, is_vector
from replay_tf.core import errors, limits
from replay_tf.core.buffer import buffer_of
from replay_tf.core.tf_agents_import import import_tf_agents

_RECENT_GAMES = 100
_STOP_SECONDS = 30.0


class Collector:
    """Plays an environment into `buffer`, paced by its rate limiter.

    If the thread fails, the buffer's samples and `stop` raise its exception.

    Args:
        buffer: A buffer in this process.
        environment: A Gymnasium environment, a vector of them, or a TF-Agents `PyEnvironment`.
        policy: A function from observations to actions, or for a `PyEnvironment` a `PyPolicy`.
        stream: The stream to write, or a vector's first.
        autoreset: The mode of a vector that declares none, as for `VectorWriter`.
        **preprocessing: The preprocessors of `GymnasiumWriter`.

    Raises:
        InvalidArgumentError: The environment, the policy and the buffer do not suit each other.
    """

    def __init__(
        self,
        buffer: Any,
        environment: Any,
        policy: Any,
        *,
        stream: int | None = None,
        autoreset: str | None = None,
        **preprocessing: Any,
    ) -> None:
        self._core = buffer_of(buffer, "Collector")
        if autoreset is not None and not is_vector(environment):
            raise errors.InvalidArgumentError(
                f"autoreset= is for a vector environment; got {environment!r}"
            )
        self._loop: Loop
        if (
            hasattr(environment, "time_step_spec")
            and hasattr(policy, "action")
            and not preprocessing
        ):
            import_tf_agents()  # Where it is missing, this says what to install.
            from replay_tf.collect.time_step_loop import TimeStepLoop

            self._loop = TimeStepLoop(buffer, stream, environment, policy)
        elif callable(policy) and self._core.layout.under("policy_info"):
            raise errors.InvalidArgumentError(
                "a policy that is a function gives no values for data_spec's field 'policy_info'; "
                "take it out of the spec, or pass it to a writer's step in a loop of your own"
            )
        elif callable(policy) and is_vector(environment):
            writers = VectorWriter(
                buffer, environment, stream, autoreset=autoreset, **preprocessing
            )
            self._loop = VectorLoop(writers, environment, policy)
        elif callable(policy) and hasattr(environment, "observation_space"):
            writer = GymnasiumWriter(buffer, stream, **preprocessing)
            self._loop = GymnasiumLoop(writer, environment, policy)
        else:
            raise errors.InvalidArgumentError(
                "Collector takes a Gymnasium environment and a function, or a PyEnvironment and a "
                f"PyPolicy without preprocessing; got {environment!r} and {policy!r}"
            )
        self.steps = self.episodes = 0
        self.max_score: float | None = None
        self._scores: collections.deque[float] = collections.deque(maxlen=_RECENT_GAMES)
        self._thread: threading.Thread | None = None
        self._is_stopping = False
        self._failure: BaseException | None = None

    @property
    def mean_score(self) -> float | None:
        """Of the last 100 whole games, before any preprocessing of rewards."""
        scores = self._scores.copy()
        return statistics.fmean(scores) if scores else None

    def __enter__(self) -> "Collector":
        self.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.stop()
        else:
            self._join()

    def warm_up(self, steps: int, *, progress: bool = True) -> None:
        """Plays at least `steps` on the calling thread, past the rate limiter, before `start`."""
        if self._thread:
            raise errors.InvalidArgumentError("warm_up must come before start, or after stop")
        count = limits.whole_number("steps", steps, 0, limits.MAX_CAPACITY)
        goal = self.steps + count
        bar = tqdm(desc="warm-up", total=count, unit="step", disable=not progress)
        with self._core.limiter.prefill(), bar:
            while self.steps < goal:
                bar.update(min(goal - self.steps, self._step()))

    def start(self) -> None:
        if self._thread is None:
            self._is_stopping = False
            self._thread = threading.Thread(None, self._run, "replay_tf-collector", daemon=True)
            self._thread.start()

    def stop(self) -> None:
        """Finishes the step that is under way. The buffer stays open."""
        self._join()
        if self._failure:
            raise errors.collection_failure(self._failure) from self._failure

    def _step(self) -> int:
        steps, scores = self._loop.play()
        self.steps += steps
        for score in scores:
            self._scores.append(score)
            self.max_score = score if self.max_score is None else max(score, self.max_score)
            self.episodes += 1
        return steps

    def _run(self) -> None:
        try:
            with self._core.limiter.in_background(lambda: self._is_stopping):
                while not self._is_stopping:
                    self._step()
        except errors.ClosedError:
            pass
        except BaseException as error:
            self._failure = error
            self._core.close(error)

    def _join(self) -> None:
        if self._thread:
            self._is_stopping = True
            self._core.limiter.wake()
            self._thread.join(_STOP_SECONDS)
            if self._thread.is_alive():
                stuck = f"the environment or the policy is stuck: {_STOP_SECONDS:.0f} s"
                raise errors.ReplayTimeoutError(stuck)
            self._thread = None
