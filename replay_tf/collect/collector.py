"""Collection on a background thread."""

from __future__ import annotations

import collections
import statistics
import threading
from collections.abc import Callable
from typing import Any

from tqdm import tqdm

from replay_tf.collect.gymnasium_writer import GymnasiumWriter
from replay_tf.collect.loops import EnvironmentLoop, GymnasiumLoop, VectorLoop
from replay_tf.collect.types import Environment, LocalBuffer, Preprocessor, PyPolicy
from replay_tf.collect.vector_writer import VectorWriter
from replay_tf.collect.vectors import is_vector
from replay_tf.core import errors, limits
from replay_tf.core.buffer import buffer_of
from replay_tf.core.tf_agents_import import import_tf_agents

_RECENT_GAMES = 100
_STOP_SECONDS = 30.0


class Collector:
    """A thread that plays an environment into a buffer, as fast as its rate limiter allows.

    A `with` block starts and stops the thread. It waits for as long as the learner pauses. If it
    fails, the buffer closes, and sampling and `stop` raise a `ReplayError` with its exception as
    the cause. If an error or Ctrl-C interrupts a step, the next one begins with a reset.

    A vector fills one stream for each of its environments, through `VectorWriter`. With a TF-Agents
    `PyEnvironment` that is unbatched, the policy's state starts anew with each episode, as under
    `PyDriver`. The state is batched if the environment is, or if the policy is TensorFlow's.

    Scores are those of whole games, also where a lost life ends an episode, and are counted before
    `preprocess_reward`. The first of these signs that the environment has says whether the game
    goes on:

    1. In Gymnasium, `info["game_over"]` is false.
    2. The Atari emulator is still in the same game after the reset.
    3. In Gymnasium, `info["lives"]` shows that a life was lost, that some are left, and that the
       reset gives none back.
    4. In TF-Agents, a `game_over` attribute is false. That of a bare Gym environment, such as
       LunarLander, is ignored.

    Gymnasium's `AtariPreprocessing(terminal_on_life_loss=True)` starts a new game at every reset,
    so each of its games is one life.

    Args:
        buffer: A buffer in this process.
        environment: A Gymnasium environment, a vector of them, or a TF-Agents `PyEnvironment` that
            is unbatched or a batch of one.
        policy: A function from an observation to an action, or for a vector from a batch to a
            batch. The spec may then have no `policy_info`. A `PyEnvironment` needs a `PyPolicy`.
        stream: The stream to write, or a vector's first. Each collector needs its own.
        autoreset: The mode of a vector that declares none, as for `VectorWriter`.
        preprocess_observation: A function that is applied to each observation, before it is stored
            and the policy gets it. It is not for a `PyEnvironment`.
        preprocess_reward: A function that is applied to each reward before it is stored. It is not
            for a `PyEnvironment`.

    Attributes:
        steps: The number of actions taken, in all of a vector's environments together.
        episodes: The number of whole games played.
        max_score: The best score of any game, or None before the first has ended.

    Raises:
        InvalidArgumentError: The environment, the policy and the buffer do not suit each other.

    Example:
        >>> import gymnasium
        >>> env = gymnasium.make("CartPole-v1")
        >>> spec = replay_tf.gymnasium_spec(env.observation_space, env.action_space)
        >>> limiter = replay_tf.RateLimiter(min_size=50, samples_per_insert=8)
        >>> buffer = replay_tf.ReplayBuffer(spec, 1000, rate_limiter=limiter)
        >>> with replay_tf.Collector(buffer, env, lambda seen: int(seen[2] > 0)):
        ...     steps, info = buffer.sample(32)
        >>> steps.observation.shape
        (32, 4)
    """

    def __init__(
        self,
        buffer: LocalBuffer,
        environment: Environment,
        policy: Callable[[Any], object] | PyPolicy,
        *,
        stream: int | None = None,
        autoreset: str | None = None,
        preprocess_observation: Preprocessor | None = None,
        preprocess_reward: Preprocessor | None = None,
    ) -> None:
        self._core = buffer_of(buffer, "Collector")
        if autoreset is not None and not is_vector(environment):
            raise errors.InvalidArgumentError(
                f"autoreset= is for a vector environment; got {environment!r}"
            )
        self._loop: EnvironmentLoop | VectorLoop
        if (
            hasattr(environment, "time_step_spec")
            and hasattr(policy, "action")
            and preprocess_observation is None
            and preprocess_reward is None
        ):
            import_tf_agents()  # Where it is missing, this says what to install.
            from replay_tf.collect.time_step_loop import TimeStepLoop

            self._loop = TimeStepLoop(self._core, stream, environment, policy)
        elif callable(policy) and self._core.layout.under("policy_info"):
            raise errors.InvalidArgumentError(
                "a policy that is a function gives no values for data_spec's field 'policy_info'; "
                "take it out of the spec, or pass it to a writer's step in a loop of your own"
            )
        elif callable(policy) and is_vector(environment):
            vector_writer = VectorWriter(
                buffer,
                environment,
                stream,
                autoreset=autoreset,
                preprocess_observation=preprocess_observation,
                preprocess_reward=preprocess_reward,
            )
            self._loop = VectorLoop(vector_writer, environment, policy)
        elif callable(policy) and hasattr(environment, "observation_space"):
            writer = GymnasiumWriter(
                buffer,
                stream,
                preprocess_observation=preprocess_observation,
                preprocess_reward=preprocess_reward,
            )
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
        self._failure: BaseException | None = None

    @property
    def mean_score(self) -> float | None:
        """The mean score of the last 100 games, or None before the first has ended."""
        scores = self._scores.copy()  # The thread may be adding to them.
        return statistics.fmean(scores) if scores else None

    def __enter__(self) -> Collector:
        self.start()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        if kind is None:
            self.stop()
        else:
            self._join()  # The thread's failure would hide the block's own.

    def warm_up(self, steps: int, *, progress: bool = True) -> None:
        """Plays on the calling thread. The rate limiter neither holds up nor counts these steps.

        What the environment or the policy raises comes through as it is.

        Args:
            steps: How many actions to take. A vector may take a few more.
            progress: Whether to show a progress bar.

        Raises:
            InvalidArgumentError: The thread is running, or `steps` is not a count.
            InvalidStepError: A value does not fit the spec, or another writer has taken the stream.
            ClosedError: The buffer is closed.
        """
        if self._thread:
            raise errors.InvalidArgumentError("warm_up must come before start, or after stop")
        count = limits.whole_number("steps", steps, 0, limits.MAX_CAPACITY)
        goal = self.steps + count
        bar = tqdm(desc="warm-up", total=count, unit="step", disable=not progress)
        with self._core.limiter.prefill(), bar:
            while (remaining := goal - self.steps) > 0:
                bar.update(min(self._play(), remaining))

    def start(self) -> None:
        """Starts the thread, unless it is running."""
        if self._thread is None:
            self._is_stopping = False
            self._thread = threading.Thread(
                target=self._run, name="replay_tf-collector", daemon=True
            )
            self._thread.start()

    def stop(self) -> None:
        """Stops the thread, once it has finished the step under way. The buffer stays open.

        Raises:
            ReplayError: The thread has failed. Its exception is the cause.
            ReplayTimeoutError: The environment or the policy has not returned in 30 seconds.
        """  # noqa: DOC501 - It takes the name of the function below for that of an error.
        self._join()
        if self._failure:
            raise errors.collection_failure(self._failure) from self._failure

    def _play(self) -> int:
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
                    self._play()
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
                raise errors.ReplayTimeoutError(
                    f"the environment or the policy is stuck: {_STOP_SECONDS:.0f} s"
                )
            self._thread = None
