"""TF-Agents' PPO on Pendulum. Only the line that makes the buffer is replay_tf's."""

import tensorflow as tf
from tf_agents.agents.ppo.ppo_clip_agent import PPOClipAgent
from tf_agents.drivers.dynamic_episode_driver import DynamicEpisodeDriver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.networks.value_network import ValueNetwork
from tf_agents.utils import common

import replay_tf

environment = tf_py_environment.TFPyEnvironment(suite_gym.load("Pendulum-v1"))
observation_spec, action_spec = environment.observation_spec(), environment.action_spec()
agent = PPOClipAgent(
    environment.time_step_spec(),
    action_spec,
    tf.keras.optimizers.Adam(1e-3),
    ActorDistributionNetwork(observation_spec, action_spec, fc_layer_params=[64]),
    ValueNetwork(observation_spec, fc_layer_params=[64]),
    importance_ratio_clipping=0.2,
    num_epochs=2,
)
agent.initialize()

# Was: TFUniformReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=5000)
buffer = replay_tf.TFHashedReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=5000)

driver = DynamicEpisodeDriver(environment, agent.collect_policy, [buffer.add_batch], num_episodes=4)
collect, train = (
    common.function(driver.run),
    common.function(lambda: agent.train(buffer.gather_all())),
)
for _ in range(5):
    buffer.clear()
    collect()
    loss = train().loss
print(f"loss {loss:.3f}, {buffer}")
