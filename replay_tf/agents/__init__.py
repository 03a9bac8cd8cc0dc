"""Everything that needs TF-Agents. Importing this package says what to do where it is missing."""

from replay_tf.agents.loading import import_tf_agents

import_tf_agents()
