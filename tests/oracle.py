"""A replay buffer made of lists, which keeps every step whole and works everything out anew."""

import numpy as np

from replay_tf import Chunk, Episode, MonteCarlo, NStep, Sequence, Step, Window
from replay_tf.core.sampling.views.chunk import ChunkBatch
from replay_tf.core.sampling.views.episode import EpisodeBatch
from replay_tf.core.sampling.views.monte_carlo import MonteCarloBatch
from replay_tf.core.sampling.views.sequence import SequenceBatch
from replay_tf.core.spec.trajectories import PolicyStep, TimeStep, Transition
from tests.helpers import FIRST, LAST, blank_like, mapped, stacked


class Oracle:
    def __init__(self, streams, length, history=None):
        self.length, self.history = length, history
        self.steps = [[] for _ in range(streams)]
        self.cuts = [{0} for _ in range(streams)]
        self.floors = [0] * streams
        self.rewound = set()  # The streams that are cut at their next add.
        self.priorities, self.top = {}, 1.0

    def add(self, stream, step, priority=None):
        if stream in self.rewound:
            self.rewound.remove(stream)
            self.cut(stream)
        key = len(self.steps[stream]) * len(self.steps) + stream
        self.steps[stream].append(step)
        self.set_priority(key, self.top if priority is None else priority)
        return key

    def set_priority(self, key, priority):
        position, stream = divmod(key, len(self.steps))
        if position in self.stored(stream):
            is_boundary = getattr(self.steps[stream][position], "step_type", None) == LAST
            self.priorities[key] = 0.0 if is_boundary else priority
            self.top = max(self.top, self.priorities[key])

    def update(self, key, **fields):
        position, stream = divmod(key, len(self.steps))
        if key >= 0 and position in self.stored(stream):
            self.steps[stream][position] = self.steps[stream][position]._replace(**fields)

    def cut(self, stream):
        self.cuts[stream].add(len(self.steps[stream]))

    def clear(self):
        self.floors, self.top = [len(steps) for steps in self.steps], 1.0
        for stream in range(len(self.steps)):
            self.cut(stream)

    def forget_before(self, oldest):
        """Follows a budget's evictions, which no list of whole steps could foresee."""
        for stream, position in enumerate(oldest):
            assert self.stored(stream).start <= position
            self.floors[stream] = position

    def stored(self, stream):
        end = len(self.steps[stream])
        return range(max(self.floors[stream], end - self.length), end)

    def __len__(self):
        return sum(len(self.stored(stream)) for stream in range(len(self.steps)))

    def items(self, view):
        """Each key that the view can start from, with its item."""
        streams = len(self.steps)
        keys = (at * streams + stream for stream in range(streams) for at in self.stored(stream))
        return {key: item for key in keys if (item := self.item(view, key)) is not None}

    def item(self, view, key):
        build = {
            Step: lambda stream, position, _: self._sampled(stream, position),
            Window: self._window,
            NStep: self._transition,
            MonteCarlo: self._monte_carlo,
            Episode: self._episode,
            Sequence: self._sequence,
            Chunk: self._chunk,
        }[type(view)]
        position, stream = divmod(key, len(self.steps))
        assert position in self.stored(stream)
        return build(stream, position, view)

    def episodes(self):
        """As they are stored, unlike the items of `Episode`."""
        starts = (divmod(key, len(self.steps)) for key in self.items(Episode(1)))
        return [stacked(self._rest(stream, position)[0]) for position, stream in starts]

    def has_gap(self, stream, position, steps):
        return any(self._is_gap_after(stream, at) for at in range(position, position + steps - 1))

    def goals(self, key, strategy):
        """What hindsight may draw for a start, each as likely as the next."""
        position, stream = divmod(key, len(self.steps))
        if strategy == "episode":
            position = max(self._first_of(stream, position), self.stored(stream).start)
        achieved = [
            one.observation["achieved_goal"] for one in self._with_ending(stream, position)[0]
        ]
        if self.history:
            achieved = [mapped(lambda stack: stack[..., -1], goal) for goal in achieved]
        return achieved[-1:] if strategy == "final" else achieved[1:]

    def _first_of(self, stream, position):
        while not self._begins(stream, position):
            position -= 1
        return position

    def _begins(self, stream, position):
        steps = self.steps[stream]
        if position in self.cuts[stream] or steps[position - 1].step_type == LAST:
            return True
        if position == len(steps):
            return False
        has_ended = steps[position - 1].next_step_type == LAST and steps[position].step_type != LAST
        return has_ended or steps[position].step_type == FIRST

    def _sampled(self, stream, position):
        step = self.steps[stream][position]
        if not self.history:
            return step
        past = [step.observation]
        while len(past) < self.history and not self._begins(stream, position):
            position -= 1
            past.insert(0, self.steps[stream][position].observation)
        past = [mapped(blank_like, past[0])] * (self.history - len(past)) + past
        return step._replace(observation=mapped(lambda *frames: np.stack(frames, -1), *past))

    def _rest(self, stream, position):
        """The episode's steps from `position` on, and whether it is over."""
        end = position + 1
        while end < len(self.steps[stream]) and not self._begins(stream, end):
            end += 1
        return [self._sampled(stream, at) for at in range(position, end)], self._begins(stream, end)

    def _with_ending(self, stream, position):
        rest, is_over = self._rest(stream, position)
        if is_over and rest[-1].step_type != LAST and not np.any(rest[-1].discount):
            rest.append(rest[-1]._replace(step_type=np.int32(LAST)))
        return rest, is_over

    def _is_gap_after(self, stream, position):
        step = self.steps[stream][position]
        if not hasattr(step, "step_type"):
            return position + 1 in self.cuts[stream]
        says_so = (
            step.step_type == LAST or step.next_step_type == FIRST or not np.any(step.discount)
        )
        return self._begins(stream, position + 1) and not says_so

    def _window(self, stream, position, view):
        if position + view.n > len(self.steps[stream]):
            return None
        if self.has_gap(stream, position, view.n):
            return None
        return stacked([self._sampled(stream, position + at) for at in range(view.n)])

    def _transition(self, stream, position, view):
        rest, is_over = self._with_ending(stream, position)
        if len(rest) < 2 or len(rest) <= view.n and not is_over:
            return None
        *counted, final = rest[: view.n + 1]
        reward, scale = 0.0, np.ones_like(final.discount)
        for one in counted:
            reward = reward + scale * one.reward
            discount = scale * one.discount
            scale = discount * view.gamma
        first = counted[0]
        unknown = (np.full_like(one, np.nan, np.float32) for one in (reward, discount))
        return Transition(
            TimeStep(first.step_type, *unknown, first.observation),
            PolicyStep(first.action, (), first.policy_info),
            TimeStep(final.step_type, np.float32(reward), np.float32(discount), final.observation),
        )

    def _monte_carlo(self, stream, position, view):
        rest, is_over = self._with_ending(stream, position)
        if len(rest) < 2 or not is_over:
            return None
        acted = [one for one in rest if one.step_type != LAST]
        total = 0.0
        for one in reversed(acted):
            total = one.reward + view.gamma * one.discount * total
        return MonteCarloBatch(stacked(rest[:2]), np.float32(total), np.any(acted[-1].discount))

    def _episode(self, stream, position, view):
        rest, is_over = self._rest(stream, position)
        if rest[0].step_type != FIRST or not is_over:
            return None
        blank = _boundary(rest[0]) if view.padding == "boundary" else mapped(blank_like, rest[0])
        if len(rest) < view.max_steps:
            rest[-1] = _before_padding(rest[-1])
        padded = (rest + [blank] * view.max_steps)[: view.max_steps]
        return EpisodeBatch(stacked(padded), np.arange(view.max_steps) < len(rest))

    def _sequence(self, stream, position, view):
        (rest, is_over), first = self._rest(stream, position), self._first_of(stream, position)
        if rest[0].step_type == LAST or (position - first) % view.stride:
            return None
        times = np.arange(position - view.burn_in, position + view.length)
        mask = (first <= times) & (times < position + len(rest))
        if len(rest) < view.length and not is_over or times[mask][0] not in self.stored(stream):
            return None
        if view.whole and not mask.all():
            return None
        steps = [
            self._sampled(stream, at) if is_real else _boundary(rest[0])
            for at, is_real in zip(times, mask)
        ]
        if not mask[-1]:
            last = np.flatnonzero(mask)[-1]
            steps[last] = _before_padding(steps[last])
        return SequenceBatch(
            stacked(steps), mask, np.where(mask, times * len(self.steps) + stream, -1)
        )

    def _chunk(self, stream, position, view):
        (rest, is_over), first = self._rest(stream, position), self._first_of(stream, position)
        actions = range(first, position + sum(one.step_type != LAST for one in rest))
        if position not in actions:
            return None
        item = ChunkBatch({}, {})
        for path, offsets in view.offsets.items():
            parts, mask = [], [position + offset in actions for offset in offsets]
            for offset, is_real in zip(offsets, mask):
                nearest = min(max(position + offset, actions[0]), actions[-1])
                must_wait = offset >= len(rest) and not is_over
                if must_wait or nearest not in self.stored(stream) or view.whole and not is_real:
                    return None
                part = _at_path(self._sampled(stream, nearest), path)
                is_blank = view.padding == "zeros" and not is_real
                parts.append(mapped(blank_like, part) if is_blank else part)
            item.steps[path], item.mask[path] = stacked(parts), np.array(mask)
        return item


def _at_path(nest, path):
    for key in path.split("/"):
        if hasattr(nest, "_fields"):
            nest = getattr(nest, key)
        else:
            nest = nest[key if isinstance(nest, dict) else int(key)]
    return nest


def _before_padding(step):
    return step._replace(step_type=np.int32(LAST)) if np.any(step.discount) else step


def _boundary(like):
    return mapped(blank_like, like)._replace(step_type=np.int32(LAST))
