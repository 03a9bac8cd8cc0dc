"""Prioritized n-step C51, the core of Rainbow, on TF-Agents' `Learner`."""

import tempfile

import tensorflow as tf
from tf_agents.agents.categorical_dqn.categorical_dqn_agent import CategoricalDqnAgent
from tf_agents.agents.dqn.dqn_agent import DqnLossInfo
from tf_agents.agents.tf_agent import LossInfo
from tf_agents.environments import suite_gym
from tf_agents.networks.categorical_q_network import CategoricalQNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.train import actor, learner
from tf_agents.train.utils import spec_utils, train_utils

import replay_tf

GAMMA = 0.99


class WeightedC51(CategoricalDqnAgent):
    """TF-Agents' own loss drops the weights, reports nothing by item, and takes no `Transition`."""

    def _loss(self, experience, weights=None, training=False, **_):
        before, acted, after = experience
        atoms = self._support
        rewards, discounts = after.reward, GAMMA * after.discount
        moved = tf.clip_by_value(rewards[:, None] + discounts[:, None] * atoms, atoms[0], atoms[-1])
        # Each moved atom's chance goes to the two atoms beside it.
        nearness = tf.nn.relu(1 - abs(moved[:, None] - atoms[:, None]) / (atoms[1] - atoms[0]))
        wanted = tf.stop_gradient(tf.linalg.matvec(nearness, self._next_q_distribution(after)))
        logits, _ = self._q_network(before.observation, training=training)
        chosen = tf.gather(logits, acted.action, batch_dims=1)
        losses = tf.nn.softmax_cross_entropy_with_logits(wanted, chosen)
        loss = tf.nn.compute_average_loss(losses, sample_weight=weights)
        return LossInfo(loss, DqnLossInfo(td_loss=losses, td_error=()))


environment = suite_gym.load("CartPole-v1")
observation_spec, action_spec, time_step_spec = spec_utils.get_tensor_specs(environment)
updates = train_utils.create_train_step()
agent = WeightedC51(
    time_step_spec,
    action_spec,
    CategoricalQNetwork(observation_spec, action_spec, fc_layer_params=[64]),
    tf.keras.optimizers.Adam(1e-3),
    min_q_value=0,
    max_q_value=100,
    gamma=GAMMA,
    target_update_period=50,
    train_step_counter=updates,
)

buffer = replay_tf.ReplayBuffer(
    agent.collect_data_spec, 100_000, sampler=replay_tf.Prioritized(0.5)
)
view = replay_tf.NStep(3, GAMMA)
replay_arguments = replay_tf.learner_arguments(
    buffer, 64, view, priority_fn=lambda items, loss_info: loss_info.extra.td_loss
)

policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
observers = [replay_tf.Observer(buffer)]
player = actor.Actor(environment, policy, updates, steps_per_run=8, observers=observers)
with tempfile.TemporaryDirectory() as root_dir:
    trainer = learner.Learner(root_dir, updates, agent, summary_interval=0, **replay_arguments)
    for _ in range(100):
        player.run()
        loss = trainer.run(iterations=2).loss
print(f"loss {loss:.3f}, {buffer}")
