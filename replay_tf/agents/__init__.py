"""The interfaces for TF-Agents. Importing this package says what to do where that is missing."""

from replay_tf.core.tf_agents_import import import_tf_agents

import_tf_agents()
