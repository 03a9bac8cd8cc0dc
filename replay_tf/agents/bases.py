"""The TF-Agents class that the drop-ins extend. Type checkers read `bases.pyi` in place of this."""

from tf_agents.replay_buffers.replay_buffer import ReplayBuffer as ReplayBuffer
