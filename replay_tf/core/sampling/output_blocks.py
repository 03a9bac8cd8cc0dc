"""Re-exports what other modules define."""

from replay_tf.core.sampling.output_pool import POOL as POOL
from replay_tf.core.sampling.output_pool import SMALLEST_BLOCK as SMALLEST_BLOCK
from replay_tf.core.sampling.output_pool import lent_bytes as lent_bytes
from replay_tf.core.sampling.output_pool import take_block as take_block
