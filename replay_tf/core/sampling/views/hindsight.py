"""Transitions whose goals are swapped for ones that were achieved."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from replay_tf.core.errors import InvalidArgumentError, InvalidStepError
from replay_tf.core.jit.decorators import per_row, subroutine
from replay_tf.core.jit.structs import Struct
from replay_tf.core.jit.vectors import address_of, copy_bytes, prefetch
from replay_tf.core.sampling.generators import Random, uniform
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.sum_tree import Cache, cell_of
from replay_tf.core.sampling.views.base import Lookup, Rules, View
from replay_tf.core.sampling.views.n_step import NStep, transition_outputs
from replay_tf.core.spec.arrays import ArraySpec, as_values, cast_to
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.spec.nests import Nest
from replay_tf.core.spec.row_format import MOVE
from replay_tf.core.spec.trajectories import TimeStep, Transition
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
_GoalFunction = Callable[[Any, Any, dict], Any]


@dataclasses.dataclass(frozen=True)
class Hindsight(View[Transition]):
    """A transition of a finished episode, as `NStep(1, 1.0)` gives it.

    For `share` of a batch, the `desired_goal` becomes the `achieved_goal` after an action of the
    same episode.

    Args:
        reward_fn: It gives the relabelled items' rewards, as `reward_fn(next_achieved_goals, goals,
            info)`, and gets the whole batch. `info` is the steps' `policy_info` if that is a dict,
            and otherwise empty.
        terminated_fn: It is called in the same way, and says which relabelled items end in a
            terminal state. Those get a discount of 0 and a LAST next step, and the others do not
            keep a discount of 0. Without it, all discounts stay.
        strategy: Which action achieved the goal: this or a later one ("future"), the last
            ("final"), or any ("episode").
        share: The part of each batch that is relabelled, from 0 to 1.

    Raises:
        InvalidArgumentError: An argument is out of range or, at sampling, a function's result does
            not fit the batch.
    """

    reward_fn: _GoalFunction = dataclasses.field(hash=False)
    _: dataclasses.KW_ONLY
    terminated_fn: _GoalFunction | None = dataclasses.field(default=None, hash=False)
    strategy: str = "future"
    share: float = 0.8

    is_start, copy_rows = staticmethod(NStep.is_start), staticmethod(NStep.copy_rows)
    is_portable = False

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
        return Rules(2, "a finished episode", by_episodes=True)

    def outputs(self, layout: Layout) -> Any:
        return transition_outputs(layout, 1.0, "Hindsight")

    def lookup(self, layout: Layout) -> Lookup:
        """Finds the position of the action that achieved each sample's new goal, or else -1."""
        moves = layout.moves(layout, _goal_pairs(layout))
        strategy = _STRATEGIES.index(self.strategy)
        setting = _RELABELLING.pack(_Relabelling(moves, bool(layout.history), strategy, self.share))
        return Lookup(_relabel, setting, found=1, cache_name="episodes")

    def complete(self, layout: Layout, items: Any, selection: Selection) -> None:
        is_relabelled, after = selection.found[:, 0] >= 0, items.next_time_step
        if not np.count_nonzero(is_relabelled):
            return
        rewarded = layout.nest.children["reward"]
        answer = self.reward_fn(*_arguments(layout, items))
        with _blaming("reward_fn"):
            for rewards, new in zip(rewarded.flatten(after.reward), rewarded.flatten(answer)):
                np.copyto(rewards.T, _shaped_as("reward", rewards, new).T, where=is_relabelled)
        if self.terminated_fn is not None:
            answer = self.terminated_fn(*_arguments(layout, items))
            with _blaming("terminated_fn"):
                terminated = _shaped_as("terminated", is_relabelled, answer)
            _set_ends(layout, after, is_relabelled & terminated, is_relabelled & ~terminated)


def _arguments(layout: Layout, items: Transition) -> tuple[Any, Any, dict]:
    """Returns the next achieved goals, the goals and the info, as copies that a user may change."""
    observed, goals = layout.nest.children["observation"], []
    arrays = dict(zip(observed.paths(), observed.flatten(items.next_time_step.observation)))
    newest: Any = (..., -1) if layout.history else ...
    for nest in (observed.children[name] for name in _GOALS):
        goals.append(nest.pack(arrays[path][newest].copy() for path in nest.paths()))
    info = items.action_step.info
    return goals[0], goals[1], copy.deepcopy(info) if isinstance(info, dict) else {}


def _set_ends(layout: Layout, after: TimeStep, ends: np.ndarray, goes_on: np.ndarray) -> None:
    """Where an item no longer terminates, its LAST step stays, and reads as a truncation."""
    for discounts in layout.nest.children["discount"].flatten(after.discount):
        np.copyto(discounts.T, 1, where=goes_on & (discounts.T == 0))
        discounts[ends] = 0
    for step_types in layout.nest.children["step_type"].flatten(after.step_type):
        step_types[ends] = LAST


@contextlib.contextmanager
def _blaming(function: str) -> Iterator[None]:
    try:
        yield
    except InvalidStepError as error:
        raise InvalidArgumentError(f"in what Hindsight's {function} returned, {error}") from None


def _shaped_as(name: str, like: np.ndarray, value: Any) -> np.ndarray:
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
    """Each leaf of the achieved goal, with its like in the desired one."""
    observed: Nest = layout.nest.children["observation"]
    if not observed.children.keys() >= set(_GOALS):
        raise InvalidArgumentError(
            f"Hindsight needs the field 'observation' to hold {list(_GOALS)}; "
            f"it has {observed.paths()}"
        )
    leaves = {leaf.path: leaf for leaf in layout.leaves}
    achieved, desired = ([leaves[at] for at in observed.children[name].paths()] for name in _GOALS)
    forms = [
        {leaf.path.replace(name, "goal", 1): (str(leaf.spec), leaf.storage) for leaf in side}
        for name, side in zip(_GOALS, (achieved, desired))
    ]
    if not achieved or list(forms[0].items()) != list(forms[1].items()):
        raise InvalidArgumentError(
            "Hindsight needs 'achieved_goal' and 'desired_goal' to have the same fields, shapes, "
            f"dtypes and frames=; got {forms[0]} and {forms[1]}"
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


@subroutine
def _learn_episode(rows: Rows, cache: Cache, stream: int, position: int) -> None:
    """Gives the cells of a finished episode its first stored action, and as a tag their end."""
    firsts, starts, ends = cache
    first = end = position
    while first > rows.cursors[stream].oldest and not flags_at(rows, stream, first) & BEGINS:
        first -= 1
    while has_successor(rows, stream, end):
        end += 1
    final = row_at(rows, stream, end)
    end += not final[0] & IS_BOUNDARY and is_terminal(rows, final)  # As in `NStep`.
    for step in range(first, end):
        cell = cell_of(firsts, stream, step)
        starts[cell, 0], ends[cell] = first, end


@per_row
def _give_goal(rows: Rows, moves: Any, has_history: bool, source: Any, row: Any) -> None:
    for move in moves:
        if move.is_column:
            copy_bytes(row, move.target, source, move.source, move.length)
            continue
        achieved, ids = frame_ids(rows, source), frame_ids(rows, row)
        for at in range(move.length):
            if not has_history:
                ids[move.target + at] = achieved[move.source + at]
            elif ids[move.target + at] != BLANK:  # As if it had been the goal all along.
                ids[move.target + at] = achieved[move.source + move.length - 1]


def _relabel(rows: Rows, cache: Cache, random: Random, setting: int, samples: Samples) -> None:
    """Chooses samples, and gives their two rows new goals.

    It goes through the batch three times, so that the cache misses overlap.
    """
    firsts, starts, ends = cache
    moves, has_history, strategy, share = _relabelling_at(setting)
    actions, count = samples.found[:, 0], len(samples.headers)
    wanted = int(share * count + uniform(random))
    for sample, header in enumerate(samples.headers):
        actions[sample] = -1
        if uniform(random) * (count - sample) < wanted:
            wanted -= 1
            stream, position = stream_and_position(header.key, len(rows.cursors))
            actions[sample] = position
            prefetch(address_of(starts) + 8 * cell_of(firsts, stream, position))
            prefetch(address_of(ends) + 8 * cell_of(firsts, stream, position))
    for sample, header in enumerate(samples.headers):
        if actions[sample] >= 0:
            stream, position = stream_and_position(header.key, len(rows.cursors))
            if not has_successor(rows, stream, position):  # What it achieved was never stored.
                actions[sample] = -1
                continue
            cell = cell_of(firsts, stream, position)
            if not starts[cell, 0] <= position < ends[cell]:  # The cell was another step's.
                _learn_episode(rows, cache, stream, position)
            first, end = max(int(starts[cell, 0]), rows.cursors[stream].oldest), ends[cell]
            first = position if strategy == _FUTURE else end - 1 if strategy == _FINAL else first
            actions[sample] = action = first + int(uniform(random) * (end - first))
            prefetch(address_of(row_at(rows, stream, action)) + rows.row_bytes)
    for sample, header in enumerate(samples.headers):
        action = int(actions[sample])
        if action >= 0:
            stream, _ = stream_and_position(header.key, len(rows.cursors))
            source = row_at(rows, stream, action + has_successor(rows, stream, action))
            for row in samples.rows[sample]:
                _give_goal(rows, moves, has_history, source, row)
