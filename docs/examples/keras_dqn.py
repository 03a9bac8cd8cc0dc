"""DQN on Gymnasium with Keras alone: no TF-Agents."""

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import replay_tf

GAMMA = 0.99

environment, random = gymnasium.make("CartPole-v1"), np.random.default_rng(0)
spec = replay_tf.gymnasium_spec(environment.observation_space, environment.action_space)
buffer = replay_tf.ReplayBuffer(spec, 100_000, sampler=replay_tf.Prioritized())
writer = replay_tf.GymnasiumWriter(buffer)
batches = iter(buffer.as_dataset(64, replay_tf.NStep(3, GAMMA)))

layers = [keras.Input([4]), keras.layers.Dense(64, activation="relu"), keras.layers.Dense(2)]
network, optimizer = keras.Sequential(layers), keras.optimizers.Adam(1e-3)
target = keras.models.clone_model(network)
best_action = tf.function(lambda observation: tf.argmax(network(observation[None])[0]))


@tf.function
def train():
    (before, acted, after), info = next(batches)
    bootstrap = tf.reduce_max(target(after.observation), axis=1)
    with tf.GradientTape() as tape:
        values = tf.gather(network(before.observation), acted.action, batch_dims=1)
        errors = after.reward + GAMMA * after.discount * bootstrap - values
        loss = tf.reduce_mean(info.weights * errors**2)
    weights = network.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    buffer.update_priorities(info.keys, abs(errors))
    return loss


observation = writer.reset(environment.reset(seed=0)[0])
for step in range(1000):
    action = random.integers(2) if random.random() < 0.2 else int(best_action(observation))
    observation, reward, terminated, truncated, _ = environment.step(action)
    observation = writer.step(action, reward, observation, terminated, truncated)
    if terminated or truncated:
        observation = writer.reset(environment.reset()[0])
    if step % 100 == 0:
        target.set_weights(network.get_weights())
    if step > 100:
        loss = train()
print(f"loss {loss:.3f}, {buffer}")
