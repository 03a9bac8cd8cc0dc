"""TF-Agents' `Actor` and `Learner` with prioritized n-step replay, and no Reverb."""

import tempfile

import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DdqnAgent
from tf_agents.environments import suite_gym
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.train import actor, learner
from tf_agents.train.utils import spec_utils, train_utils

import replay_tf

environment = suite_gym.load("CartPole-v1")
observation_spec, action_spec, time_step_spec = spec_utils.get_tensor_specs(environment)
network = QNetwork(observation_spec, action_spec, fc_layer_params=[64])
updates, optimizer = train_utils.create_train_step(), tf.keras.optimizers.Adam(1e-3)
agent = DdqnAgent(
    time_step_spec, action_spec, network, optimizer, gamma=0.99, train_step_counter=updates
)

buffer = replay_tf.ReplayBuffer(agent.collect_data_spec, 100_000, sampler=replay_tf.Prioritized())
observer = replay_tf.Observer(buffer)
replay_arguments = replay_tf.learner_arguments(buffer, 64, replay_tf.NStep(3, gamma=0.99))

policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
player = actor.Actor(environment, policy, updates, steps_per_run=8, observers=[observer])
with tempfile.TemporaryDirectory() as root_dir:
    trainer = learner.Learner(root_dir, updates, agent, summary_interval=0, **replay_arguments)
    for _ in range(100):
        player.run()
        observer.flush()
        loss = trainer.run(iterations=2).loss
observer.close()
print(f"loss {loss:.3f}, {buffer}")
