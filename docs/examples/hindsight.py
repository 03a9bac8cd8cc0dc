"""Flipping 15 bits to match a goal. DQN learns it with hindsight, and not without."""

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import replay_tf

BITS, ENVIRONMENTS, GAMMA = 15, 32, 0.9


def compute_terminated(achieved, goal, _):
    return (achieved == goal).all(-1)


def compute_reward(achieved, goal, info):
    return compute_terminated(achieved, goal, info) - 1.0


class BitFlipping(gymnasium.Env):
    bits = gymnasium.spaces.MultiBinary(BITS)
    observation_space = gymnasium.spaces.Dict(achieved_goal=bits, desired_goal=bits)
    action_space = gymnasium.spaces.Discrete(BITS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, BITS), dtype=np.int8)
        self.time = 0
        return {"achieved_goal": self.state, "desired_goal": self.goal}, {}

    def step(self, action):
        self.state, self.time = self.state ^ (np.arange(BITS) == action), self.time + 1
        observation = {"achieved_goal": self.state, "desired_goal": self.goal}
        reward = compute_reward(self.state, self.goal, {})
        terminated = compute_terminated(self.state, self.goal, {})
        return observation, reward, terminated, self.time == BITS, {}


def solved_share(view):
    keras.utils.set_random_seed(0)
    envs = gymnasium.vector.SyncVectorEnv([BitFlipping] * ENVIRONMENTS)
    spec = replay_tf.gymnasium_spec(envs.single_observation_space, envs.single_action_space)
    buffer = replay_tf.ReplayBuffer(spec, 100_000, num_streams=ENVIRONMENTS, seed=0)
    writer, batches = replay_tf.VectorWriter(buffer, envs), iter(buffer.as_dataset(128, view))
    hidden, last = keras.layers.Dense(256, activation="relu"), keras.layers.Dense(BITS)
    network = keras.Sequential([keras.Input([2 * BITS]), hidden, last])
    target, optimizer = keras.models.clone_model(network), keras.optimizers.Adam(2e-3)
    optimizer.build(weights := network.trainable_variables)

    def inputs(seen):
        return (
            2 * tf.cast(tf.concat([seen["achieved_goal"], seen["desired_goal"]], 1), "float32") - 1
        )

    @tf.function
    def best_actions(seen):
        return tf.argmax(network(inputs(seen)), 1)

    @tf.function
    def train(updates):
        loss = 0.0
        for _ in tf.range(updates):
            (before, acted, after), _ = next(batches)
            bootstrap = tf.minimum(tf.reduce_max(target(inputs(after.observation)), 1), 0)
            with tf.GradientTape() as tape:
                values = tf.gather(network(inputs(before.observation)), acted.action, batch_dims=1)
                errors = after.reward + GAMMA * after.discount * bootstrap - values
                loss = tf.reduce_mean(errors**2)
            optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        return loss

    def play(epsilon):
        """Plays for an episode's time limit. Returns which environments reached a goal."""
        seen, is_solved = writer.reset(envs.reset(seed=np.random.randint(1 << 30))[0]), False
        for _ in range(BITS):
            guesses = np.random.randint(BITS, size=ENVIRONMENTS)
            actions = np.where(
                np.random.random(ENVIRONMENTS) < epsilon, guesses, best_actions(seen)
            )
            observations, rewards, terminated, truncated, infos = envs.step(actions)
            seen = writer.step(actions, rewards, observations, terminated, truncated, infos)
            is_solved |= terminated
        return is_solved

    for _ in range(100):
        play(epsilon=0.2)
        target.set_weights(network.get_weights())
        loss = train(40)
    print(f"loss {loss:.3f}, {buffer}")
    return np.mean([play(epsilon=0) for _ in range(16)])


with_it = solved_share(replay_tf.Hindsight(compute_reward, terminated_fn=compute_terminated))
without_it = solved_share(replay_tf.NStep(1, 1.0))
print(f"solved {with_it:.1%} with hindsight, and {without_it:.1%} without")
