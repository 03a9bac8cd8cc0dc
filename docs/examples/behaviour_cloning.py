"""Behaviour cloning with Keras: from the last 2 observations, predict the next 8 actions.

Run it as `python behaviour_cloning.py [DATASET]`. Without a dataset, it records a small one.
A dataset needs at least 3 episodes, since the last fifth of them is kept for validation.
"""

import sys
import tempfile

import keras
import numpy as np
import tensorflow as tf

import replay_tf

HISTORY, CHUNK, BATCH_SIZE, IMAGE_SIZE = 2, 8, 32, (48, 48)


def demonstration(arm, square):
    """Returns 12 steps in which an arm closes in on a square that only its camera sees."""
    images = np.zeros((12, *IMAGE_SIZE, 3), np.uint8)
    images[:, square[0] : square[0] + 8, square[1] : square[1] + 8] = 255
    positions = square + (arm - square) * 0.9 ** np.arange(12)[:, None]
    return {
        "step_type": np.array([0, *[1] * 10, 2]),  # FIRST, MID and LAST.
        "observation": {"image": images, "position": positions},
        "action": 0.1 * (square - positions),
        "reward": np.zeros(12),
        "discount": np.ones(12),
    }


def record_dataset(folder):
    places = np.random.default_rng(0).integers(40, size=(200, 2, 2))
    episodes = [demonstration(arm, square) for arm, square in places]
    spec = tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape[1:], x.dtype), episodes[0])
    buffer = replay_tf.ReplayBuffer(spec, 10_000)
    for episode in episodes:
        buffer.extend(episode)
    replay_tf.export_dataset(buffer, folder)
    return folder


with tempfile.TemporaryDirectory() as folder:
    path = sys.argv[1] if len(sys.argv) > 1 else record_dataset(folder)
    options = {"fields": ["observation", "action"], "resize": IMAGE_SIZE}
    training = replay_tf.load_dataset(path, split="train[:80%]", **options)
    validation = replay_tf.load_dataset(path, split="train[80%:]", **options)


def as_vectors(actions):
    """Joins the leaves of a nest, each `[batch, time, ...]`, into `[batch, time, number]`."""
    leaves = [tf.cast(leaf, tf.float32) for leaf in tf.nest.flatten(actions)]
    shapes = [(-1, leaf.shape[1], leaf.shape[2:].num_elements()) for leaf in leaves]
    return tf.concat([tf.reshape(leaf, shape) for leaf, shape in zip(leaves, shapes)], -1)


# The statistics come from the training split alone. This view decodes no image.
actions_alone = replay_tf.Chunk({"action": [0]})
every_action, _ = training.get(training.starts(actions_alone), actions_alone)
mean, variance = tf.nn.moments(as_vectors(every_action.steps["action"]), axes=[0, 1])
scale = tf.sqrt(variance + 1e-6)


def for_keras(chunks, info):
    """Returns the inputs, the normalised targets, and weights that leave the padding out."""
    observed = tf.nest.flatten(chunks.steps["observation"])
    inputs = tuple(leaf for leaf in observed if leaf.dtype != tf.string)
    targets = (as_vectors(chunks.steps["action"]) - mean) / scale
    mask = tf.cast(chunks.mask["action"], tf.float32)
    return inputs, targets, mask / tf.reduce_mean(mask)


view = replay_tf.Chunk({"observation": range(1 - HISTORY, 1), "action": range(CHUNK)})
batches = training.as_dataset(BATCH_SIZE, view).map(for_keras).prefetch(2)
validation_batches = validation.epochs(BATCH_SIZE, view, shuffle=False).map(for_keras)


def features_of(leaf):
    """Encodes the history of one camera, `[batch, time, height, width, colour]`, or of a vector."""
    if len(leaf.shape) < 5:
        return keras.layers.BatchNormalization(momentum=0.9)(keras.layers.Flatten()(leaf))
    features = keras.layers.Rescaling(1 / 255)(leaf)
    for filters in (8, 16):
        convolution = keras.layers.Conv2D(filters, 4, strides=3, activation="relu")
        features = keras.layers.TimeDistributed(convolution)(features)
    return keras.layers.Flatten()(features)


inputs = [keras.Input(spec.shape[1:]) for spec in batches.element_spec[0]]
hidden = keras.layers.Concatenate()([features_of(leaf) for leaf in inputs])
hidden = keras.layers.Dense(256, activation="relu")(hidden)
outputs = keras.layers.Reshape((CHUNK, len(mean)))(keras.layers.Dense(CHUNK * len(mean))(hidden))
policy = keras.Model(inputs, outputs)  # To act, take `policy(observations) * scale + mean`.
policy.compile("adam", "mse", weighted_metrics=[])
run = policy.fit(
    batches,
    validation_data=validation_batches,
    epochs=5,
    steps_per_epoch=30,
    shuffle=False,  # Each batch is already drawn from all of the steps.
    verbose=2,
)
print(f"validation loss {run.history['val_loss'][-1]:.3f}, {validation}")
