"""DQN from the pixels of a vector environment, with random shifts as in DrQ."""

import ale_py
import gymnasium
import keras
import numpy as np
import tensorflow as tf

import replay_tf

GAMMA, ENVIRONMENTS, SHIFT = 0.99, 4, 4


def shrink(screen):
    return screen[34:194:2, ::2]


def shifted(images):
    """Moves each stack by up to SHIFT pixels each way."""
    padded = tf.pad(images, [[0, 0], [SHIFT, SHIFT], [SHIFT, SHIFT], [0, 0]], "SYMMETRIC")
    return tf.map_fn(lambda image: tf.image.random_crop(image, images.shape[1:]), padded)


def augmented(transitions, info):
    before, acted, after = transitions
    before, after = (one._replace(observation=shifted(one.observation)) for one in (before, after))
    return (before, acted, after), info


gymnasium.register_envs(ale_py)
envs = gymnasium.make_vec("ALE/Breakout-v5", ENVIRONMENTS, "sync", obs_type="grayscale")
spec = replay_tf.gymnasium_spec(envs.single_observation_space, envs.single_action_space, shrink)
buffer = replay_tf.ReplayBuffer(spec, 100_000, num_streams=ENVIRONMENTS, history=4)
writer = replay_tf.VectorWriter(
    buffer, envs, preprocess_observation=shrink, preprocess_reward=np.sign
)
batches = iter(buffer.as_dataset(32, replay_tf.NStep(3, GAMMA)).map(augmented))

network = keras.Sequential(
    [
        keras.Input([80, 80, 4]),
        keras.layers.Rescaling(1 / 255),
        keras.layers.Conv2D(16, 8, 4, activation="relu"),
        keras.layers.Conv2D(32, 4, 2, activation="relu"),
        keras.layers.Flatten(),
        keras.layers.Dense(int(envs.single_action_space.n)),
    ]
)
target, optimizer = keras.models.clone_model(network), keras.optimizers.Adam(1e-4)
best_actions = tf.function(lambda stacks: tf.argmax(network(stacks), 1))


@tf.function
def train():
    (before, acted, after), _ = next(batches)
    bootstrap = tf.reduce_max(target(after.observation), 1)
    with tf.GradientTape() as tape:
        values = tf.gather(network(before.observation), acted.action, batch_dims=1)
        loss = tf.reduce_mean((after.reward + GAMMA * after.discount * bootstrap - values) ** 2)
    weights = network.trainable_variables
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    return loss


stacks = writer.reset(envs.reset(seed=0)[0])
for step in range(300):
    explores = np.random.random(ENVIRONMENTS) < max(1 - step / 1000, 0.1)
    actions = np.where(explores, envs.action_space.sample(), best_actions(stacks))
    screens, rewards, terminated, truncated, infos = envs.step(actions)
    stacks = writer.step(actions, rewards, screens, terminated, truncated, infos)
    if step % 100 == 0:
        target.set_weights(network.get_weights())
    if step > 100 and step % 4 == 0:
        loss = train()
print(f"loss {loss:.3f}, {buffer}")
