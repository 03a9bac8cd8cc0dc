"""Serves one table of experience, and one that holds the learner's newest variables."""

import replay_tf.reverb; replay_tf.reverb.install()  # fmt: skip

import common
import reverb
import tensorflow as tf
from tf_agents.specs import tensor_spec

agent = common.make_agent()
experience = reverb.Table(
    common.EXPERIENCE_TABLE,
    sampler=reverb.selectors.Uniform(),
    remover=reverb.selectors.Fifo(),
    max_size=100_000,
    # Whichever side is ahead waits, so that there is one update for every two steps.
    rate_limiter=reverb.rate_limiters.SampleToInsertRatio(
        samples_per_insert=common.BATCH_SIZE / 2,
        min_size_to_sample=500,
        error_buffer=100 * common.BATCH_SIZE,
    ),
    signature=tensor_spec.add_outer_dim(agent.collect_data_spec),
)
variables = reverb.Table(
    common.VARIABLES_TABLE,
    sampler=reverb.selectors.Uniform(),
    remover=reverb.selectors.Fifo(),
    max_size=1,
    rate_limiter=reverb.rate_limiters.MinSize(1),
    signature=tf.nest.map_structure(
        lambda variable: tf.TensorSpec(variable.shape, variable.dtype),
        common.shared_variables(agent),
    ),
)
server = reverb.Server([experience, variables], port=common.FLAGS.port)
server.wait()
