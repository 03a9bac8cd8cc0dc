"""The Q-network, and the epsilon-greedy policy that acts on it."""

from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from tf_agents.networks import network
from tf_agents.specs import BoundedTensorSpec

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.training.settings import Network


class QNetwork(network.Network):
    """A Q-network that standardises and convolves images. Other inputs skip to its dense layers."""

    def __init__(
        self, spec: tf.TensorSpec, actions: int, settings: Network, name: str = "QNetwork"
    ) -> None:
        super().__init__(input_tensor_spec=spec, state_spec=(), name=name)
        layers = tf.keras.layers
        self._is_image = len(spec.shape) == 3
        self._is_dueling = settings.dueling
        convolutions = settings.convolutions if self._is_image else ()
        side = min(spec.shape[:2]) if self._is_image else 0
        for _, size, stride in convolutions:
            if size > side:
                raise InvalidArgumentError(f"network.convolutions are too large for {spec.shape}")
            side = (side - size) // stride + 1
        self._stack = [
            *(layers.Conv2D(*layer, activation="relu") for layer in convolutions),
            layers.Flatten(),
            *(layers.Dense(units, activation="relu") for units in settings.dense),
            # A dueling network has one more output, the first, for the value of the state.
            layers.Dense(actions + 1 if settings.dueling else actions),
        ]

    def call(
        self,
        observation: tf.Tensor,
        step_type: tf.Tensor | None = None,
        network_state: Any = (),
        training: bool = False,
    ) -> tuple[tf.Tensor, Any]:
        values = tf.cast(observation, tf.float32)
        if self._is_image:
            # A sample of the pixels gives the mean and the spread at a fraction of the cost.
            mean, variance = tf.nn.moments(values[:, ::4, ::4], [1, 2, 3], keepdims=True)
            values = (values - mean) * tf.math.rsqrt(variance + 100.0)
        for layer in self._stack:
            values = layer(values)
        if self._is_dueling:
            advantages = values[:, 1:]
            values = values[:, :1] + advantages - tf.reduce_mean(advantages, 1, keepdims=True)
        return values, network_state


def make_network(environment: gymnasium.Env, settings: Network) -> QNetwork:
    space = environment.observation_space
    spec = tf.TensorSpec(space.shape, space.dtype)
    if spec.dtype == tf.uint8:
        # TF-Agents adds 1 to a scalar maximum to draw an input, and under NumPy 2 255 wraps to 0.
        spec = BoundedTensorSpec(spec.shape, spec.dtype, 0, [255])
    q_network = QNetwork(spec, int(environment.action_space.n), settings)
    q_network.create_variables()
    return q_network


class EpsilonGreedy:
    """A policy that takes a random action with the chance `epsilon`, and otherwise the best."""

    def __init__(self, q_network: QNetwork, actions: int, seed: int, epsilon: float = 1.0) -> None:
        self.epsilon = epsilon
        self._actions = actions
        self._random = np.random.default_rng(seed)
        self._best = tf.function(
            lambda observation: tf.argmax(q_network(observation[None])[0][0]), autograph=False
        ).get_concrete_function(q_network.input_tensor_spec)

    def __call__(self, observation: np.ndarray) -> int:
        if self._random.random() < self.epsilon:
            return int(self._random.integers(self._actions))
        return int(self._best(tf.constant(observation)))
