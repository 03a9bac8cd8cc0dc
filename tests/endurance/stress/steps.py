"""The steps that the stress suite adds, and what a sample of them must hold."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

import replay_tf
from replay_tf import Trajectory
from replay_tf.benchmarks.recordings import FIRST, LAST, MID

EPISODE_STEPS = 25
_N_STEPS = 3
VIEWS = [
    replay_tf.Step(),
    replay_tf.Window(3),
    replay_tf.NStep(_N_STEPS, 0.5),
    replay_tf.MonteCarlo(0.5),
    replay_tf.MonteCarlo(1),
    replay_tf.Episode(4),
    replay_tf.Sequence(3, burn_in=1),
]
_STEP_TYPES = np.array([FIRST, *[MID] * (EPISODE_STEPS - 2), LAST, FIRST], np.int32)


class Verdict(NamedTuple):
    """How many steps were checked, and how many of them were wrong."""

    checked: int
    wrong: int


class Steps:
    """Steps whose number decides everything in them, until an update replaces their image.

    The update then writes which screen it chose as the step's `replacement`, which is 0 before.
    A restore can cut an episode short, so every discount is 0: a return is then known all the same.
    """

    def __init__(self, screens: np.ndarray) -> None:
        self._screens = screens
        whole, real = replay_tf.ArraySpec((), np.int32), replay_tf.ArraySpec((), np.float32)
        image = replay_tf.ArraySpec(screens.shape[1:], np.uint8)
        observation = {"image": image, "number": whole, "replacement": whole}
        self.spec = Trajectory(whole, observation, whole, (), whole, real, real)

    def numbered(self, numbers: np.ndarray | int, replacements: np.ndarray | int = 0) -> Trajectory:
        numbers = np.asarray(numbers, np.int32)
        replacements = np.full(numbers.shape, replacements, np.int32)
        screens = np.where(replacements == 0, numbers, replacements) % len(self._screens)
        seen = {"image": self._screens[screens], "number": numbers, "replacement": replacements}
        times = numbers % EPISODE_STEPS
        reward = np.float32(numbers % 1009)
        discount = np.zeros_like(reward)
        return Trajectory(
            _STEP_TYPES[times], seen, numbers, (), _STEP_TYPES[times + 1], reward, discount
        )

    def new_images(self, count: int, random: np.random.Generator) -> dict[str, np.ndarray]:
        """Returns the values for an `update` of that many keys."""
        chosen = random.integers(1, len(self._screens), count, np.int32)
        return {"observation/image": self._screens[chosen], "observation/replacement": chosen}

    def check(self, items: tuple) -> Verdict:
        """Compares every leaf of a batch's items, of any of VIEWS, with what was added."""
        items = tf.nest.map_structure(np.asarray, items)
        if isinstance(items, replay_tf.Transition):
            wrong = self._wrong_transitions(items)
        elif isinstance(items, replay_tf.MonteCarloBatch):
            wrong = self._wrong_returns(items)
        elif isinstance(items, replay_tf.EpisodeBatch | replay_tf.SequenceBatch):
            wrong = self._wrong_padded_steps(items)
        else:
            steps = Trajectory(*items)
            wrong = _differs(steps, self._like(steps.observation), steps.action.shape)
        return Verdict(wrong.size, int(wrong.sum()))

    def _like(self, observation: dict[str, np.ndarray]) -> Trajectory:
        """Returns the steps that these observations claim to belong to."""
        replacements = observation["replacement"].clip(0, len(self._screens) - 1)
        return self.numbered(observation["number"], replacements)

    def _wrong_transitions(self, items: replay_tf.Transition) -> np.ndarray:
        now, action_step, following = items
        first, last = self._like(now.observation), self._like(following.observation)
        # A terminal step before a cut stands in for its own boundary step.
        last_type = np.where(following.step_type == LAST, LAST, last.step_type)
        got = [now.step_type, now.observation, action_step.action, *following]
        right = [first.step_type, first.observation, first.action]
        right += [last_type, first.reward, first.discount, last.observation]
        wrong = _differs(got, right, first.action.shape)
        wrong |= ~np.isnan(now.reward) | ~np.isnan(now.discount)
        return wrong | (last.action < first.action) | (last.action > first.action + _N_STEPS)

    def _wrong_returns(self, items: replay_tf.MonteCarloBatch) -> np.ndarray:
        steps = items.trajectory
        right = self._like(steps.observation)
        numbers = steps.action
        # A terminal step before a cut stands in for its own boundary step.
        right.step_type[numbers[:, 1] == numbers[:, 0], 1] = LAST
        wrong = _differs(steps, right, numbers.shape)
        wrong[:, 0] |= (items.returns != right.reward[:, 0]) | items.truncated
        wrong[:, 1] |= ~np.isin(numbers[:, 1] - numbers[:, 0], (0, 1))
        return wrong

    def _wrong_padded_steps(
        self, items: replay_tf.EpisodeBatch | replay_tf.SequenceBatch
    ) -> np.ndarray:
        steps, mask = items.trajectory, items.mask
        right = self._like(steps.observation)
        right = tf.nest.map_structure(np.copy, right)
        for leaf in tf.nest.flatten(right):
            leaf[~mask] = 0
        right.step_type[~mask] = LAST
        wrong = _differs(steps, right, mask.shape)
        wrong[:, 1:] |= mask[:, 1:] & mask[:, :-1] & (np.diff(steps.action) != 1)
        if isinstance(items, replay_tf.SequenceBatch):
            wrong |= np.where(mask, items.keys < 0, items.keys != -1)
        return wrong


def _differs(got: tuple | list, right: tuple | list, outer_shape: tuple[int, ...]) -> np.ndarray:
    """Returns, for each step, whether any value of any leaf differs."""
    wrong = np.zeros(outer_shape, bool)
    for mine, theirs in zip(tf.nest.flatten(got), tf.nest.flatten(right), strict=True):
        wrong |= (mine != theirs).any(axis=tuple(range(len(outer_shape), mine.ndim)))
    return wrong
