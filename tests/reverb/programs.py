"""Seeded random programs, which run on any `reverb` and are checked against tables made of lists.

Where a selector is random, the lists follow its choice, and check the probability that it reports.
"""

import dataclasses
import math
import random
import tempfile

import numpy as np
import pytest

from tests.helpers import assert_same
from tests.reverb.parts import numbered

RANDOM, HEAPS = ["Uniform", "Prioritized"], ["MinHeap", "MaxHeap"]
SELECTORS = [*RANDOM, "Fifo", "Lifo", *HEAPS]
PRIORITIES = [0, 1, 1, 2, 3.5]
MAX_KEPT = 4


@dataclasses.dataclass(eq=False)
class Item:
    number: int
    times: list  # Of each array.
    priority: float
    updated: int = 0
    times_sampled: int = 0
    key: int | None = None


class ListTable:
    def __init__(self, name, choose):
        self.name, self.max_size = name, choose([1, 3, 6])
        self.sampler, self.exponent = choose(SELECTORS), choose([0.0, 0.6, 1.0])
        self.max_times_sampled = choose([0, 0, 1, 3])
        least = choose([1, min(2, self.max_size)])
        self.limiter, self.bounds = choose(
            [
                (("MinSize", least), (1, least, -math.inf, math.inf)),
                (("MinSize", 1), (1, 1, -math.inf, math.inf)),
                (("Queue", self.max_size), (1, 1, 0, self.max_size)),
                (
                    ("SampleToInsertRatio", 1.5, least, 3),
                    (1.5, least, 1.5 * least - 3, 1.5 * least + 3),
                ),
            ]
        )
        self.can_be_sampled_freely = self.limiter == ("MinSize", 1) and not self.max_times_sampled
        can_follow = self.can_be_sampled_freely and self.sampler == "Uniform"
        self.remover = choose(SELECTORS + RANDOM * 3 if can_follow else SELECTORS[2:])
        self.items, self.inserts, self.samples, self.clock = [], 0, 0, 0

    def made_with(self, reverb):
        sampler, remover = (
            getattr(reverb.selectors, name)(*[self.exponent] * (name == "Prioritized"))
            for name in (self.sampler, self.remover)
        )
        limiter = getattr(reverb.rate_limiters, self.limiter[0])(*self.limiter[1:])
        return reverb.Table(
            self.name, sampler, remover, self.max_size, limiter, self.max_times_sampled
        )

    def can_sample(self, count=1):
        ratio, least, low, _ = self.bounds
        return len(self.items) >= least and self.inserts * ratio - self.samples - count >= low

    def can_insert(self, count=1):
        ratio, least, _, high = self.bounds
        is_small = len(self.items) + count <= least
        return is_small or (self.inserts + count) * ratio - self.samples <= high

    def probabilities(self, selector):
        items = self.items
        if selector in RANDOM:
            weights = [item.priority and item.priority**self.exponent for item in items]
            weights = weights if selector == "Prioritized" and any(weights) else [1] * len(items)
            return {item: each / sum(weights) for item, each in zip(items, weights) if each}
        if selector in HEAPS:
            sign = 1 if selector == "MinHeap" else -1
            return {min(items, key=lambda item: (sign * item.priority, item.updated)): 1.0}
        return {items[0 if selector == "Fifo" else -1]: 1.0}

    def touch(self, item):
        item.updated = self.clock = self.clock + 1


class Program:
    def __init__(self, reverb, seed, folder):
        self.reverb, self.random, self.folder = reverb, random.Random(seed), folder
        self.lists = [ListTable(name, self.random.choice) for name in "ab"]
        self.steps = self.made = 0
        self.held_up = None  # A writer, a table, and the item that waits for it.
        self.transcript = []
        self.start()

    @property
    def is_repeatable(self):
        """Tells whether no random choice can change what happens next."""
        return all(
            one.remover not in RANDOM and (one.sampler not in RANDOM or one.can_be_sampled_freely)
            for one in self.lists
        )

    def start(self):
        self.tables = [one.made_with(self.reverb) for one in self.lists]
        checkpointer = self.reverb.checkpointers.DefaultCheckpointer(self.folder)
        self.server = self.reverb.Server(self.tables, checkpointer=checkpointer)
        self.client = self.server.localhost_client()
        self.writers = {self.client.trajectory_writer(MAX_KEPT): [] for _ in range(2)}

    def run(self, length, check):
        for _ in range(length):
            calls = [
                self.write,
                self.sample,
                self.mutate,
                self.end_episode,
                self.reset,
                self.restart,
            ]
            (call,) = self.random.choices(calls, [40, 35, 12, 4, 2, 0.5])
            call(self.random.choice(self.lists))
            if self.held_up and self.held_up[1].can_insert():
                (writer, table, item), self.held_up = self.held_up, None
                self.insert(writer, table, item)
            self.compare_sizes()
            check(self.server)
        self.client.reset("a"), self.client.reset("b")
        for writer in self.writers:
            writer.close()
        self.server.stop()

    def free_writer(self):
        return self.random.choice([one for one in self.writers if one not in (self.held_up or ())])

    def write(self, table):
        """A table's items all end in different steps, which tells them apart."""
        times = self.writers[writer := self.free_writer()]
        for _ in range(self.random.choice([1, 1, 2])):
            times.append(self.steps)
            writer.append(numbered(self.steps))
            self.steps += 1
        for one in self.lists if self.random.random() < 0.4 else [table]:
            if not self.held_up or writer not in self.held_up and one.can_insert():
                self.create(writer, one, times)

    def create(self, writer, table, times):
        back = self.random.randint(1, min(MAX_KEPT, len(times)))
        whole, shorter = slice(-back, None), slice(-back, -1 if back > 1 else None)
        # No lists of indices: Reverb 0.14 can give the wrong steps for one that skips any.
        other = self.random.choice([whole, whole, shorter, -back])
        item = Item(self.made, [times[other], times[whole]], self.random.choice(PRIORITIES))
        self.made += 1
        trajectory = writer.history["image"][other], writer.history["t"][whole]
        writer.create_item(table.name, item.priority, trajectory)
        if table.can_insert():
            return self.insert(writer, table, item)
        with pytest.raises(self.reverb.DeadlineExceededError):
            writer.flush(timeout_ms=10)
        self.held_up = writer, table, item

    def insert(self, writer, table, item):
        writer.flush(timeout_ms=60_000)
        table.items.append(item)
        table.inserts += 1
        table.touch(item)
        if len(table.items) <= table.max_size:
            return
        may_go = table.probabilities(table.remover)
        if table.remover in RANDOM:
            seen = set()
            while len(seen) < table.max_size:
                seen.add(self.identified(table, table.items, *self.drawn(table)))
            assert (may_go := [one for one in may_go if one not in seen])
        table.items.remove(next(iter(may_go)))

    def drawn(self, table):
        ((info, data),) = self.client.sample(table.name, emit_timesteps=False)
        table.samples += 1
        return info, data

    def identified(self, table, among, info, data):
        found = [item for item in among if item.times[1] == data[1].tolist()]
        assert found, f"the table {table.name} should not have given the steps {data[1]}"
        assert (item := found[0]).key in (None, info.key)
        item.key, item.times_sampled = info.key, item.times_sampled + 1
        assert_same(data, [images_at(item.times[0]), np.array(item.times[1])])
        assert (info.priority, info.times_sampled) == (item.priority, item.times_sampled)
        return item

    def sample(self, table):
        if not table.can_sample():
            return
        probabilities, seen = table.probabilities(table.sampler), {}
        while len(seen) < (len(probabilities) if table.can_be_sampled_freely else 1):
            info, data = self.drawn(table)
            item = self.identified(table, probabilities, info, data)
            assert info.probability == pytest.approx(probabilities[item], rel=1e-9)
            assert info.table_size == len(table.items)
            seen[item.number] = item.times, round(info.probability, 9), info.table_size
            if item.times_sampled == table.max_times_sampled:
                table.items.remove(item)
        self.transcript.append([table.name, sorted(seen.items())])

    def mutate(self, table):
        known = [item for item in table.items if item.key is not None]
        updated, deleted = (
            self.random.sample(known, min(len(known), count))
            for count in (1, self.random.randint(0, 1))
        )
        for item in updated:
            item.priority = self.random.choice(PRIORITIES)
            table.touch(item)
        updates = {12345: 1.0, **{item.key: item.priority for item in updated}}
        self.client.mutate_priorities(table.name, updates, [54321, *(one.key for one in deleted)])
        table.items = [item for item in table.items if item not in deleted]

    def end_episode(self, _):
        writer, clears = self.free_writer(), self.random.random() < 0.7
        writer.end_episode(clears)
        if clears:
            self.writers[writer].clear()

    def reset(self, table):
        self.client.reset(table.name)
        table.items, table.inserts, table.samples = [], 0, 0

    def restart(self, _):
        # Reverb forgets the items that wait, and the order of a heap's ties.
        if self.held_up or any({one.sampler, one.remover} & {*HEAPS} for one in self.lists):
            return
        self.client.checkpoint()
        for writer in self.writers:
            writer.close()
        self.server.stop()
        self.start()
        self.tables = None  # Reverb's restored tables are not those that it was given.

    def compare_sizes(self):
        infos = self.client.server_info()
        sizes = [infos[one.name].current_size for one in self.lists]
        assert sizes == [len(one.items) for one in self.lists]
        for table, expected in zip(self.tables or (), self.lists):
            for count in (1, 2):
                assert table.can_sample(count) == expected.can_sample(count)
                assert table.can_insert(count) == expected.can_insert(count)
        self.transcript.append(sizes)


def images_at(times):
    if isinstance(times, int):
        return numbered(times)["image"]
    return np.stack([numbered(t)["image"] for t in times])


def transcript(reverb, seed, length=150, check=lambda server: None):
    """Returns what the program saw, or None if that was up to chance."""
    with tempfile.TemporaryDirectory() as folder:
        (program := Program(reverb, seed, folder)).run(length, check)
    return program.transcript if program.is_repeatable else None


def real_transcripts(seeds):
    """Reverb listens on every interface, so call this only in a loopback-only namespace."""
    import reverb

    assert hasattr(reverb, "libpybind")
    return [transcript(reverb, seed) for seed in seeds]
