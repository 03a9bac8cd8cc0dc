"""What TF-Agents' recurrent agents make of padded batches."""

import numpy as np
import pytest
import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DdqnAgent, DqnAgent
from tf_agents.agents.reinforce.reinforce_agent import ReinforceAgent
from tf_agents.networks.actor_distribution_rnn_network import ActorDistributionRnnNetwork

from replay_tf import Episode, ReplayBuffer, Sequence, learner_arguments
from tests.agents.parts import SMALL_RNN, dqn, played, step_spec
from tests.helpers import filled


def reinforce():
    like = dqn()
    specs = like.time_step_spec, like.action_spec
    network = ActorDistributionRnnNetwork(
        specs[0].observation, specs[1], lstm_size=(4,), **SMALL_RNN
    )
    # Its normalisation would count the padding.
    return ReinforceAgent(*specs, network, tf.keras.optimizers.Adam(), normalize_returns=False)


def loss_of(agent, steps, **options):
    steps = tf.nest.map_structure(tf.convert_to_tensor, steps)
    if isinstance(agent, ReinforceAgent):  # It has no `loss`.
        agent._optimizer.learning_rate = 0
        return float(agent.train(steps).loss)
    return float(agent.loss(steps, **options).loss)


def trimmed(batch):
    return tf.nest.map_structure(lambda leaf: leaf[:, batch.mask[0]], batch.trajectory)


@pytest.fixture(scope="module", params=[DqnAgent, DdqnAgent])
def agent(request):
    return dqn(request.param, is_recurrent=True)


@pytest.mark.parametrize("view", [Sequence(7), Episode(9, padding="boundary")], ids=str)
def test_padding_adds_nothing_to_a_recurrent_dqn_s_loss(agent, view):
    buffer = filled(ReplayBuffer(step_spec(), 99), played(9))
    assert len(keys := buffer.starts(view)) >= 2
    for key in keys:
        batch, _ = buffer.get([key], view)
        assert not batch.mask.all()
        expected = loss_of(agent, trimmed(batch))
        assert expected > 0 and loss_of(agent, batch.trajectory) == pytest.approx(expected, 1e-5)


def test_nor_to_that_of_reinforce():
    agent, view = reinforce(), Episode(9, padding="boundary")
    batch, _ = filled(ReplayBuffer(step_spec(), 99), played(5)).get([0], view)
    expected = loss_of(agent, trimmed(batch))
    assert expected and loss_of(agent, batch.trajectory) == pytest.approx(expected, 1e-5)


def test_a_padded_burn_in_adds_no_error_and_leaves_the_network_s_state_alone(agent):
    """TF-Agents starts the target network at a batch's second step, so gamma is 0 here."""
    buffer = filled(ReplayBuffer(step_spec(), 99), played(9))
    batch, _ = buffer.get([6], Sequence(5, burn_in=3))
    assert batch.mask[0].tolist() == [False] * 2 + [True] * 5 + [False]
    padded, expected = (loss_of(agent, x, gamma=0.0) for x in (batch.trajectory, trimmed(batch)))
    assert expected > 0 and padded == pytest.approx(expected, 1e-6)


@pytest.mark.parametrize("view", [Sequence(7, stride=9), Episode(9, "boundary")], ids=str)
@pytest.mark.parametrize(("length", "kinds"), [(3, [0, 1, 2, 2]), (4, [0, 1, 1, 1])])
def test_a_learner_never_bootstraps_from_the_padding_after_a_cut(agent, view, length, kinds):
    """The fourth step has a discount of 0, so it needs no next one."""
    buffer = filled(ReplayBuffer(step_spec(), 99), played(5)[:length])
    buffer.cut()
    steps, _ = next(iter(learner_arguments(buffer, 1, view)["experience_dataset_fn"]()))
    np.testing.assert_array_equal(steps.step_type[0, :4], kinds)
    whole = played(5)[: 3 if length == 3 else 5]
    expected = loss_of(agent, tf.nest.map_structure(lambda *leaves: np.stack(leaves)[None], *whole))
    assert loss_of(agent, steps) == pytest.approx(expected, 1e-5)
