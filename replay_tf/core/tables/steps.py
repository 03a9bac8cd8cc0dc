"""The steps that items and writers refer to, in one frame store, whatever their layouts."""

import collections
import functools
import json
import weakref
from typing import NamedTuple

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.codecs.choice import AUTO, CodecChoice
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.samples import Selection
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.snapshots.saving import damaged
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.row_format import SLOT_RANGE
from replay_tf.core.steps.staging import EncodedSteps, Stage, frame_ids_in
from replay_tf.core.tables import step_kernels
from replay_tf.core.tables.step_kernels import HEADER_BYTES, NEXT, OLDEST, SPAN, STEP_LAYOUT

_FEWEST_WORTH_COMPACTING = 64
# How many step layouts, and sizes of frame, keep their working space. A program that inserts whole
# episodes as single steps brings ever more of both.
MOST_IN_USE = 16


class Writer:
    """A writer, as the store knows it. Its latest steps are kept until it is closed or dropped.

    Attributes:
        owner: A weak reference to the user's writer.
        layout: The layout of all its steps.
        max_kept: How many of its latest steps are kept.
        cursor: The positions of its OLDEST kept step and its NEXT, counted from its first step.
        held_up: The tables and keys of its items that a rate limiter held up, oldest first.
    """

    def __init__(self, owner: object, layout: Layout, max_kept: int) -> None:
        self.owner = weakref.ref(owner)
        self.layout = layout
        self.max_kept = max_kept
        self.cursor = np.zeros(2, np.int64)
        self.held_up: collections.deque[tuple[str, int]] = collections.deque()

    def next_position(self) -> int:
        return self.cursor.item(NEXT)

    def kept_positions(self) -> range:
        return range(*self.cursor.tolist())

    def check_kept(self, span: range) -> None:
        if span.start < self.cursor.item(OLDEST):
            raise InvalidArgumentError(
                "the writer no longer has that step: it keeps the latest num_keep_alive_refs="
                f"{self.max_kept:,}, and only until end_episode"
            )

    def check_item(self, span: range) -> None:
        """Raises unless an item can be made of the steps at these positions."""
        self.check_kept(span)
        size = len(span) * step_bytes(self.layout)
        limits.whole_number("an item's size in bytes", size, 0, limits.MAX_BATCH_BYTES)


class CopiedSteps(NamedTuple):
    """Steps that have been copied out of the store, with their frames still compressed."""

    layout: Layout
    plan: BatchPlan
    selection: Selection

    def part(self, start: int, stop: int) -> "CopiedSteps":
        """Returns at least one of the steps, in the same memory."""
        whole = self.selection
        data = whole.data[start * whole.layout.size : stop * whole.layout.size]
        part = Selection(whole.layout, stop - start, data)
        part.stores = whole.stores.copy()
        return CopiedSteps(self.layout, self.plan, part)

    def decoded(self) -> list[np.ndarray]:
        """Returns the leaves, as [step, ...]. It needs no lock."""
        return self.plan.build_leaves(self.selection)


class _Workspace:
    """The working space for steps of one layout, which is several times as large as a step."""

    def __init__(self, layout: Layout) -> None:
        self.plan = BatchPlan(layout, Step())
        self.stage = Stage(layout, 1)
        self.row = self.stage.rows[0, 0]
        self.step_buffer = np.zeros(step_bytes(layout), np.uint8)
        self.room_needed = np.zeros(layout.slots + 1, PAYLOAD_REF)


class SharedSteps:
    """The steps of all the tables and writers of one server. It is not thread-safe.

    Attributes:
        frames: The store of the steps and their frames.
        layouts: Every distinct layout of steps so far. Steps and items refer to them by number.
    """

    def __init__(self, allocator: PageAllocator, clock: np.ndarray) -> None:
        encoder = FrameEncoder(CodecChoice(AUTO), most_sizes=MOST_IN_USE)
        self.frames = FrameStore(encoder, allocator)
        self.layouts: list[Layout] = []
        self._layout_numbers: dict[str, int] = {}  # By the layout's JSON.
        self._workspace = functools.lru_cache(MOST_IN_USE)(_Workspace)
        self._clock = clock
        # For each open writer: the number of its layout, and a ring of the ids of its kept steps.
        self._writers: dict[Writer, tuple[int, np.ndarray]] = {}
        self._count_when_compacted = 0

    def layout_number(self, layout: Layout) -> int:
        """Returns the number of an equal layout in `layouts`, adding this one if there is none."""
        text = json.dumps(layout.to_dict())
        if text not in self._layout_numbers:
            what = "the number of specs of step that a server has seen"
            number = len(self._layout_numbers)
            limits.whole_number(what, number + 1, 1, limits.MAX_STEP_LAYOUTS)
            for spec in layout.frame_specs():
                self.frames.encoder.expect(spec)
            self.layouts[number:] = [layout]  # An interrupted call may have left one there.
            self._layout_numbers[text] = number
        return self._layout_numbers[text]

    def layouts_as_json(self) -> str:
        return f"[{', '.join(self._layout_numbers)}]"

    def append(self, writer: Writer, leaves: list) -> None:
        workspace = self._workspace_for(writer)
        staged = workspace.stage.fill(leaves)
        if staged.staged:
            staged.compress_missing(self.frames)
        self._commit(writer, workspace, workspace.row, staged.digests, staged.payload_refs)

    def append_encoded(self, writer: Writer, steps: EncodedSteps, time: int) -> None:
        """Appends one of the steps that another process has compressed, and that are checked."""
        workspace = self._workspace_for(writer)
        row = steps.rows[time].copy()
        slots = frame_ids_in(row, writer.layout)
        has_frame = slots >= 0
        used = slots[has_frame]
        slots[has_frame] = np.arange(len(used))
        digests = steps.digests[used]
        frames = self.frames.adopt(digests, steps.frames.at(used), with_dictionaries=True)
        self._commit(writer, workspace, row, digests, frames.payload_refs)

    def _workspace_for(self, writer: Writer) -> _Workspace:
        """Returns the working space for a writer's steps, and opens the writer if it is new."""
        if writer not in self._writers:
            self._close_dropped_writers()
            ring = memory.lazy_zeros(writer.max_kept, np.int32)
            self._writers[writer] = self.layout_number(writer.layout), ring
        layout_number, _ = self._writers[writer]
        return self._workspace(self.layouts[layout_number])

    def _commit(
        self,
        writer: Writer,
        workspace: _Workspace,
        row: np.ndarray,
        digests: np.ndarray,
        payload_refs: np.ndarray,
    ) -> None:
        layout_number, kept_steps = self._writers[writer]
        has_reserved = False
        while not step_kernels.append(
            self.frames.index[:],
            self._clock,
            writer.cursor,
            kept_steps,
            layout_number,
            row,
            digests,
            payload_refs,
            workspace.step_buffer,
            workspace.room_needed,
        ):
            assert not has_reserved, "room was reserved"
            self.frames.reserve(workspace.room_needed)
            has_reserved = True
        if has_reserved:
            self._close_dropped_writers()
            self.compact()

    def locate(self, writer: Writer, span: range) -> tuple[int, int]:
        """Returns the number of a writer's layout, and the id of the last step of a kept span."""
        layout_number, kept_steps = self._writers[writer]
        return layout_number, kept_steps.item((span.stop - 1) % len(kept_steps))

    def read(self, writer: Writer, span: range) -> CopiedSteps:
        """Copies out some of the steps that a writer keeps."""
        writer.check_kept(span)
        layout_number, last_step = self.locate(writer, span)
        rows, payload_refs = empty_rows(writer.layout, len(span))
        step_kernels.copy_span(self.frames.index, last_step, rows, payload_refs)
        return self.copied(self.layouts[layout_number], rows, payload_refs)

    def copied(self, layout: Layout, rows: np.ndarray, payload_refs: np.ndarray) -> CopiedSteps:
        """Takes hold of the payloads of rows that have just been copied, to decode them later."""
        plan = self._workspace(layout).plan
        payloads = self.frames.payloads_at(payload_refs)
        return CopiedSteps(layout, plan, Selection.of_rows(plan.sample_layout, rows, payloads))

    def release(self, writer: Writer, *, close: bool) -> None:
        """Lets go of the steps that a writer keeps. Those that items refer to stay."""
        if writer in self._writers:
            _, kept_steps = self._writers[writer]
            step_kernels.release_kept_steps(self.frames.index, writer.cursor, kept_steps)
            if close:
                del self._writers[writer]
            self.compact_if_halved()

    def adopt_writers(self, old: "SharedSteps") -> None:
        """Copies the steps that writers keep in `old`, so that those writers can go on here."""
        adopted = {}
        for writer in filter(Writer.kept_positions, old._writers):
            # A stand-in appends them, so that a failure leaves the writer's cursor as it was.
            stand_in = Writer(self, writer.layout, writer.max_kept)
            stand_in.cursor[:] = writer.cursor[OLDEST]
            for position in writer.kept_positions():
                step = old.read(writer, range(position, position + 1))
                self.append(stand_in, [leaf[0] for leaf in step.decoded()])
            adopted[writer] = self._writers[stand_in]
        self._writers = adopted

    def compact(self) -> None:
        self.frames.compact()
        self._count_when_compacted = len(self.frames)

    def compact_if_halved(self) -> None:
        """Frees pages after removals. Appends compact as they go, but none may follow."""
        if len(self.frames) < (self._count_when_compacted - _FEWEST_WORTH_COMPACTING) / 2:
            self.compact()

    def writers_spans(self) -> np.ndarray:
        """Returns the SPAN that each open writer keeps."""
        spans = [
            (ring[(writer.next_position() - 1) % len(ring)], len(writer.kept_positions()), number)
            for writer, (number, ring) in self._writers.items()
        ]
        return np.array(spans, SPAN)

    def count_references(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the reference count and the size that these spans imply for each step and frame.

        Raises:
            SnapshotError: A span leads to something that is no sound step.
        """
        layouts = []
        slot_ranges: list[tuple] = []
        for layout in self.layouts:
            first_range = len(slot_ranges)
            slot_ranges += layout.slot_ranges().tolist()
            layouts.append((step_bytes(layout), layout.slots, first_range, len(slot_ranges)))
        of_steps, of_frames, sizes = np.zeros((3, len(self.frames.identities)), np.int64)
        is_sound = step_kernels.count_references(
            self.frames.index,
            spans,
            np.array(layouts, STEP_LAYOUT),
            np.array(slot_ranges, SLOT_RANGE),
            step_references=of_steps,
            frame_references=of_frames,
            frame_sizes=sizes,
        )
        steps = np.flatnonzero(of_steps)
        if not is_sound or of_frames[steps].any():
            raise damaged("a step is malformed")
        sizes[steps] = self.frames.index.places["length"][steps]
        return of_steps + of_frames, sizes

    def _close_dropped_writers(self) -> None:
        # They are polled, since a weak reference's callback could run in the middle of an append.
        for dropped in [writer for writer in self._writers if writer.owner() is None]:
            self.release(dropped, close=True)


def step_bytes(layout: Layout) -> int:
    return HEADER_BYTES + layout.row_bytes


def empty_rows(layout: Layout, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns room for `copy_span` to put so many rows, and the payload refs of their frames."""
    rows = np.empty((count, 1, layout.row_bytes), np.uint8)
    return rows, np.empty((count, 1, layout.slots), PAYLOAD_REF)
