import gymnasium
import numpy as np
import pytest
import tensorflow as tf

from replay_tf import (
    ArraySpec,
    Episode,
    GymnasiumWriter,
    InvalidArgumentError,
    InvalidStepError,
    MonteCarlo,
    NotEnoughDataError,
    NStep,
    ReplayBuffer,
    Sequence,
    gymnasium_spec,
)
from tests.helpers import (
    FIRST,
    FLOAT,
    INT,
    LAST,
    MID,
    assert_same,
    episode,
    everything,
    filled,
    frame,
    step,
    trajectory_spec,
)


def holding(steps, capacity=100, **options):
    return filled(ReplayBuffer(trajectory_spec(), capacity, **options), steps)


def test_a_time_limit_keeps_the_final_observation_and_leaks_no_reward():
    buffer = holding(episode([2], terminal=False) + episode([7, 0, 0], first=10))
    after = buffer.get([0], NStep(3, 0.5))[0].next_time_step
    assert [values[0] for values in after] == [LAST, 2, 1, 1]


def test_the_agent_is_left_to_apply_the_last_gamma():
    after = holding(episode([1] * 6)).get([1], NStep(3, 0.5))[0].next_time_step
    assert [values[0] for values in after] == [MID, 1.75, 0.25, 4]


@pytest.mark.parametrize("n", [1, 3, 20])
@pytest.mark.parametrize("actions", [1, 2, 5])
def test_an_episode_has_one_start_for_each_action(actions, n):
    after = everything(holding(episode([0] * (actions - 1) + [9])), NStep(n, 1)).next_time_step
    assert len(after.reward) == actions
    assert (after.reward[-1], after.discount[-1]) == (9, 0)


@pytest.mark.parametrize("terminal", [True, False])
def test_returns_are_discounted_to_the_end_of_the_episode(terminal):
    batch = everything(holding(episode([1, 2, 3], terminal=terminal)), MonteCarlo(0.5))
    assert batch.returns.tolist() == [2.75, 3.5, 3]
    assert batch.truncated.tolist() == [not terminal] * 3
    assert batch.trajectory.observation.tolist() == [[0, 1], [1, 2], [2, 3]]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16, tf.float64, tf.int8, tf.int64])
def test_rewards_of_any_dtype_are_summed(dtype):
    spec = trajectory_spec()._replace(reward=tf.TensorSpec((), dtype))
    buffer = filled(ReplayBuffer(spec, 9), episode([1, -2, 3]))
    assert everything(buffer, MonteCarlo(0.5)).returns.tolist() == [0.75, -0.5, 3]
    assert everything(buffer, NStep(2, 0.5)).next_time_step.reward.tolist() == [0, -0.5, 3]


def test_several_rewards_are_each_summed():
    spec = trajectory_spec()._replace(reward={"a": ArraySpec((2,), np.float32), "b": INT})
    steps = [one._replace(reward={"a": [1, 2], "b": 4}) for one in episode([0, 0])]
    reward = filled(ReplayBuffer(spec, 9), steps).get([0], NStep(2, 0.5))[0].next_time_step.reward
    assert (reward["a"].tolist(), reward["b"].tolist()) == ([[1.5, 3]], [6])


def test_each_reward_has_the_discount_of_its_name_and_place():
    pair = ArraySpec((2,), np.float32)
    spec = trajectory_spec()._replace(
        reward={"a": pair, "b": INT}, discount={"a": pair, "b": FLOAT}
    )
    discounts = [{"a": [1, 0], "b": 0.5}] * 2 + [{"a": [-0.0, 0], "b": 0}]
    steps = [step(0, reward={"a": [1, 2], "b": 4}, discount=one) for one in discounts]
    buffer = filled(ReplayBuffer(spec, 9), steps)
    buffer.cut()
    after = buffer.get([0], NStep(2, 0.5))[0].next_time_step
    assert (after.reward["a"].tolist(), after.reward["b"].tolist()) == ([[1.5, 2]], [5])
    assert (after.discount["a"].tolist(), after.discount["b"].tolist()) == ([[0.5, 0]], [0.125])
    _, returns, truncated = everything(buffer, MonteCarlo(1))
    assert returns["a"].tolist() == [[3, 2], [2, 2], [1, 2]] and returns["b"].tolist() == [7, 6, 4]
    assert not truncated.any()


def test_an_axis_of_one_in_a_reward_or_a_discount_changes_no_shape():
    single = ArraySpec((1,), np.float32)
    for field, n_step_shape in (("reward", (1,)), ("discount", ())):
        buffer = ReplayBuffer(trajectory_spec()._replace(**{field: single}), 9)
        assert buffer.sample_spec(MonteCarlo(1)).returns.shape == ()
        assert buffer.sample_spec(NStep(1, 1)).next_time_step.reward.shape == n_step_shape


def test_the_returns_of_wide_rewards_count_against_the_budget():
    spec = trajectory_spec()._replace(reward=ArraySpec((50,), np.float32))
    steps = [one._replace(reward=np.ones(50)) for one in episode([0] * 9) * 100]
    buffer = filled(ReplayBuffer(spec, 1000), steps)
    before = buffer.stats().bytes_used
    buffer.sample(1, MonteCarlo(1))
    assert buffer.stats().bytes_used - before > 1000 * 50 * 8


@pytest.mark.parametrize("view", [NStep(2, 0.9), MonteCarlo(0.9)])
@pytest.mark.parametrize(
    "reward, discount, cause",
    [
        (ArraySpec((2,), float), ArraySpec((3,), float), r"shape \(2,\) by 'discount' of shape"),
        ({"a": FLOAT}, {"b": FLOAT}, "to have 'discount/a' too"),
        (FLOAT, (FLOAT, INT), "real numbers of one dtype"),
        (ArraySpec((2000,), float), FLOAT, "frames={'reward': 'column'}"),
    ],
)
def test_rewards_that_cannot_be_discounted_are_refused(view, reward, discount, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        ReplayBuffer(trajectory_spec()._replace(reward=reward, discount=discount), 5).sample_spec(
            view
        )


def test_nothing_crosses_a_cut():
    interrupted = [step(1, FIRST, reward=1), step(2, reward=2), step(3, reward=4)]
    buffer = holding(interrupted + episode([100], first=10), history=2)
    after = everything(buffer, NStep(5, 1)).next_time_step
    assert after.reward.tolist() == [3, 2, 100]
    assert after.observation.tolist() == [[2, 3], [2, 3], [10, 11]]
    assert everything(buffer, MonteCarlo(1)).returns.tolist() == [7, 6, 100]
    assert buffer.get([3])[0].observation.tolist() == [[0, 10]]


def test_a_terminal_step_counts_without_its_boundary():
    after = everything(holding(episode([1, 2], boundary=False) + [step(9, FIRST)]), NStep(3, 1))
    assert after.next_time_step.reward.tolist() == [3, 2]
    assert after.next_time_step.discount.tolist() == [0, 0]


def test_an_endless_episode_stays_bounded_and_offers_no_return():
    buffer = ReplayBuffer(trajectory_spec(ArraySpec((24, 24), np.uint8)), 2000, history=4)
    used = [
        filled(buffer, (step(frame(2000 * wrap + t)) for t in range(2000))).stats().bytes_used
        for wrap in range(10)
    ]
    assert max(used[5:]) < 1.2 * max(used[:5])
    with pytest.raises(NotEnoughDataError, match="need a finished episode"):
        buffer.sample(1, MonteCarlo(0.9))


def test_episodes_are_padded_and_a_partly_evicted_one_is_never_offered():
    buffer = holding(episode([1] * 3) + episode([1] * 2, first=10) + episode([1] * 4, first=20), 10)
    batch = everything(buffer, Episode(6))
    assert batch.mask.sum(axis=1).tolist() == [3, 5]
    assert batch.trajectory.observation[0].tolist() == [10, 11, 12, 0, 0, 0]
    assert everything(buffer, Episode(2)).trajectory.observation.tolist() == [[10, 11], [20, 21]]


@pytest.mark.parametrize("view", [NStep(2, 0.9), MonteCarlo(0.9), Episode(5), Sequence(5)])
def test_a_view_names_the_fields_that_the_spec_lacks(view):
    with pytest.raises(InvalidArgumentError, match="lacks.*step_type"):
        ReplayBuffer({"observation": INT}, 5).as_dataset(1, view)


def test_history_outlives_the_steps_that_brought_it():
    buffer = holding(episode([0] * 5, first=1), capacity=1, history=4)
    assert everything(buffer).observation.tolist() == [[3, 4, 5, 6]]


@pytest.mark.parametrize("traced", [False, True])
def test_the_acting_stack_is_the_one_that_will_be_sampled(traced):
    buffer = ReplayBuffer(trajectory_spec(), 99, num_streams=2, history=3)
    acting = tf.function(buffer.stack_observation) if traced else buffer.stack_observation
    streams = episode([0] * 3, first=1) + episode([0] * 3, first=5), episode([0] * 9, first=20)
    for pair in zip(streams[0], streams[1][:5] + streams[1]):
        batch = step(
            *np.int32([[one.observation, one.step_type] for one in pair]).T,
            [MID] * 2,
            [0] * 2,
            [1] * 2,
            [0] * 2,
        )
        stacks = acting(batch.observation, batch.step_type)
        assert_same(stacks, buffer.get(buffer.add_batch(batch))[0].observation)


def test_a_gymnasium_loop_is_stored_with_its_true_endings():
    environment = gymnasium.make("CartPole-v1", max_episode_steps=12)
    shrink = lambda observation: observation[::2]  # noqa: E731
    spec = gymnasium_spec(environment.observation_space, environment.action_space, shrink)
    buffer = ReplayBuffer(spec, 999, history=3)
    writer = GymnasiumWriter(buffer, preprocess_observation=shrink, preprocess_reward=lambda r: -r)
    expected = []
    for seed in range(4):
        before, is_over = writer.reset(environment.reset(seed=seed)[0]), False
        while not is_over:
            action = len(expected) % 2 if seed % 2 else 0
            observation, reward, terminated, truncated, _ = environment.step(action)
            after = writer.step(action, reward, observation, terminated, truncated)
            expected.append((before, action, after, not terminated))
            before, is_over = after, terminated or truncated
    batch, columns = everything(buffer, NStep(1, 1)), list(map(np.array, zip(*expected)))
    assert_same(batch.time_step.observation, columns[0])
    assert_same(batch.action_step.action, columns[1])
    assert_same(batch.next_time_step.observation, columns[2])
    assert batch.next_time_step.discount.tolist() == columns[3].tolist()
    assert set(batch.next_time_step.reward) == {-1}
    assert everything(buffer, MonteCarlo(1)).truncated.sum() == 24
    with pytest.raises(InvalidStepError, match="call reset"):
        writer.step(0, 0, observation, False, False)


def test_nested_spaces_and_a_reused_array_and_an_early_reset():
    spaces = gymnasium.spaces
    seen = spaces.Dict(at=spaces.Box(0, 9, (1,)), rest=spaces.Tuple([spaces.MultiBinary(2)]))
    buffer = ReplayBuffer(gymnasium_spec(seen, spaces.MultiDiscrete([2, 2])), 9)
    writer, observation = GymnasiumWriter(buffer), {"at": np.zeros(1), "rest": ([0, 1],)}
    writer.reset(observation)
    observation["at"] += 1
    writer.step([1, 0], 5, observation, False, False)
    observation["at"] += 1
    writer.reset(observation)
    stored = everything(buffer)
    assert stored.observation["at"].tolist() == [[0], [1]]
    assert stored.step_type.tolist() == [FIRST, LAST]
    with pytest.raises(InvalidArgumentError, match="no fixed shape"):
        gymnasium_spec(spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2))
