"""What the processes share: the flags, the agent, and the variables that the learner sends out."""

import argparse

import tensorflow as tf
from tf_agents.agents.ddpg.critic_network import CriticNetwork
from tf_agents.agents.sac.sac_agent import SacAgent
from tf_agents.agents.sac.tanh_normal_projection_network import TanhNormalProjectionNetwork
from tf_agents.environments import suite_gym
from tf_agents.networks.actor_distribution_network import ActorDistributionNetwork
from tf_agents.train.utils import spec_utils, train_utils

EXPERIENCE_TABLE, VARIABLES_TABLE = "experience", "variables"
BATCH_SIZE = 64

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int, default=8008, help="the server's port")
parser.add_argument("--max_updates", type=int, default=20_000, help="when to stop at the latest")
parser.add_argument("--target_return", type=float, default=-250, help="when to stop sooner")
FLAGS = parser.parse_args()
ADDRESS = f"localhost:{FLAGS.port}"


def make_environment():
    return suite_gym.load("Pendulum-v1")


def make_agent():
    observation_spec, action_spec, time_step_spec = spec_utils.get_tensor_specs(make_environment())
    critic = CriticNetwork(
        (observation_spec, action_spec),
        joint_fc_layer_params=[128, 128],
        kernel_initializer="glorot_uniform",
    )
    actor = ActorDistributionNetwork(
        observation_spec,
        action_spec,
        fc_layer_params=[64, 64],
        continuous_projection_net=TanhNormalProjectionNetwork,
    )
    return SacAgent(
        time_step_spec,
        action_spec,
        critic,
        actor,
        *(tf.keras.optimizers.Adam(2e-3) for _ in ("actor", "critic", "alpha")),
        target_update_tau=0.01,
        gamma=0.98,
        train_step_counter=train_utils.create_train_step(),
    )


def shared_variables(agent):
    return {"policy": agent.collect_policy.variables(), "updates": agent.train_step_counter}
