"""TF-Agents' SAC on Pendulum. Only the line that makes the buffer is replay_tf's."""

import tensorflow as tf
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.sac_agent import SacAgent
from tf_agents.drivers.dynamic_step_driver import DynamicStepDriver
from tf_agents.environments import suite_gym, tf_py_environment
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.utils import common

import replay_tf

environment = tf_py_environment.TFPyEnvironment(suite_gym.load("Pendulum-v1"))
specs = environment.observation_spec(), environment.action_spec()
agent = SacAgent(
    environment.time_step_spec(),
    environment.action_spec(),
    CriticNetwork(specs, joint_fc_layer_params=[64]),
    ActorDistributionNetwork(*specs, fc_layer_params=[64]),
    *(tf.keras.optimizers.Adam(3e-4) for _ in ("actor", "critic", "alpha")),
)
agent.initialize()

# Was: TFUniformReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=100_000)
buffer = replay_tf.TFHashedReplayBuffer(agent.collect_data_spec, batch_size=1, max_length=100_000)

driver = DynamicStepDriver(environment, agent.collect_policy, [buffer.add_batch], num_steps=4)
collect, train = common.function(driver.run), common.function(agent.train)
windows = buffer.as_dataset(sample_batch_size=64, num_steps=2).unbatch()
within_episodes = windows.filter(lambda window, _: ~window.is_boundary()[0])
batches = iter(within_episodes.batch(64).prefetch(3))
for _ in range(100):
    collect()
    experience, _ = next(batches)
    loss = train(experience).loss
print(f"loss {loss:.3f}, {buffer}")
