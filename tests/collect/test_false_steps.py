"""Loops that would store a step that did not happen, and sound ones that resemble them."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from replay_tf import (
    Collector,
    GymnasiumWriter,
    InvalidStepError,
    NStep,
    RateLimiter,
    ReplayBuffer,
    ReplayTimeoutError,
    VectorWriter,
    gymnasium_spec,
)
from tests.collect.test_vector_writer import Diary, buffer_for, diaries, outcome_of
from tests.helpers import (
    FIRST,
    LAST,
    MID,
    assert_same,
    everything,
    mapped,
    spec_like,
    stacked,
    trajectory_spec,
)


class Noting(gymnasium.Wrapper):
    """Notes every real transition."""

    def __init__(self, name):
        super().__init__(Diary() if name == "Diary" else gymnasium.make(name))
        self.real = set()

    def reset(self, **options):
        self._seen, info = self.env.reset(**options)
        return self._seen, info

    def step(self, action):
        before, (self._seen, *rest) = self._seen, self.env.step(action)
        self.real.add(pair(before, self._seen))
        return self._seen, *rest


def pair(*observations):
    return tuple(
        np.asarray(one["time"] if type(one) is dict else one).tobytes() for one in observations
    )


def row(batch, number):
    return mapped(lambda leaf: leaf[number], batch)


def single_buffer(environment, **options):
    spec = gymnasium_spec(environment.observation_space, environment.action_space)
    return ReplayBuffer(spec, 9999, **options)


def assert_all_real(buffer, environments, but_for_final_observations=False):
    real = set().union(*(one.real for one in environments))
    steps = everything(buffer)
    is_pair = (steps.step_type[:-1] != LAST) & (steps.step_type[1:] != FIRST)
    if but_for_final_observations:
        assert (steps.step_type == LAST).sum() <= buffer.num_streams
        is_pair &= steps.step_type[1:] != LAST
    for at in is_pair.nonzero()[0]:
        assert pair(row(steps.observation, at), row(steps.observation, at + 1)) in real


def write_slices(buffer, envs, at_the_end, flag=lambda one: one, seen=lambda one: one):
    """`at_the_end` is "reset" with what the step gave, "reset later", or "go on"."""
    writers = [GymnasiumWriter(buffer, stream) for stream in range(envs.num_envs)]
    observations, was_over = envs.reset(seed=0)[0], np.zeros(envs.num_envs, bool)
    for number, writer in enumerate(writers):
        writer.reset(seen(row(observations, number)))
    for _ in range(60):
        actions = np.ones(envs.num_envs, int)
        observations, rewards, terminated, truncated, _ = envs.step(actions)
        for number, writer in enumerate(writers):
            if was_over[number] and at_the_end == "reset later":
                writer.reset(seen(row(observations, number)))
                continue
            flags = flag(terminated[number]), flag(truncated[number])
            writer.step(1, rewards[number], seen(row(observations, number)), *flags)
            if any(flags) and at_the_end == "reset":
                writer.reset(seen(row(observations, number)))
        was_over = terminated | truncated


@pytest.mark.parametrize("at_the_end", ["reset", "go on"])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("count, copy", [(1, True), (3, True), (3, False)])
@pytest.mark.parametrize(
    "name, options",
    [("CartPole-v1", {}), ("CartPole-v1", {"flag": bool}), ("FrozenLake-v1", {}), ("Diary", {})],
)
def test_slices_of_a_vector_are_refused(name, options, count, copy, mode, at_the_end):
    envs = SyncVectorEnv([lambda: Noting(name)] * count, copy=copy, autoreset_mode=mode)
    with pytest.raises(InvalidStepError, match="VectorWriter"):
        write_slices(buffer := buffer_for(envs), envs, at_the_end, **options)
    # Until their reset is refused, these look like the sound loops of the next test.
    looks_single = name == "FrozenLake-v1" or (count == 1 and bool(options))
    assert_all_real(
        buffer, envs.envs, but_for_final_observations=looks_single and mode == "SameStep"
    )


@pytest.mark.parametrize(
    "show, flag", [(lambda t: np.full((1, 2), t)[0], bool), (np.int64, np.bool_)]
)
def test_a_sound_loop_stores_each_final_observation_at_once(show, flag):
    spec = trajectory_spec(spec_like(np.asarray(show(0))))
    buffer = ReplayBuffer(spec, 99)
    for episodes in range(1, 4):
        writer = GymnasiumWriter(buffer)
        writer.reset(show(0))
        for t in range(1, 4):
            writer.step(0, 1.0, show(t), flag(t == 3), flag(False))
        assert everything(buffer).step_type.tolist() == [FIRST, MID, MID, LAST] * episodes


def test_copies_of_slices_are_refused_by_their_flags():
    envs = SyncVectorEnv([lambda: Noting("CartPole-v1")] * 3)
    with pytest.raises(InvalidStepError, match="VectorWriter"):
        write_slices(buffer := buffer_for(envs), envs, "reset", seen=np.copy)
    assert_all_real(buffer, envs.envs)


def test_slices_are_stored_by_a_loop_that_follows_the_vector_s_resets():
    write_slices(buffer := buffer_for(envs := diaries()), envs, "reset later")
    assert_same(everything(buffer), stacked([one for env in envs.envs for one in env.steps]))


def test_the_usual_slips_with_a_single_environment_are_named():
    env = gymnasium.make("CartPole-v1")
    buffer = ReplayBuffer(gymnasium_spec(env.observation_space, env.action_space), 9)
    writer = GymnasiumWriter(buffer)
    with pytest.raises(InvalidStepError, match="Pass the observation alone"):
        writer.reset(env.reset())
    writer.reset(env.reset()[0])
    with pytest.raises(InvalidStepError, match="The arguments are action, reward, observation"):
        writer.step(0, *env.step(0)[:4])
    assert len(buffer) == 0


@pytest.mark.parametrize("count", [1, 3])
def test_whole_batches_are_refused(count):
    envs = gymnasium.make_vec("CartPole-v1", count, "sync")
    writer = GymnasiumWriter(buffer := buffer_for(envs))
    with pytest.raises(InvalidStepError, match="VectorWriter"):
        writer.reset(envs.reset()[0])
        writer.step(*outcome_of(envs, np.zeros(count, int))[:-1])
    assert len(buffer) == 0


TABLE = np.eye(4, dtype=np.float32)


@pytest.mark.parametrize("states", [[0, 0], [0, 1, 0]])
@pytest.mark.parametrize("terminated", [True, np.True_])
@pytest.mark.parametrize("show", [TABLE.__getitem__, lambda state: np.eye(4)[state], int, np.int64])
def test_a_single_environment_may_start_where_it_ended(show, terminated, states):
    space = gymnasium.spaces.Box(0, 9, np.shape(show(0)))
    writer = GymnasiumWriter(buffer := ReplayBuffer(gymnasium_spec(space, space), 99))
    for episodes in range(1, 4):
        writer.reset(show(states[0]))
        for state in states[1:-1]:
            writer.step(show(0), 0, show(state), False, False)
        writer.step(show(0), 0, show(states[-1]), terminated, False)
        assert len(buffer) == episodes * len(states)


def test_the_collector_never_takes_its_single_environment_for_a_slice():
    class Unbatched(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Box(0, 1, (1,))

        def reset(self):
            self.time = 0
            return np.zeros((1, 1))[0], {}

        def step(self, _):
            self.time += 1
            return np.full((1, 1), self.time % 2)[0], 0, np.array([self.time == 2]), np.False_, {}

    buffer = single_buffer(Unbatched)
    Collector(buffer, Unbatched(), lambda seen: seen).warm_up(4, progress=False)
    assert everything(buffer).step_type.tolist() == [FIRST, MID, LAST] * 2


@pytest.mark.parametrize("is_vector", [False, True])
def test_two_writers_cannot_mix_their_episodes_in_one_stream(is_vector):
    envs = gymnasium.make_vec("FrozenLake-v1", 1, "sync")
    buffer, shaped = buffer_for(envs), (lambda one: [one]) if is_vector else lambda one: one
    one, other = (
        VectorWriter(buffer, envs) if is_vector else GymnasiumWriter(buffer) for _ in "12"
    )

    def step(writer, state):
        writer.step(*map(shaped, (0, 0, state, False, False)))

    one.reset(shaped(1)), step(one, 2)
    other.reset(shaped(11)), step(other, 12)
    with pytest.raises(InvalidStepError, match=r"another writer.*stream 0"):
        step(one, 3)
    one.reset(shaped(5)), step(one, 6), step(one, 7)
    before, _, after = everything(buffer, NStep(1, 1))
    assert (before.observation.tolist(), after.observation.tolist()) == ([5], [6])


def test_a_boundary_step_that_timed_out_is_stored_by_the_next_reset():
    limiter = RateLimiter(1, 1, tolerance=1, timeout=0)
    buffer = single_buffer(gymnasium.make("FrozenLake-v1"), rate_limiter=limiter)
    writer = GymnasiumWriter(buffer)
    writer.reset(0)
    writer.step(0, 0, 1, False, False)
    with pytest.raises(ReplayTimeoutError):
        writer.step(0, 0, 2, False, True)
    with buffer.prefill():
        with pytest.raises(InvalidStepError, match="no episode is under way"):
            writer.step(0, 0, 2, False, True)
        writer.reset(0)
    assert everything(buffer).observation.tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_vector", [False, True])
def test_a_collector_that_was_interrupted_does_not_step_over_what_it_missed(is_vector):
    single, rewards = Noting("CartPole-v1"), iter([1, 1, None, *[1] * 9])

    def interrupting(_):
        if (reward := next(rewards)) is None:
            raise KeyboardInterrupt
        return reward

    environment = SyncVectorEnv([lambda: single]) if is_vector else single
    buffer, policy = single_buffer(single), lambda _: [0] if is_vector else 0
    collector = Collector(buffer, environment, policy, preprocess_reward=interrupting)
    with pytest.raises(KeyboardInterrupt):
        collector.warm_up(5, progress=False)
    collector.warm_up(5, progress=False)
    assert len(buffer) == 2 + 1 + 5
    assert_all_real(buffer, [single])
