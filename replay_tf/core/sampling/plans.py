"""For one view of one layout: how its rows are read, and how they become a batch."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.codecs import strings
from replay_tf.core.codecs.decoding import (
    CACHED_BYTES,
    Rebuilder,
    decompress_in_python,
    start_helpers,
)
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.structs import Packed, address_of_array, locate_array, memory_at
from replay_tf.core.sampling import building, gathering
from replay_tf.core.sampling.building import BUILDERS, BUILDING, COMPUTERS, Building
from replay_tf.core.sampling.distribution import CacheKey, table_id
from replay_tf.core.sampling.gathering import GATHERERS, LOOKUPS, READING, ROW_COPIERS, Reading
from replay_tf.core.sampling.output_buffers import Allocate, fresh_output_buffer
from replay_tf.core.sampling.samples import sample_layout
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.starts import START_TESTS, StartRule
from replay_tf.core.sampling.views.base import Output, Rules, SampleInfo, Setting, View
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import Nest

_BYTE = np.dtype(np.uint8)
_INFO = SampleInfo(Output((), np.int64), Output((), np.float32), Output((), np.float32))


class StringOutput(NamedTuple):
    """An output of strings, and which of each sample's payload_refs they are."""

    number: int
    first_time: int
    times: int
    first_slot: int
    slots: int


class Sizes(NamedTuple):
    """What depends on the size of a batch."""

    samples: int
    building: Packed[Building]
    stack_bytes: int  # Of the outputs that are made of frames, each padded.
    # For each output that the kernel fills: its number, shape and dtype, and its size in bytes.
    stacks: list[tuple[int, tuple[int, ...], np.dtype, int]]
    others: list[tuple[int, tuple[int, ...], np.dtype, int]]


class BatchPlan:
    """Describes a view to the kernels that draw and build its batches. Thread-safe."""

    def __init__(self, layout: Layout, view: View) -> None:
        outputs: list[Output] = []
        # A batch wraps the data spec in a few more levels, and may hold it twice.
        self.nest = Nest.of((view.outputs(layout), _INFO), outputs, "", -3, 4 * limits.MAX_LEAVES)
        self.view, self.rules = view, (rules := view.rules())
        self.specs = [_spec_of(output, rules) for output in outputs]
        self.start_rule = _start_rule(view, rules)
        self._layout = layout
        lookup = view.lookup(layout)
        self.cache_key = lookup and CacheKey(lookup.cache_name, lookup.cache_width)

        # The rows whose frames are wanted. If that is all of them, none is listed.
        times: set = {out.time for out in outputs if out.leaf and not out.leaf.is_column}
        frame_times = [] if None in times else sorted({time % rules.width for time in times})
        frames = len(frame_times) or rules.width, layout.slots
        found = lookup.found if lookup else 0
        self.sample_layout = sample_layout(found, *frames, rules.width, layout.row_bytes)
        self._item_bytes = sum(spec.nbytes for spec in self.specs) + self.sample_layout.size
        reading = Reading(
            layout=self.sample_layout,
            table_id=table_id(self.start_rule),
            copier=ROW_COPIERS.address_of(view.copy_rows),
            setting=rules.setting,
            look_up=LOOKUPS.address_of(lookup and lookup.function),
            look_up_setting=_number_of(lookup.setting) if lookup else 0,
            cache_id=table_id(self.cache_key),
            frame_times=np.array(frame_times, np.int64),
            gather=GATHERERS.address_of(gathering.gather),
        )
        self.reading = READING.pack(reading, lookup)
        self._sort_outputs(outputs[: -len(_INFO)], frame_times)
        self._latest_sizes = self.sizes(0)

    def checked_size(self, batch_size: object, least: int = 1) -> int:
        count = limits.whole_number("batch_size", batch_size, least, limits.MAX_BATCH_BYTES)
        if count * self._item_bytes > limits.MAX_BATCH_BYTES:
            raise InvalidArgumentError(
                f"a batch of {count:,} of {self.view} would take "
                f"{limits.readable_bytes(count * self._item_bytes)}; "
                f"the limit is {limits.readable_bytes(limits.MAX_BATCH_BYTES)}"
            )
        return count

    def sizes(self, count: int, batches_in_use: int = 2) -> Sizes:
        """Returns what it takes to build a batch of `count` samples, if so many exist at a time."""
        described = []
        for number in self._filled:
            spec = self.specs[number]
            described.append((number, (count, *spec.shape), spec.dtype, count * spec.nbytes))
        stacks, others = described[: self._stack_count], described[self._stack_count :]
        stack_bytes = sum(memory.padded(size) for *_, size in stacks)
        rebuilder = self._rebuilder
        rebuilding = rebuilder and rebuilder.rebuilding(batches_in_use * stack_bytes > CACHED_BYTES)
        addresses = (rebuilder.address, rebuilding.address) if rebuilder and rebuilding else (0, 0)
        fields = self.sample_layout, len(stacks), *addresses, self._columns, self._computed
        packed = BUILDING.pack(Building._make(fields), (rebuilding, self._settings))
        return Sizes(count, packed, stack_bytes, stacks, others)

    def decompress(self, selection: Selection) -> None:
        """Decompresses the frames whose codecs have no compiled decoder, such as a user's."""
        for number, store in enumerate(selection.stores):
            if store.needs_python and store.table is not None:
                is_own = selection.headers["codecs"] == address_of_array(store.table)
                frames = store._replace(payload_refs=selection.payload_refs[is_own])
                frames = decompress_in_python(frames, self._layout.slot_sizes())
                selection.payload_refs[is_own] = frames.payload_refs
                selection.stores[number] = frames

    def build(
        self, selection: Selection, allocate: Allocate = fresh_output_buffer
    ) -> list[np.ndarray]:
        """Returns the arrays of the batch and of its info, in the order of `specs`."""
        self.decompress(selection)
        if (sizes := self._latest_sizes).samples != selection.count:
            sizes = self._latest_sizes = self.sizes(selection.count)
        arrays: list = [None] * len(self.specs)
        addresses = array.array("q")
        if sizes.stacks:
            output_buffer, offset = allocate(sizes.stack_bytes), 0
            start = locate_array(output_buffer)
            for number, shape, dtype, size in sizes.stacks:
                arrays[number] = np.ndarray(shape, dtype, output_buffer, offset)
                addresses.append(start + offset)
                offset += memory.padded(size)
        for number, shape, dtype, size in sizes.others:
            space = np.empty(size, _BYTE)
            arrays[number] = np.ndarray(shape, dtype, space)
            addresses.append(locate_array(space))
        self._fill(selection, sizes, addresses.buffer_info()[0])
        return self._completed(arrays, selection)

    def build_leaves(self, selection: Selection) -> list[np.ndarray]:
        """Returns the arrays of the batch without those of its info."""
        return self.build(selection)[: -len(_INFO)]

    def complete_in_place(self, selection: Selection, sizes: Sizes, outputs: Sequence[int]) -> None:
        """Runs the view's `complete` on a batch that an op has built at these addresses."""
        arrays: list = [None] * len(self.specs)
        for (number, shape, dtype, size), address in zip(sizes.stacks + sizes.others, outputs):
            arrays[number] = np.ndarray(shape, dtype, memory_at(address, size))
        self._completed(arrays, selection)

    def _fill(self, selection: Selection, sizes: Sizes, outputs: int) -> None:
        read_ahead = 0
        for store in selection.stores:
            read_ahead = store.read_ahead.address if store.read_ahead else read_ahead
        arguments = sizes.building.address, selection.address, selection.count, outputs, read_ahead
        if not sizes.stacks:  # To win the GIL back can take much longer than this work.
            building.build(*arguments, 0)
            return
        helpers = start_helpers(sizes.stack_bytes, selection.count)
        if not building.build_without_gil(BUILDERS.address_of(building.build), *arguments, helpers):
            raise MemoryError("there is no memory left to decode a batch")

    def _completed(self, arrays: list, selection: Selection) -> list[np.ndarray]:
        """Adds the arrays that only Python can make, and lets the view have the last word."""
        for number in self._empty:
            spec = self.specs[number]
            arrays[number] = np.empty((selection.count, *spec.shape), spec.dtype)
        for number, first_time, times, first_slot, slots in self.strings:
            payload_refs = selection.payload_refs[:, first_time : first_time + times]
            found = strings.read(payload_refs[:, :, first_slot : first_slot + slots])
            arrays[number] = found.reshape(selection.count, *self.specs[number].shape)
        if self.view.complete:
            self.view.complete(self._layout, self.nest.pack(arrays)[0], selection)
        return arrays

    def _sort_outputs(self, outputs: list[Output], frame_times: list[int]) -> None:
        """Lists the outputs by how they are made."""
        layout, width = self._layout, self.rules.width
        stacks: dict[int, tuple] = {}
        columns: dict[int, tuple] = {}
        computed: dict[int, tuple] = {}
        self.strings: list[StringOutput] = []
        self._empty: list[int] = []
        for number, (output, spec) in enumerate(zip(outputs, self.specs)):
            leaf = output.leaf
            row, times = (0, width) if output.time is None else (output.time % width, 1)
            if not spec.nbytes:
                self._empty.append(number)
            elif leaf is None:
                function = COMPUTERS.address_of(output.compute)
                computed[number] = function, _number_of(output.setting), spec.nbytes
            elif leaf.is_column:
                columns[number] = row, times, layout.offsets[leaf.path], leaf.spec.nbytes
            else:
                first = frame_times.index(row) if frame_times else row
                payload_refs = first, times, leaf.first_slot, leaf.count
                if leaf.spec.is_string:
                    self.strings.append(StringOutput(number, *payload_refs))
                else:
                    stacks[number] = (
                        *payload_refs,
                        leaf.frame_bytes,
                        leaf.piece_bytes,
                        leaf.channels,
                    )
        info = range(len(outputs), len(self.specs))
        self._filled, self._stack_count = [*stacks, *columns, *computed, *info], len(stacks)
        self._columns = np.array([*columns.values()], building.COLUMN)
        self._computed = np.array([*computed.values()], building.COMPUTED)
        self._settings = [output.setting for output in outputs]
        self._rebuilder: Rebuilder | None = None
        if stacks:
            largest = max(leaf.frame_bytes * leaf.most_channels for leaf in layout.frame_leaves)
            shape = self.sample_layout.frame_rows, layout.slot_sizes()
            self._rebuilder = Rebuilder(*shape, [*stacks.values()], largest)


def planner(layout: Layout) -> Callable[[View | None], BatchPlan]:
    """A thread-safe function that gives a view's plan, and keeps those in recent use."""
    # Uniform windows need no table, and so come on top of the limit.
    cached = functools.lru_cache(4 * limits.MAX_VIEWS_IN_USE)
    plan_of = cached(functools.partial(BatchPlan, layout))

    def plan(view: View | None) -> BatchPlan:
        if not isinstance(view, View) and view is not None:
            raise InvalidArgumentError(
                "view must be one of Step(), Window(n), NStep(n, gamma), MonteCarlo(gamma), "
                f"Episode(max_steps), Sequence(length) and Hindsight(reward_fn); got {view!r}"
            )
        return plan_of(view or Step())

    return plan


def _spec_of(output: Output, rules: Rules) -> ArraySpec:
    has_time_axis = output.leaf is not None and output.time is None
    return ArraySpec((rules.width,) * has_time_axis + output.shape, output.dtype)


def _start_rule(view: View, rules: Rules) -> StartRule:
    test = START_TESTS.address_of(view.is_start)
    reach = rules.reach if rules.reach or rules.by_episodes else rules.width
    return StartRule(test, rules.setting if test else 0, reach, rules.by_episodes, rules.lead)


def _number_of(setting: Setting) -> int:
    return setting.address if isinstance(setting, Packed) else setting
