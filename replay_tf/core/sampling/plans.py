"""Works out, once for a view and a layout, all that it takes to draw and build their batches."""

import array
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.codecs import strings
from replay_tf.core.codecs.decoding import (
    CACHED_BYTES,
    Rebuilder,
    decompress_in_python,
    start_helpers,
)
from replay_tf.core.codecs.payload_refs import UNDECODABLE
from replay_tf.core.codecs.rebuilding import Target
from replay_tf.core.errors import DatasetError, InvalidArgumentError
from replay_tf.core.jit.structs import Packed, address_of_array, locate_array, memory_at
from replay_tf.core.sampling import building, frame_rows, gathering
from replay_tf.core.sampling.distribution import table_id
from replay_tf.core.sampling.output_buffers import Allocate, fresh_output_buffer
from replay_tf.core.sampling.samples import Selection, sample_layout
from replay_tf.core.sampling.starts import START_TESTS, StartRule
from replay_tf.core.sampling.views.base import Lookup, Output, Rules, SampleInfo, Setting, View
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import Nest, named

_BYTE = np.dtype(np.uint8)
_INFO = SampleInfo(Output((), np.int64), Output((), np.float32), Output((), np.float32))
_plan_ids = itertools.count()


class StringOutput(NamedTuple):
    """An output of strings, and which of each sample's payload refs they are."""

    number: int
    first_time: int
    times: int
    first_slot: int
    slots: int


class Sizes(NamedTuple):
    """The part of a plan that depends on the size of the batch."""

    samples: int
    build_arguments: Packed[building.BuildArguments]
    # The number, shape, dtype and bytes of each output that `build` fills, in the order that it
    # takes them. They are plain tuples, which every batch unpacks faster than named ones.
    stacks: list[tuple[int, tuple[int, ...], np.dtype, int]]
    others: list[tuple[int, tuple[int, ...], np.dtype, int]]
    stack_bytes: int  # The stacks share one output buffer of this size.


class BatchPlan:
    """Translates a view for the kernels, and builds its batches. It is thread-safe.

    A batch is a flat list of arrays: the view's outputs and then those of `SampleInfo`. An output's
    number is its index in that list.

    Attributes:
        id: A number that no other plan has.
        nest: The structure that makes `(items, info)` of the list.
        specs: The shape and dtype of each output, without the batch axis.
        start_rule: What decides the view's starts.
        cache_key: The cache that the view's `Lookup` needs, if it has one.
        sample_layout: The layout of a sample between the draw and the build.
        draw_arguments: The arguments of the `draw` and `gather` kernels.
        strings: The outputs that hold strings, which the `build` kernel leaves to its caller.
    """

    def __init__(self, layout: Layout, view: View) -> None:
        self.id = next(_plan_ids)
        self.view = view
        self._layout = layout
        self.nest, outputs = _flattened_batch(view, layout)
        self.rules = view.rules()
        self.specs = [_spec_of(output, self.rules.width) for output in outputs]
        self.start_rule = _start_rule(view, self.rules)

        frame_times = frame_rows.needed_times(outputs, self.rules.width)
        item_outputs = outputs[: -len(_INFO)]  # The info's come last, and every view has the same.
        self._plan_draw(view.lookup(layout), item_outputs, frame_times)
        self._plan_build(item_outputs, frame_times)
        self._item_bytes = sum(spec.nbytes for spec in self.specs) + self.sample_layout.size
        self._latest_sizes = self.sizes(0)  # `build` renews it whenever the batch size changes.

    def _plan_draw(
        self, lookup: Lookup | None, outputs: list[Output], frame_times: Sequence[int]
    ) -> None:
        """Lays out a sample, and packs the arguments of `draw` and `gather`."""
        width = self.rules.width
        self.cache_key = lookup.cache if lookup else None
        self.sample_layout = sample_layout(
            looked_up=lookup.numbers if lookup else 0,
            frame_rows=len(frame_times),
            slots=self._layout.slots,
            width=width,
            row_bytes=self._layout.row_bytes,
        )
        arguments = gathering.DrawArguments(
            layout=self.sample_layout,
            start_rule=self.start_rule,
            table_id=table_id(self.start_rule),
            plan_id=self.id,
            gather=gathering.GATHERERS.address_of(gathering.gather),
            copy_rows=gathering.ROW_COPIERS.address_of(self.view.copy_rows),
            copy_setting=_as_number(self.rules.copy_setting),
            frame_times=np.array(frame_times if len(frame_times) < width else [], np.int64),
            unused_slots=frame_rows.unused_slots(self._layout, outputs, width),
        )
        if lookup:
            arguments = arguments._replace(
                look_up=gathering.LOOKUPS.address_of(lookup.function),
                look_up_setting=_as_number(lookup.setting),
                cache_id=table_id(lookup.cache),
            )
        self.draw_arguments = gathering.DRAW_ARGUMENTS.pack(arguments, owners=(lookup, self.rules))

    def _plan_build(self, outputs: list[Output], frame_times: Sequence[int]) -> None:
        """Sorts the view's outputs by how they are made, and describes each kind for `build`."""
        layout = self._layout
        # These three map an output's number to its description.
        stacks: dict[int, Target] = {}
        columns: dict[int, tuple] = {}
        computed: dict[int, tuple] = {}
        self.strings: list[StringOutput] = []
        self._empty: list[int] = []
        for number, (output, spec) in enumerate(zip(outputs, self.specs)):
            leaf = output.leaf
            own_times = output.times(self.rules.width)
            first_time, times = own_times.start, len(own_times)
            if not spec.nbytes:
                self._empty.append(number)
            elif leaf is None:
                function = building.COMPUTERS.address_of(output.compute)
                computed[number] = function, _as_number(output.setting), spec.nbytes
            elif leaf.is_column:
                columns[number] = first_time, times, layout.offsets[leaf.path], leaf.spec.nbytes
            else:
                frame_row = frame_times.index(first_time)
                if leaf.spec.is_string:
                    self.strings.append(
                        StringOutput(number, frame_row, times, leaf.first_slot, leaf.count)
                    )
                else:
                    stacks[number] = Target(
                        first_time=frame_row,
                        times=times,
                        first_slot=leaf.first_slot,
                        depth=leaf.count,
                        size=leaf.frame_bytes,
                        piece=leaf.piece_bytes,
                        channels=leaf.channels,
                    )

        self._outputs = outputs  # They keep the packed settings alive.
        self._stacks = list(stacks)
        info = range(len(outputs), len(self.specs))
        self._others = [*columns, *computed, *info]
        self._build_arguments = building.BuildArguments(
            layout=self.sample_layout,
            stacks=len(stacks),
            columns=np.array(list(columns.values()), building.COLUMN),
            computed=np.array(list(computed.values()), building.COMPUTED),
        )
        if stacks:
            largest = max(leaf.frame_bytes * leaf.most_channels for leaf in layout.frame_leaves)
            self._rebuilder = Rebuilder(
                self.sample_layout.frame_rows, layout.slot_sizes(), list(stacks.values()), largest
            )

    def checked_size(self, batch_size: object, least: int = 1) -> int:
        """Returns a user's batch size as an int, unless it is invalid or the batch too large."""
        count = limits.whole_number("batch_size", batch_size, least, limits.MAX_BATCH_BYTES)
        if count * self._item_bytes > limits.MAX_BATCH_BYTES:
            raise InvalidArgumentError(
                f"a batch of {count:,} of {self.view} would take "
                f"{limits.readable_bytes(count * self._item_bytes)}; "
                f"the limit is {limits.readable_bytes(limits.MAX_BATCH_BYTES)}"
            )
        return count

    def sizes(self, count: int, batches_in_use: int = 2) -> Sizes:
        """Returns what it takes to build batches of `count` samples, so many of them at a time."""
        arrays = [
            (number, (count, *spec.shape), spec.dtype, count * spec.nbytes)
            for number, spec in enumerate(self.specs)
        ]
        stacks = [arrays[number] for number in self._stacks]
        stack_bytes = sum(memory.padded(size) for *_, size in stacks)
        arguments = self._build_arguments
        rebuilding = None
        if stacks:  # Their frames are written past the cache if it cannot hold those batches.
            rebuilding = self._rebuilder.rebuilding(batches_in_use * stack_bytes > CACHED_BYTES)
            arguments = arguments._replace(
                rebuild=self._rebuilder.address, rebuilding=rebuilding.address
            )
        packed = building.BUILD_ARGUMENTS.pack(arguments, owners=(rebuilding, self._outputs))
        return Sizes(
            count, packed, stacks, [arrays[number] for number in self._others], stack_bytes
        )

    def prepare_frames(self, selection: Selection) -> None:
        """Checks the frames in mapped files, and decompresses those that no kernel can decode."""
        for number, store in enumerate(selection.stores):
            if store.checker:
                store.checker(selection.payload_refs)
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
        self.prepare_frames(selection)
        sizes = self._latest_sizes
        if sizes.samples != selection.count:
            sizes = self._latest_sizes = self.sizes(selection.count)
        arrays: list = [None] * len(self.specs)
        addresses = array.array("q")
        if sizes.stacks:
            output_buffer = allocate(sizes.stack_bytes)
            start = locate_array(output_buffer)
            offset = 0
            for number, shape, dtype, size in sizes.stacks:
                arrays[number] = np.ndarray(shape, dtype, output_buffer, offset)
                addresses.append(start + offset)
                offset += memory.padded(size)
        for number, shape, dtype, size in sizes.others:
            space = np.empty(size, _BYTE)
            arrays[number] = np.ndarray(shape, dtype, space)
            addresses.append(locate_array(space))
        if not _run_build(selection, sizes, outputs=addresses.buffer_info()[0]):
            self.raise_failure(selection)
        self._complete(arrays, selection)
        return arrays

    def build_leaves(self, selection: Selection) -> list[np.ndarray]:
        """Returns the arrays of the batch without those of its info."""
        return self.build(selection)[: -len(_INFO)]

    def raise_failure(self, selection: Selection) -> NoReturn:
        """Raises the reason why the `build` kernel has failed on these samples."""
        undecodable = np.argwhere(selection.payload_refs["length"] == UNDECODABLE)
        if not len(undecodable):
            raise MemoryError("there is no memory left to decode a batch")
        sample, _, slot = undecodable[0]
        leaf = [leaf for leaf in self._layout.frame_leaves if leaf.first_slot <= slot][-1]
        key = selection.headers["key"][sample]
        raise DatasetError(
            f"a JPEG is damaged: it is in {named(leaf.path)} of the item at key {key}"
        )

    def complete_in_place(self, selection: Selection, sizes: Sizes, outputs: Sequence[int]) -> None:
        """Runs the view's `complete` on a batch that an op has built at these addresses."""
        arrays: list = [None] * len(self.specs)
        for (number, shape, dtype, size), address in zip(sizes.stacks + sizes.others, outputs):
            arrays[number] = np.ndarray(shape, dtype, memory_at(address, size))
        self._complete(arrays, selection)

    def _complete(self, arrays: list, selection: Selection) -> None:
        """Adds the arrays that only Python can make, and lets the view change the batch."""
        for number in self._empty:
            spec = self.specs[number]
            arrays[number] = np.empty((selection.count, *spec.shape), spec.dtype)
        for number, first_time, times, first_slot, slots in self.strings:
            refs = selection.payload_refs[:, first_time : first_time + times]
            texts = strings.read(refs[:, :, first_slot : first_slot + slots])
            arrays[number] = texts.reshape(selection.count, *self.specs[number].shape)
        if self.view.complete:
            self.view.complete(self._layout, self.nest.pack(arrays)[0], selection)


def planner(layout: Layout) -> Callable[[View | None], BatchPlan]:
    """Returns a thread-safe function that gives a view's plan, and keeps those in recent use."""
    # Uniform windows need no sum tree, so more views can be in use than that limit says.
    plan_of = functools.lru_cache(4 * limits.MAX_VIEWS_IN_USE)(functools.partial(BatchPlan, layout))

    def plan(view: View | None) -> BatchPlan:
        if not isinstance(view, View) and view is not None:
            raise InvalidArgumentError(
                "view must be one of Step(), Window(n), NStep(n, gamma), MonteCarlo(gamma), "
                "Episode(max_steps), Sequence(length), Chunk(offsets) and Hindsight(reward_fn); "
                f"got {view!r}"
            )
        return plan_of(view or Step())

    return plan


def _run_build(selection: Selection, sizes: Sizes, outputs: int) -> bool:
    """Returns what the `build` kernel does. `outputs` is where the arrays' addresses are listed."""
    read_ahead = 0
    is_slow = False
    for store in selection.stores:
        is_slow |= store.is_slow
        if store.read_ahead:
            read_ahead = store.read_ahead.address
    arguments = (
        sizes.build_arguments.address,
        selection.address,
        selection.count,
        outputs,
        read_ahead,
    )
    if not sizes.stacks:  # To win the GIL back can take much longer than this work.
        return building.build(*arguments, 0)
    function = building.BUILDERS.address_of(building.build)
    helpers = start_helpers(sizes.stack_bytes, selection.count, is_slow)
    return building.build_without_gil(function, *arguments, helpers)


def _flattened_batch(view: View, layout: Layout) -> tuple[Nest, list[Output]]:
    """Returns the structure of `(items, info)`, and its outputs in order."""
    outputs: list[Output] = []
    # The limits of a data spec are widened: a batch wraps it in up to three more levels, which a
    # negative depth allows for, and may hold it more than once.
    nest = Nest.of((view.outputs(layout), _INFO), outputs, depth=-3, most=4 * limits.MAX_LEAVES)
    return nest, outputs


def _spec_of(output: Output, width: int) -> ArraySpec:
    times = len(output.times(width))
    has_time_axis = output.leaf is not None and (output.time is None or type(output.time) is range)
    return ArraySpec((times, *output.shape) if has_time_axis else output.shape, output.dtype)


def _start_rule(view: View, rules: Rules) -> StartRule:
    default_lookahead = 0 if rules.within_episode else rules.width
    return StartRule(
        test=START_TESTS.address_of(view.is_start),
        setting=rules.start_setting,
        lookahead=rules.lookahead or default_lookahead,
        lookback=rules.lookback,
        within_episode=rules.within_episode,
        whole=rules.whole,
    )


def _as_number(setting: Setting) -> int:
    return setting.address if isinstance(setting, Packed) else setting
