"""What sequences, hindsight, mixtures and the vector writer cost beside their plain kin."""

import functools
from statistics import median
from typing import Any

import numpy as np

import replay_tf
from replay_tf.benchmarks.isolation import isolated
from replay_tf.benchmarks.measuring import (
    Traced,
    freeze_heap,
    interleaved,
    ratio,
    seconds,
    spec_like,
)
from replay_tf.benchmarks.report import Options, Report
from replay_tf.benchmarks.trials import BATCHES
from replay_tf.benchmarks.workloads import VECTORS, Workload

_STEPS, _VECTOR_STEPS, _REPEATS = 10_000, 200_000, 11
_ENVIRONMENTS, _PLAYED_STEPS, _TURNS = 16, 1_100, 11
_GOAL_SIZE = 3  # As in Fetch.

_Times = dict[str, list[float]]


def layers(options: Options, report: Report) -> None:
    game, steps = options.main_game, options.scaled(_STEPS, 3000)
    options.record(game, steps)
    repeats = options.scaled(_REPEATS, 1)
    atari = game, options.folder, steps, repeats
    vectors = VECTORS, "", options.scaled(_VECTOR_STEPS, 3000), repeats
    sequences = "32 of Sequence(80, burn_in=40) over Window(120)"
    _compare(report, sequences, game, isolated(_sequences, *atari), 1.15)
    for workload in (vectors, atari):
        times = isolated(_hindsight, *workload)
        _compare(report, "256 of Hindsight over NStep(1)", workload[0], times, 2.5)
    for batch in BATCHES:
        for workload in (atari, vectors):
            times = isolated(_mixtures, *workload, batch)
            _compare(report, f"{batch} of a Mixture over one buffer", workload[0], times, 1.3)
    for name in ("CartPole-v1", game):
        alone, together = isolated(_writers, name, options.scaled(_PLAYED_STEPS, 2 * _TURNS))
        figures = {"GymnasiumWriters": median(alone), "VectorWriter": median(together)}
        report.row(f"A step of {_ENVIRONMENTS} environments, µs", name, figures)
        report.at_least(f"VectorWriter's speed, {name}", ratio(alone, together), 3)


def _compare(report: Report, what: str, workload: str, times: _Times, most: float) -> None:
    for way in ("traced", "sample()"):
        plain, layered = times[f"plain {way}"], times[f"layered {way}"]
        figures = {"µs": median(layered), "plain µs": median(plain), "ratio": ratio(layered, plain)}
        report.row("Layers", f"{what}, {workload}, {way}", figures)
        if way == "traced":
            report.at_most(f"{what}, {workload}", figures["ratio"], most)


def _timed(batch: int, repeats: int, **sources: tuple[Any, Any]) -> _Times:
    calls: dict[str, Any] = {}
    for name, (source, view) in sources.items():
        calls[f"{name} traced"] = Traced(source.as_dataset(batch, view))
        calls[f"{name} sample()"] = functools.partial(source.sample, batch, view)
    return interleaved(calls, repeats)


def _holding(steps: list) -> Any:
    buffer = replay_tf.ReplayBuffer(spec_like(steps[0]), len(steps))
    for step in steps:
        buffer.add_batch(step)
    return buffer


def _sequences(name: str, folder: str, count: int, repeats: int) -> _Times:
    buffer = _holding(list(Workload.in_folder(name, folder).steps(count)))
    plain, layered = replay_tf.Window(120), replay_tf.Sequence(80, burn_in=40)
    return _timed(32, repeats, plain=(buffer, plain), layered=(buffer, layered))


def _hindsight(name: str, folder: str, count: int, repeats: int) -> _Times:
    """A goal is some of a vector, or a stack's newest frame."""
    steps, desired = [], None
    for step in Workload.in_folder(name, folder).steps(count):
        seen = step.observation
        achieved = seen[:_GOAL_SIZE] if name == VECTORS else seen[..., -1]
        desired = achieved if step.step_type == 0 else desired
        goals = {"observation": seen, "achieved_goal": achieved, "desired_goal": desired}
        steps.append(step._replace(observation=goals))
    buffer, rewards = _holding(steps), np.zeros(256, np.float32)
    layered = replay_tf.Hindsight(lambda *_: rewards)  # The user's function takes no time.
    plain = replay_tf.NStep(1, 1.0)
    return _timed(256, repeats, plain=(buffer, plain), layered=(buffer, layered))


def _mixtures(name: str, folder: str, count: int, repeats: int, batch: int) -> _Times:
    steps, view = list(Workload.in_folder(name, folder).steps(count)), replay_tf.Window(2)
    halves = [_holding(steps[: count // 2]), _holding(steps[count // 2 :])]
    mixture = replay_tf.Mixture(halves, [0.5, 0.5])
    return _timed(batch, repeats, plain=(_holding(steps), view), layered=(mixture, view))


def _writers(name: str, steps: int) -> tuple[list[float], list[float]]:
    """Microseconds a step in each turn. Both write the same live steps, and only that is timed."""
    from gymnasium.vector import SyncVectorEnv

    from replay_tf.training.environments import make_environment
    from replay_tf.training.settings import Environment

    settings = Environment(game=name, episodic_life=False)
    envs = SyncVectorEnv(
        [functools.partial(make_environment, settings, seed) for seed in range(_ENVIRONMENTS)]
    )
    envs.action_space.seed(0)
    spec = replay_tf.gymnasium_spec(envs.single_observation_space, envs.single_action_space)
    one, other = (replay_tf.ReplayBuffer(spec, 10**6, num_streams=_ENVIRONMENTS) for _ in range(2))
    vector = replay_tf.VectorWriter(one, envs)
    singles = [replay_tf.GymnasiumWriter(other, stream) for stream in range(_ENVIRONMENTS)]
    was_over = np.zeros(_ENVIRONMENTS, bool)

    def write_singly(*outcome: np.ndarray) -> None:
        for writer, restarts, *own in zip(singles, was_over, *outcome):
            writer.reset(own[2]) if restarts else writer.step(*own)

    def reset_all() -> None:
        for writer, observation in zip(singles, vector.reset(envs.reset(seed=0)[0])):
            writer.reset(observation)

    reset_all()
    freeze_heap()
    times = np.zeros((2, steps))
    for step in range(steps):
        actions = envs.action_space.sample()
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        outcome = actions, rewards, observations, terminated, truncated
        for side in (step % 2, 1 - step % 2):
            write: Any = (write_singly, vector.step)[side]
            times[side, step] = seconds(functools.partial(write, *outcome))
        was_over = terminated | truncated
    reset_all()  # A single writer holds its first boundary step back until its next reset.
    if one.stats().steps != other.stats().steps:
        raise replay_tf.ReplayError("the two ways of writing stored different steps")
    turns = [1e6 * part.mean(1) for part in np.array_split(times, _TURNS, 1)]
    return [turn[0] for turn in turns], [turn[1] for turn in turns]
