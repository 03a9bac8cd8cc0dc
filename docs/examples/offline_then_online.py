"""DQN on CartPole: first from a recorded dataset alone, then from a mix with its own steps."""

import tempfile

import tensorflow as tf
from tf_agents.agents.dqn.dqn_agent import DqnAgent
from tf_agents.drivers.py_driver import PyDriver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks.q_network import QNetwork
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.policies.random_py_policy import RandomPyPolicy
from tf_agents.utils import common

import replay_tf

environment = suite_gym.load("CartPole-v1")
specs = tf_py_environment.TFPyEnvironment(environment)
network = QNetwork(specs.observation_spec(), specs.action_spec(), fc_layer_params=[64])
optimizer = tf.keras.optimizers.Adam(1e-3)
agent = DqnAgent(specs.time_step_spec(), specs.action_spec(), network, optimizer, gamma=0.99)
agent.initialize()
train = common.function(agent.train)

# A stand-in for your RLDS or Minari dataset: 1,000 random actions.
recorded = replay_tf.ReplayBuffer(agent.collect_data_spec, 2_000)
random_policy = RandomPyPolicy(environment.time_step_spec(), environment.action_spec())
PyDriver(environment, random_policy, [recorded.add_batch], max_steps=1000).run(environment.reset())
with tempfile.TemporaryDirectory() as folder:
    replay_tf.export_dataset(recorded, folder)
    offline = replay_tf.load_dataset(folder)

view = replay_tf.Window(2)
for experience, _ in offline.epochs(64, view, count=2, drop_remainder=True):
    train(experience)
offline_updates = agent.train_step_counter.numpy()

online = replay_tf.ReplayBuffer(offline.data_spec, 100_000)
policy = PyTFEagerPolicy(agent.collect_policy, use_tf_function=True)
driver = PyDriver(environment, policy, [online.add_batch], max_steps=4)
time_step, _ = driver.run(environment.reset())
batches = iter(replay_tf.Mixture([offline, online], [0.5, 0.5]).as_dataset(64, view))
for _ in range(50):
    time_step, _ = driver.run(time_step)
    experience, _ = next(batches)
    loss = train(experience).loss
print(f"loss {loss:.3f}, {online}")
