"""The suite on what sequences, hindsight, mixtures and the vector writer cost over plainer ways."""

import functools

import numpy as np

import replay_tf
from replay_tf.benchmarks.recordings import FIRST
from replay_tf.benchmarks.report import Options, Report, Table
from replay_tf.benchmarks.timing import Timing, freeze_heap, in_turns, traced_loop
from replay_tf.benchmarks.trials import BATCHES, SPEED_STEPS
from replay_tf.benchmarks.workloads import VECTORS, Case
from tests.endurance.measuring import buffer_holding, calling, isolated, seconds

_VECTOR_STEPS, _TURNS = 200_000, 11
_ENVIRONMENTS, _PLAYED_STEPS = 16, 1_100
_GOAL_SIZE = 3  # The goals of the Fetch tasks have this size.

_SourceAndView = tuple["replay_tf.ReplayBuffer | replay_tf.Mixture", replay_tf.View]


def layers(options: Options, report: Report) -> None:
    """Times each layer in turns with the plain way that is most like it."""
    game = options.case(options.main_game, options.scaled(SPEED_STEPS, 3000))
    vectors = options.case(VECTORS, options.scaled(_VECTOR_STEPS, 3000))
    turns = options.scaled(_TURNS, 1)

    def add_rows(what: str, case: Case, rows: Table, most: float) -> None:
        for way, row in rows.items():
            report.row("Layers", f"{what}, {case.label}, {way}", row)
        report.at_most(f"{what}, {case.label}", rows["traced"]["ratio"], most)

    rows = isolated(_sequence_trial, game, turns)
    add_rows("32 of Sequence(80, burn_in=40) over Window(120)", game, rows, 1.15)
    for case in (vectors, game):
        rows = isolated(_hindsight_trial, case, turns)
        add_rows("256 of Hindsight over NStep(1)", case, rows, 2.5)
    for batch in BATCHES:
        for case in (game, vectors):
            rows = isolated(_mixture_trial, case, turns, batch)
            add_rows(f"{batch} of a Mixture over one buffer", case, rows, 1.3)
    for name in ("CartPole-v1", game.label):
        times = isolated(_writer_trial, name, options.scaled(_PLAYED_STEPS, 2 * _TURNS))
        singles, vector = map(Timing, times)
        figures = {"GymnasiumWriters": singles.median, "VectorWriter": vector.median}
        report.row(f"A step of {_ENVIRONMENTS} environments, µs", name, figures)
        report.at_least(f"VectorWriter's speed, {name}", singles.over(vector), 3)


def _compare(batch: int, turns: int, plain: _SourceAndView, layered: _SourceAndView) -> Table:
    """Returns a row for a traced dataset, and one for `sample`."""
    timers = {}
    for name, (source, view) in {"plain": plain, "layered": layered}.items():
        timers[name, "traced"] = traced_loop(source.as_dataset(batch, view))
        timers[name, "sample()"] = calling(source.sample, batch, view)
    timings = in_turns(timers, turns)
    return {
        way: {
            "µs": timings["layered", way].median,
            "plain µs": timings["plain", way].median,
            "ratio": timings["layered", way].over(timings["plain", way]),
        }
        for way in ("traced", "sample()")
    }


def _sequence_trial(case: Case, turns: int) -> Table:
    buffer = buffer_holding(list(case.workload.steps(case.steps)))
    sequence = replay_tf.Sequence(80, burn_in=40)
    return _compare(32, turns, plain=(buffer, replay_tf.Window(120)), layered=(buffer, sequence))


def _hindsight_trial(case: Case, turns: int) -> Table:
    """Times relabelling where a goal is some of a vector, or a stack's newest frame."""
    steps = []
    for step in case.workload.steps(case.steps):
        seen = step.observation
        achieved = seen[:_GOAL_SIZE] if case.label == VECTORS else seen[..., -1]
        if step.step_type == FIRST:
            desired = achieved
        goals = {"observation": seen, "achieved_goal": achieved, "desired_goal": desired}
        steps.append(step._replace(observation=goals))
    buffer = buffer_holding(steps)
    rewards = np.zeros(256, np.float32)
    hindsight = replay_tf.Hindsight(lambda *_: rewards)  # The user's function takes no time.
    return _compare(
        256, turns, plain=(buffer, replay_tf.NStep(1, 1.0)), layered=(buffer, hindsight)
    )


def _mixture_trial(case: Case, turns: int, batch: int) -> Table:
    steps = list(case.workload.steps(case.steps))
    middle = len(steps) // 2
    halves = [buffer_holding(steps[:middle]), buffer_holding(steps[middle:])]
    mixture = replay_tf.Mixture(halves, [0.5, 0.5])
    view = replay_tf.Window(2)
    return _compare(batch, turns, plain=(buffer_holding(steps), view), layered=(mixture, view))


def _writer_trial(name: str, steps: int) -> list[list[float]]:
    """Returns the microseconds a step in each turn, for single writers and for a vector writer.

    Both write the same live steps, and only the writing is timed.
    """
    from gymnasium.vector import SyncVectorEnv

    from replay_tf.training.environments import make_environment
    from replay_tf.training.settings import Environment

    settings = Environment(game=name, episodic_life=False)
    envs = SyncVectorEnv(
        [functools.partial(make_environment, settings, seed) for seed in range(_ENVIRONMENTS)]
    )
    envs.action_space.seed(0)
    spec = replay_tf.gymnasium_spec(envs.single_observation_space, envs.single_action_space)
    vector_buffer = replay_tf.ReplayBuffer(spec, 10**6, num_streams=_ENVIRONMENTS)
    singles_buffer = replay_tf.ReplayBuffer(spec, 10**6, num_streams=_ENVIRONMENTS)
    vector = replay_tf.VectorWriter(vector_buffer, envs)
    singles = [replay_tf.GymnasiumWriter(singles_buffer, stream) for stream in range(_ENVIRONMENTS)]
    was_over = np.zeros(_ENVIRONMENTS, bool)

    def write_singly(*outcome: np.ndarray) -> None:
        for writer, restarts, action, reward, seen, *ends in zip(singles, was_over, *outcome):
            if restarts:
                writer.reset(seen)
            else:
                writer.step(action, reward, seen, *ends)

    def reset_all() -> None:
        for writer, observation in zip(singles, vector.reset(envs.reset(seed=0)[0])):
            writer.reset(observation)

    reset_all()
    freeze_heap()
    writes = [write_singly, vector.step]
    times = np.zeros((len(writes), steps))
    for step in range(steps):
        actions = envs.action_space.sample()
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        # They take turns to go first, since the second finds the frames in the processor's cache.
        for side in (0, 1) if step % 2 == 0 else (1, 0):
            times[side, step] = seconds(
                writes[side], actions, rewards, observations, terminated, truncated
            )
        was_over = terminated | truncated
    reset_all()  # A single writer holds its first boundary step back until its next reset.
    if vector_buffer.stats().steps != singles_buffer.stats().steps:
        raise replay_tf.ReplayError("the two ways of writing stored different steps")
    return [[1e6 * turn.mean() for turn in np.array_split(side, _TURNS)] for side in times]
