"""A recurrent DQN in the style of R2D2: stored state, burn-in, and fresher state written back."""

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import replay_tf

GAMMA, UNITS, BURN_IN = 0.99, 32, 4


def without_speeds(observation):
    return observation[::2]


class Network(keras.Model):
    def __init__(self):
        super().__init__()
        self.cell, self.head = keras.layers.GRUCell(UNITS), keras.layers.Dense(2)

    def call(self, observation, state):
        state, _ = self.cell(observation, [state])
        return self.head(state), state

    def unroll(self, steps, mask):
        """For each step: its actions' values, and the state that it was met with."""
        state, values, states = steps.policy_info["state"][:, 0], [], []
        for time in range(mask.shape[1]):
            state = tf.stop_gradient(state) if time == BURN_IN else state
            value, following = self(steps.observation[:, time], state)
            values.append(value)
            states.append(state)
            state = tf.where(mask[:, time, None], following, state)  # Padding leaves it alone.
        return tf.stack(values, 1)[:, BURN_IN:], tf.stack(states, 1)


environment, random = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
spec = replay_tf.gymnasium_spec(
    environment.observation_space, environment.action_space, without_speeds
)
spec = spec._replace(policy_info={"state": tf.TensorSpec([UNITS])})
buffer = replay_tf.ReplayBuffer(spec, 100_000, sampler=replay_tf.Prioritized())
writer = replay_tf.GymnasiumWriter(buffer, preprocess_observation=without_speeds)
batches = iter(buffer.as_dataset(32, replay_tf.Sequence(9, burn_in=BURN_IN, stride=4)))

network, target, optimizer = Network(), Network(), keras.optimizers.Adam(1e-3)
for one in (network, target):
    one(tf.zeros([1, 2]), blank := tf.zeros([1, UNITS]))
act = tf.function(network)


@tf.function
def train():
    (steps, mask, keys), info = next(batches)
    action, reward, discount = (
        x[:, BURN_IN:-1] for x in (steps.action, steps.reward, steps.discount)
    )
    has_next = tf.cast(mask[:, BURN_IN + 1 :], tf.float32)
    bootstrap = tf.reduce_max(target.unroll(steps, mask)[0][:, 1:], 2)
    with tf.GradientTape() as tape:
        values, states = network.unroll(steps, mask)
        chosen = tf.gather(values[:, :-1], action, batch_dims=2)
        errors = has_next * (reward + GAMMA * discount * bootstrap - chosen)
        loss = tf.reduce_mean(info.weights[:, None] * errors**2)
    weights = network.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    buffer.update_priorities(info.keys, tf.reduce_max(abs(errors), 1))
    buffer.update(keys[:, BURN_IN:], {"policy_info/state": states[:, BURN_IN:]})
    return loss


observation, state = writer.reset(environment.reset(seed=0)[0]), blank
for step in range(600):
    values, following = act(observation[None], state)
    action = random.integers(2) if random.random() < 0.2 else np.argmax(values)
    observation, reward, terminated, truncated, _ = environment.step(action)
    outcome = reward, observation, terminated, truncated
    observation, state = writer.step(action, *outcome, policy_info={"state": state[0]}), following
    if terminated or truncated:
        observation, state = writer.reset(environment.reset()[0]), blank
    if step % 100 == 0:
        target.set_weights(network.get_weights())
    if step > 100:
        loss = train()
print(f"loss {loss:.3f}, {buffer}")
