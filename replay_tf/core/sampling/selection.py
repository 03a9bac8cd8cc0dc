"""Re-exports what `samples.py` defines."""

from replay_tf.core.sampling.samples import Selection as Selection
