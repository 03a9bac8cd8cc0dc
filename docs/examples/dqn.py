"""TF-Agents' DQN on CartPole. Only the line that makes the buffer is replay_tf's."""

import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks.q_network import QNetwork
from tf_agents.utils import common

import replay_tf

environment = tf_py_environment.TFPyEnvironment(suite_gym.load("CartPole-v1"))
network = QNetwork(environment.observation_spec(), environment.action_spec(), fc_layer_params=[64])
optimizer = tf.keras.optimizers.Adam(1e-3)
agent = DqnAgent(environment.time_step_spec(), environment.action_spec(), network, optimizer)
agent.initialize()

# Was: TFUniformReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=100_000)
buffer = replay_tf.TFHashedReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=100_000)

driver = DynamicStepDriver(environment, agent.collect_policy, [buffer.add_batch], num_steps=4)
collect, train = common.function(driver.run), common.function(agent.train)
batches = iter(buffer.as_dataset(sample_batch_size=64, num_steps=2).prefetch(3))
for _ in range(200):
    collect()
    experience, _ = next(batches)
    loss = train(experience).loss
print(f"loss {loss:.3f}, {buffer}")
