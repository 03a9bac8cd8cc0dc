"""The suite that times every feature through each way of calling it, to find the one that lags."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

import replay_tf
from replay_tf.benchmarks.report import Options, Report, Table
from replay_tf.benchmarks.timing import Timer, cartpole_player, clocked_loop, eager_loop, in_turns
from replay_tf.benchmarks.trials import SPEED_STEPS
from replay_tf.benchmarks.workloads import VECTORS, Case
from tests.endurance.measuring import calling, isolated
from tests.helpers import spec_like

_VECTOR_STEPS, _EPISODE_STEPS, _STATE_SIZE, _GOAL_SIZE = 1_000_000, 50, 16, 3
_TURNS, _TURN_SECONDS = 5, 0.1
_WINDOW = replay_tf.Window(2)
_MOST_FOR_EPOCHS = 2  # They may take this many times as long as random batches.

_Ways = dict[str, Timer]


def features(options: Options, report: Report) -> None:
    """Times batches of 256 vectors, and of 32 steps of a game and of each clip."""
    vectors = options.case(VECTORS, options.scaled(_VECTOR_STEPS))
    game = options.case(options.main_game, options.scaled(SPEED_STEPS))
    turns = options.scaled(_TURNS, 1)
    seconds = _TURN_SECONDS * min(options.scale, 1)
    for case, batch in [(vectors, 256), (game, 32), *((clip, 32) for clip in options.clips)]:
        rows = isolated(_trial, case, batch, turns, seconds)
        report.tables[f"Features, {batch} of {case.label}, µs"] = rows
        ratio = rows["epochs of Window(2)"]["traced"] / rows["Window(2)"]["traced"]
        report.at_most(f"epochs over random batches, {case.label}", ratio, _MOST_FOR_EPOCHS)


def _trial(case: Case, batch: int, turns: int, seconds: float) -> Table:
    steps = _steps_with_goals(case)
    rows = {}
    for name, ways in [*_reads(steps, batch), *_other_calls(steps, batch)]:
        rows[name] = {way: own.median for way, own in in_turns(ways, turns, seconds).items()}
    return rows


def _steps_with_goals(case: Case) -> replay_tf.Trajectory:
    """Returns a case's observations in short episodes, with the fields that every view needs."""
    random = np.random.default_rng(0)

    def floats(*shape: int) -> np.ndarray:
        return random.standard_normal((case.steps, *shape), np.float32)

    times = np.arange(case.steps) % _EPISODE_STEPS
    step_types = np.select([times == 0, times < _EPISODE_STEPS - 1], [0, 1], 2).astype(np.int32)
    observation = {
        "seen": np.stack([step.observation for step in case.workload.steps(case.steps)]),
        "achieved_goal": floats(_GOAL_SIZE),
        "desired_goal": floats(_GOAL_SIZE),
    }
    return replay_tf.Trajectory(
        step_type=step_types,
        observation=observation,
        action=floats(4),
        policy_info={"state": floats(_STATE_SIZE)},
        next_step_type=np.roll(step_types, -1),
        reward=floats(),
        discount=np.ones(case.steps, np.float32),
    )


def _part(steps: replay_tf.Trajectory, index: int | slice) -> replay_tf.Trajectory:
    return tf.nest.map_structure(lambda leaf: leaf[index], steps)


def _buffer_holding(steps: replay_tf.Trajectory, **options: object) -> replay_tf.ReplayBuffer:
    buffer = replay_tf.ReplayBuffer(spec_like(_part(steps, 0)), len(steps.reward), **options)
    buffer.extend(steps)
    return buffer


def _reads(steps: replay_tf.Trajectory, batch: int) -> Iterator[tuple[str, _Ways]]:
    """Yields the ways to draw each kind of batch. An epoch lists its starts in the warm-up."""
    uniform = _buffer_holding(steps)
    prioritized = _buffer_holding(steps, sampler=replay_tf.Prioritized())
    annealing = replay_tf.Prioritized(beta=lambda batches: min(0.4 + batches / 1e6, 1))
    limiter = replay_tf.RateLimiter(min_size=100)
    chunk = replay_tf.Chunk({"observation": range(-1, 1), "action": range(16)})
    hindsight = replay_tf.Hindsight(lambda achieved, goal, _: (achieved == goal).all(-1) - 1.0)
    sources_and_views = {
        "Step()": (uniform, replay_tf.Step()),
        "Window(2)": (uniform, _WINDOW),
        "NStep(3)": (uniform, replay_tf.NStep(3, 0.99)),
        "MonteCarlo": (uniform, replay_tf.MonteCarlo(0.99)),
        "Sequence(8)": (uniform, replay_tf.Sequence(8)),
        "Episode(50)": (uniform, replay_tf.Episode(_EPISODE_STEPS)),
        "Chunk of 2 observations and 16 actions": (uniform, chunk),
        "Hindsight": (uniform, hindsight),
        "prioritized": (prioritized, _WINDOW),
        "with a schedule for beta": (_buffer_holding(steps, sampler=annealing), _WINDOW),
        "with a rate limiter": (_buffer_holding(steps, rate_limiter=limiter), _WINDOW),
        "Mixture": (replay_tf.Mixture([uniform, prioritized], [0.5, 0.5]), _WINDOW),
    }
    for name, (source, view) in sources_and_views.items():
        source.sample(batch, view)  # It builds the view's tables.
        ways = _ways_to_read(source.as_dataset(batch, view))
        yield name, {"NumPy": calling(source.sample, batch, view), **ways}
    yield "epochs of Window(2)", _ways_to_read(uniform.epochs(batch, _WINDOW, count=10**9))


def _ways_to_read(dataset: tf.data.Dataset) -> _Ways:
    return {
        "eager": eager_loop(dataset),
        "traced": clocked_loop(dataset),
        "beside CartPole": clocked_loop(dataset, cartpole_player()),
    }


def _other_calls(steps: replay_tf.Trajectory, batch: int) -> Iterator[tuple[str, _Ways]]:
    """Yields the ways to make each other call. The added steps repeat, so none is compressed."""
    buffer = _buffer_holding(steps, sampler=replay_tf.Prioritized())
    keys = buffer.sample(batch, _WINDOW)[1].keys
    states = {"policy_info/state": np.ones((batch, _STATE_SIZE), np.float32)}
    written = _buffer_holding(steps)
    calls = {
        "get": (functools.partial(buffer.get, view=_WINDOW), keys),
        "update_priorities": (buffer.update_priorities, keys, np.ones(batch, np.float32)),
        "update": (buffer.update, keys, states),
        "add_batch of a repeated step": (written.add_batch, _part(steps, slice(1, 2))),
        "extend by repeated steps": (written.extend, _part(steps, slice(batch))),
    }
    for name, (call, *arguments) in calls.items():
        yield name, _ways_to_call(call, arguments)


def _ways_to_call(call: Callable, arguments: list) -> _Ways:
    tensors = tf.nest.map_structure(tf.constant, arguments)
    ticks = tf.data.Dataset.from_tensors(0).repeat()

    def as_op(_: tf.Tensor) -> tf.Operation:
        return tf.group(tf.nest.flatten(call(*tensors)))

    return {
        "NumPy": calling(call, *arguments),
        "eager": calling(call, *tensors),
        "traced": clocked_loop(ticks, use=as_op),
        "beside CartPole": clocked_loop(ticks, cartpole_player(), as_op),
    }
