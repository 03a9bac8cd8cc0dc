"""Trains on the server's experience, and sends the policy back, until it plays well enough."""

import replay_tf.reverb; replay_tf.reverb.install()  # fmt: skip

import tempfile

import common
import numpy as np
from tf_agents.environments.batched_py_environment import BatchedPyEnvironment
from tf_agents.experimental.distributed import ReverbVariableContainer
from tf_agents.policies.greedy_policy import GreedyPolicy
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers import ReverbReplayBuffer
from tf_agents.train import Learner

UPDATES_PER_PUSH, UPDATES_PER_EVALUATION = 50, 1_000
EVALUATION_EPISODES = 20


def mean_return(choose_actions):
    """Plays several episodes side by side. Pendulum's all have the same length."""
    environments = [common.make_environment() for _ in range(EVALUATION_EPISODES)]
    batch = BatchedPyEnvironment(environments, multithreading=False)
    time_step, total = batch.reset(), 0.0
    while not time_step.is_last().all():
        time_step = batch.step(choose_actions(time_step))
        total += time_step.reward.mean()
    return total


def random_actions(time_step):
    return np.random.uniform(-2, 2, (EVALUATION_EPISODES, 1)).astype(np.float32)


agent = common.make_agent()
policy = PyTFEagerPolicy(GreedyPolicy(agent.policy), use_tf_function=True, batch_time_steps=False)
variables = common.shared_variables(agent)
container = ReverbVariableContainer(common.ADDRESS, [common.VARIABLES_TABLE])
container.push(variables, common.VARIABLES_TABLE)
replay = ReverbReplayBuffer(
    agent.collect_data_spec,
    common.EXPERIENCE_TABLE,
    sequence_length=2,
    server_address=common.ADDRESS,
)
print(f"random policy: return {mean_return(random_actions):.0f}", flush=True)

with tempfile.TemporaryDirectory() as root_dir:
    learner = Learner(
        root_dir,
        agent.train_step_counter,
        agent,
        experience_dataset_fn=lambda: replay.as_dataset(common.BATCH_SIZE, num_steps=2).prefetch(3),
        summary_interval=0,
    )
    is_done = False
    while not is_done:
        loss = learner.run(iterations=UPDATES_PER_PUSH).loss
        container.push(variables, common.VARIABLES_TABLE)
        updates = learner.train_step_numpy
        is_done = updates >= common.FLAGS.max_updates
        if is_done or updates % UPDATES_PER_EVALUATION == 0:
            score = mean_return(lambda time_step: policy.action(time_step).action)
            steps = replay.num_frames()
            print(
                f"{updates} updates, {steps} steps: loss {loss:.2f}, return {score:.0f}", flush=True
            )
            is_done = is_done or score >= common.FLAGS.target_return
