"""Plays with the learner's newest policy, and writes each pair of steps to the server."""

import replay_tf.reverb; replay_tf.reverb.install()  # fmt: skip

import common
import reverb
from tf_agents.experimental.distributed import ReverbVariableContainer
from tf_agents.policies.py_tf_eager_policy import PyTFEagerPolicy
from tf_agents.replay_buffers import ReverbAddTrajectoryObserver
from tf_agents.train import Actor

agent = common.make_agent()
variables = common.shared_variables(agent)
container = ReverbVariableContainer(common.ADDRESS, [common.VARIABLES_TABLE])
observer = ReverbAddTrajectoryObserver(
    reverb.Client(common.ADDRESS), common.EXPERIENCE_TABLE, sequence_length=2
)
actor = Actor(
    common.make_environment(),
    PyTFEagerPolicy(agent.collect_policy, use_tf_function=True),
    agent.train_step_counter,
    steps_per_run=50,
    observers=[observer],
)
while True:
    container.update(variables, common.VARIABLES_TABLE)  # The first call waits for the learner.
    actor.run()
    observer.flush()  # This waits while the rate limiter holds the steps back.
