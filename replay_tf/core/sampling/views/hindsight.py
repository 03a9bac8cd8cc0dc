"""Transitions whose goals are swapped for ones that were achieved."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.jit.decorators import inline_subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import address_of, copy_bytes, prefetch
from replay_tf.core.sampling.generators import Random, uniform
from replay_tf.core.sampling.rings import Cache, CacheKey, cell_of
from replay_tf.core.sampling.samples import Samples, Selection
from replay_tf.core.sampling.views.base import Lookup, Rules, View
from replay_tf.core.sampling.views.n_step import NStep, transition_outputs
from replay_tf.core.spec.arrays import ArraySpec, as_values, cast_to
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.row_format import MOVE
from replay_tf.core.spec.trajectories import TimeStep, Transition
from replay_tf.core.spec.types import NestedArray, Steps
from replay_tf.core.steps.blocks import Rows, row_at
from replay_tf.core.steps.keys import stream_and_position
from replay_tf.core.steps.rows import (
    BEGINS,
    BLANK,
    IS_BOUNDARY,
    LAST,
    flags_at,
    frame_ids,
    has_successor,
    is_terminal,
)

_STRATEGIES = "future", "final", "episode"
_FUTURE, _FINAL, _EPISODE = range(3)
_GOALS = "achieved_goal", "desired_goal"


@dataclasses.dataclass(frozen=True)
class Hindsight(View[Transition]):
    """A view for hindsight experience replay, which swaps goals for ones that were achieved.

    It gives transitions of finished episodes, as `NStep(1, 1.0)` does. The `observation` must hold
    an `achieved_goal` and a `desired_goal`, alike in shape, dtype and `frames=`. In `share` of each
    batch, the desired goal of both observations becomes the one that was achieved after an action
    of the same episode. Nothing stored changes, and `get` draws its goals at random too.

    The other items are as they were stored. So is a terminal step just before a cut, whose next
    observation is unknown. With `history`, the goal fills its stack but for the padding.

    Your functions run in Python, batch by batch. On Ray that is in the learner's process, and
    `share` holds on average, not for each batch.

    Args:
        reward_fn: It gives the relabelled items' rewards, as `reward_fn(next_achieved_goals, goals,
            info)`, and gets NumPy arrays of the whole batch. `info` is the steps' `policy_info` if
            that is a dict, and otherwise empty. With `history`, it gets single frames.
        terminated_fn: It is called in the same way, and says which relabelled items end in a
            terminal state. Those get a discount of 0 and a LAST next step, and the others get 1 in
            place of a discount of 0, so that a LAST step reads as a truncation. It decides alone,
            so it must also report the ends that do not depend on the goal, such as a fall; store
            what it needs for those in `policy_info`. Without it, all discounts stay.
        strategy: Which action achieved the goal: this or a later one ("future"), the last
            ("final"), or any that is stored ("episode").
        share: The part of each batch that is relabelled, from 0 to 1.

    Raises:
        InvalidArgumentError: An argument is out of range. At sampling: the spec lacks the goals or
            what `NStep` needs, or a function's result does not fit the batch.

    Example:
        >>> number = replay_tf.ArraySpec((), np.int32)
        >>> goals = {"achieved_goal": [0, 1, 2], "desired_goal": [9, 9, 9]}
        >>> steps = {"step_type": [0, 1, 2], "action": [0, 0, 0]}
        >>> steps |= {"reward": [0, 0, 0], "discount": [1, 1, 1]}
        >>> spec = {**dict.fromkeys(steps, number), "observation": dict.fromkeys(goals, number)}
        >>> buffer = replay_tf.ReplayBuffer(spec, 100)
        >>> keys = buffer.extend({**steps, "observation": goals})
        >>> def reward_fn(achieved, desired, info):
        ...     return (achieved == desired).astype(np.float32)
        >>> view = replay_tf.Hindsight(reward_fn, strategy="final", share=1.0)
        >>> after = buffer.get(keys[:2], view)[0].next_time_step
        >>> after.observation["desired_goal"].tolist(), after.reward.tolist()
        ([2, 2], [0.0, 1.0])
    """

    reward_fn: Callable[[Steps, Steps, dict], NestedArray] = dataclasses.field(hash=False)
    _: dataclasses.KW_ONLY
    terminated_fn: Callable[[Steps, Steps, dict], ArrayLike] | None = dataclasses.field(
        default=None, hash=False
    )
    strategy: str = "future"
    share: float = 0.8

    is_start = staticmethod(NStep.is_start)
    copy_rows = staticmethod(NStep.copy_rows)

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise InvalidArgumentError(
                f"Hindsight's reward_fn must be a function; got {self.reward_fn!r}"
            )
        if not (self.terminated_fn is None or callable(self.terminated_fn)):
            raise InvalidArgumentError(
                f"Hindsight's terminated_fn must be a function; got {self.terminated_fn!r}"
            )
        self._check_choice("strategy", _STRATEGIES)
        self._check_fraction("share")

    def rules(self) -> Rules:
        return Rules(2, "a finished episode", within_episode=True)

    def outputs(self, layout: Layout) -> Transition:
        return transition_outputs(layout, 1.0, "Hindsight")

    def lookup(self, layout: Layout) -> Lookup:
        """Returns the lookup that gives some of the samples new goals."""
        setting = _Relabelling(
            moves=layout.moves(layout, _goal_pairs(layout)),
            has_history=bool(layout.history),
            strategy=_STRATEGIES.index(self.strategy),
            share=self.share,
        )
        return Lookup(_relabel, _RELABELLING.pack(setting), 1, CacheKey("episodes", 1))

    def for_drawing(self) -> Hindsight:
        """Returns the view without the user's functions, which may not be picklable."""
        return Hindsight(_never_called, strategy=self.strategy, share=self.share)

    def complete(self, layout: Layout, items: Transition, selection: Selection) -> None:
        """Gives the relabelled items the rewards and the ends that the user's functions say."""
        is_relabelled = selection.looked_up[:, 0] >= 0
        if not np.count_nonzero(is_relabelled):
            return
        after = items.next_time_step
        flatten = layout.nest.children["reward"].flatten
        result = self.reward_fn(*_arguments(layout, items))
        with _checking_result_of("reward_fn"):
            for rewards, new in zip(flatten(after.reward), flatten(result)):
                # Transposed, the batch axis is the last, which the mask broadcasts along.
                np.copyto(rewards.T, _cast_like("reward", rewards, new).T, where=is_relabelled)
        if self.terminated_fn is not None:
            ends = self.terminated_fn(*_arguments(layout, items))
            with _checking_result_of("terminated_fn"):
                terminated = _cast_like("terminated", is_relabelled, ends)
            _set_ends(layout, after, is_relabelled & terminated, is_relabelled & ~terminated)


def _never_called(achieved: Steps, desired: Steps, info: dict) -> NoReturn:
    raise NotImplementedError("this view only draws samples")


def _arguments(layout: Layout, items: Transition) -> tuple[Steps, Steps, dict]:
    """Returns the next achieved goals, the goals and the info, as copies that a user may change."""
    observed = layout.nest.children["observation"]
    arrays = dict(zip(observed.paths(), observed.flatten(items.next_time_step.observation)))
    newest: tuple = (..., -1) if layout.history else (...,)
    achieved, desired = (
        nest.pack(arrays[path][newest].copy() for path in nest.paths())
        for nest in (observed.children[name] for name in _GOALS)
    )
    info = items.action_step.info
    return achieved, desired, copy.deepcopy(info) if isinstance(info, dict) else {}


def _set_ends(layout: Layout, after: TimeStep, ends: np.ndarray, goes_on: np.ndarray) -> None:
    """Sets which items terminate. One that no longer does keeps its LAST step, as a truncation."""
    for discounts in layout.nest.children["discount"].flatten(after.discount):
        np.copyto(discounts.T, 1, where=goes_on & (discounts.T == 0))
        discounts[ends] = 0
    for step_types in layout.nest.children["step_type"].flatten(after.step_type):
        step_types[ends] = LAST


@contextlib.contextmanager
def _checking_result_of(function: str) -> Iterator[None]:
    try:
        yield
    except InvalidStepError as error:
        raise InvalidArgumentError(f"in what Hindsight's {function} returned, {error}") from None


def _cast_like(name: str, like: np.ndarray, value: ArrayLike) -> np.ndarray:
    """Returns a user's value in the shape and dtype of `like`, by the rules of an add."""
    if type(value) is np.ndarray and (value.shape, value.dtype) == (like.shape, like.dtype):
        return value
    spec = ArraySpec(like.shape, like.dtype)
    array = as_values(name, spec, value)
    if array.shape != like.shape and array.squeeze().shape != like.squeeze().shape:
        raise InvalidStepError(
            f"{name!r} must have shape {like.shape}, for a whole batch; got {array.shape}"
        )
    return cast_to(name, spec, array, False).reshape(like.shape)


def _goal_pairs(layout: Layout) -> list[tuple[Leaf, Leaf]]:
    """Returns each leaf of the achieved goal, with the same leaf of the desired one."""
    observed = layout.nest.children["observation"]
    if not observed.children.keys() >= set(_GOALS):
        raise InvalidArgumentError(
            f"Hindsight needs the field 'observation' to hold {list(_GOALS)}; "
            f"it has {observed.paths()}"
        )
    leaves = {leaf.path: leaf for leaf in layout.leaves}
    achieved, desired = ([leaves[at] for at in observed.children[name].paths()] for name in _GOALS)
    achieved_specs, desired_specs = (
        {leaf.path.replace(name, "goal", 1): (str(leaf.spec), leaf.storage) for leaf in goal}
        for name, goal in zip(_GOALS, (achieved, desired))
    )
    if not achieved or list(achieved_specs.items()) != list(desired_specs.items()):
        raise InvalidArgumentError(
            "Hindsight needs 'achieved_goal' and 'desired_goal' to have the same fields, shapes, "
            f"dtypes and frames=; got {achieved_specs} and {desired_specs}"
        )
    return list(zip(achieved, desired))


class _Relabelling(NamedTuple):
    """The view's settings, as its kernel takes them."""

    moves: np.ndarray  # MOVE: from a row's achieved goal to a row's desired one.
    has_history: bool
    strategy: int
    share: float


_RELABELLING = Struct(_Relabelling(np.zeros(0, MOVE), False, 0, 0.0))
_relabelling_at = _RELABELLING.reader()


def _relabel(rows: Rows, cache: Cache, random: Random, setting: int, samples: Samples) -> None:
    """Gives some samples new goals, and looks up which action achieved each, or else -1."""
    relabelling = _relabelling_at(setting)
    actions = samples.looked_up[:, 0]
    # There are three passes, so that their cache misses overlap. The first chooses the samples.
    wanted = int(relabelling.share * len(actions) + uniform(random))
    for sample, header in enumerate(samples.headers):
        actions[sample] = -1
        if uniform(random) * (len(actions) - sample) < wanted:
            wanted -= 1
            stream, position = stream_and_position(header.key, len(rows.cursors))
            actions[sample] = position
            prefetch(address_of(cache.values) + 8 * cell_of(cache.ring_offsets, stream, position))
            prefetch(address_of(cache.tags) + 8 * cell_of(cache.ring_offsets, stream, position))

    # The second draws an action for each of them.
    for sample, header in enumerate(samples.headers):
        if actions[sample] >= 0:
            stream, position = stream_and_position(header.key, len(rows.cursors))
            if not has_successor(rows, stream, position):  # What it achieved was never stored.
                actions[sample] = -1
                continue
            first, end = _actions_of_episode(rows, cache, stream, position)
            if relabelling.strategy != _EPISODE:
                first = position if relabelling.strategy == _FUTURE else end - 1
            actions[sample] = action = first + int(uniform(random) * (end - first))
            prefetch(address_of(row_at(rows, stream, action)) + rows.row_bytes)

    # The third copies the goal that was achieved after that action.
    for sample, header in enumerate(samples.headers):
        action = int(actions[sample])
        if action >= 0:
            stream, _ = stream_and_position(header.key, len(rows.cursors))
            after = action + 1 if has_successor(rows, stream, action) else action
            for row in samples.rows[sample]:
                _copy_goal(rows, relabelling, row_at(rows, stream, after), row)


@inline_subroutine
def _actions_of_episode(rows: Rows, cache: Cache, stream: int, position: int) -> tuple[int, int]:
    """Returns the range of positions that the stored actions of a finished episode have."""
    # Each action's cell has the first of them as its value, and their end as its tag.
    cell = cell_of(cache.ring_offsets, stream, position)
    if not cache.values[cell, 0] <= position < cache.tags[cell]:
        first = end = position
        while first > rows.cursors[stream].oldest and not flags_at(rows, stream, first) & BEGINS:
            first -= 1
        while has_successor(rows, stream, end):
            end += 1
        final = row_at(rows, stream, end)
        if not final[0] & IS_BOUNDARY and is_terminal(rows, final):
            end += 1  # A terminal step before a cut is an action too, as in `NStep`.
        for step in range(first, end):
            own = cell_of(cache.ring_offsets, stream, step)
            cache.values[own, 0], cache.tags[own] = first, end
    return max(int(cache.values[cell, 0]), rows.cursors[stream].oldest), int(cache.tags[cell])


@inline_subroutine
def _copy_goal(rows: Rows, relabelling: _Relabelling, source: np.ndarray, row: np.ndarray) -> None:
    """Makes the achieved goal of the row `source` the desired goal of `row`."""
    for move in relabelling.moves:
        if move.is_column:
            copy_bytes(row, move.target, source, move.source, move.length)
            continue
        achieved, desired = frame_ids(rows, source), frame_ids(rows, row)
        for slot in range(move.length):
            if not relabelling.has_history:
                desired[move.target + slot] = achieved[move.source + slot]
            elif desired[move.target + slot] != BLANK:  # It fills the stack, but for the padding.
                desired[move.target + slot] = achieved[move.source + move.length - 1]
