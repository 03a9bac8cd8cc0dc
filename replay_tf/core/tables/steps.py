"""The steps that items and writers refer to, in one frame store, whatever their layouts."""

import functools
import json
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from replay_tf.core import limits, memory
from replay_tf.core.codecs.choice import AUTO, CodecChoice
from replay_tf.core.codecs.encoder import FrameEncoder
from replay_tf.core.codecs.payload_refs import PAYLOAD_REF
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.frames.pages import PageAllocator
from replay_tf.core.sampling.plans import BatchPlan
from replay_tf.core.sampling.selection import Selection
from replay_tf.core.sampling.views.windows import Step
from replay_tf.core.snapshots.saving import damaged
from replay_tf.core.spec.layout import Layout
from replay_tf.core.steps.colour import ColourDetector
from replay_tf.core.steps.staging import Stage
from replay_tf.core.tables import chains
from replay_tf.core.tables.chains import HEADER_BYTES, NEXT, OLDEST, SPAN

Leaves = Callable[[], list[np.ndarray]]  # Builds them as [step, ...], and needs no lock.
_FEWEST_WORTH_COMPACTING = 64
_MOST_IN_USE = 16  # Kinds, and sizes of frame. Whole episodes as steps bring ever more of both.


class Source:
    """A writer, as the store knows it. It holds its latest steps until it is closed or dropped."""

    def __init__(self, writer: Any, layout: Layout, most_held: int) -> None:
        self.writer, self.layout, self.most_held = weakref.ref(writer), layout, most_held
        self.cursor = np.zeros(2, np.int64)

    def end(self) -> int:
        return self.cursor.item(NEXT)

    def held(self) -> range:
        """The positions of the steps that it holds."""
        return range(*self.cursor.tolist())


class Kind:
    """The steps of one layout."""

    def __init__(self, number: int, layout: Layout) -> None:
        self.number, self.layout = number, layout
        self.step_bytes = HEADER_BYTES + layout.row_bytes

    def space_for(self, steps: int) -> tuple[np.ndarray, np.ndarray]:
        """For their rows, and their frames' payload_refs."""
        rows = np.empty((steps, 1, self.layout.row_bytes), np.uint8)
        return rows, np.empty((steps, 1, self.layout.slots), PAYLOAD_REF)


class _Workspace:
    """The working space for one kind, which is several times as large as a step."""

    def __init__(self, kind: Kind) -> None:
        layout = kind.layout
        self.plan = BatchPlan(layout, Step())
        self.stage = Stage(layout, 1, ColourDetector(layout, 1))
        self.row = self.stage.rows[0, 0]
        self.scratch = np.zeros(kind.step_bytes, np.uint8), np.zeros(layout.slots + 1, PAYLOAD_REF)


class SharedSteps:
    """Not thread-safe."""

    def __init__(self, allocator: PageAllocator, clock: np.ndarray) -> None:
        self.frames = FrameStore(
            FrameEncoder(CodecChoice(AUTO), most_sizes=_MOST_IN_USE), allocator
        )
        self._workspace = functools.lru_cache(_MOST_IN_USE)(_Workspace)
        self._clock = clock
        self._kinds: dict[str, Kind] = {}  # By description, in the order of their numbers.
        self._holdings: dict[Source, tuple[Kind, np.ndarray]] = {}  # With a ring of steps' ids.
        self._count_when_compacted = 0

    def kind_of(self, layout: Layout) -> Kind:
        description = json.dumps(layout.to_dict())
        if description not in self._kinds:
            count, what = len(self._kinds), "the number of specs of step that a server has seen"
            limits.whole_number(what, count + 1, 1, limits.MAX_KINDS)
            for spec in layout.frame_specs():
                self.frames.encoder.expect(spec)
            self._kinds[description] = Kind(count, layout)
        return self._kinds[description]

    def descriptions(self) -> str:
        """Of the kinds, as JSON."""
        return f"[{', '.join(self._kinds)}]"

    def append(self, source: Source, leaves: list) -> None:
        kind, ring = self._holdings.get(source) or self._begin(source)
        space, store = self._workspace(kind), self.frames
        staged = space.stage.fill(leaves)
        if staged.staged:
            store.encode_missing(*staged.to_encode)
        step = kind.number, space.row, staged.digests, staged.payload_refs, *space.scratch
        if not chains.append(store.index[:], self._clock, source.cursor, ring, *step):
            store.reserve(space.scratch[1])
            stored = chains.append(store.index[:], self._clock, source.cursor, ring, *step)
            assert stored, "room was reserved"
            self._forget_dropped()
            self.compact()

    def locate(self, source: Source, positions: range) -> tuple[Kind, int]:
        """The kind of some consecutive steps of a writer, and the id of the last."""
        if positions.start < source.cursor.item(OLDEST):
            raise InvalidArgumentError(
                "the writer no longer has that step: it keeps the latest num_keep_alive_refs="
                f"{source.most_held:,}, and only until end_episode"
            )
        kind, ring = self._holdings[source]
        return kind, ring.item((positions.stop - 1) % len(ring))

    def read(self, source: Source, positions: range) -> Leaves:
        kind, last = self.locate(source, positions)
        space = kind.space_for(len(positions))
        chains.read_span(self.frames.index, last, *space)
        return self.leaves(kind, *space)

    def leaves(self, kind: Kind, rows: np.ndarray, payload_refs: np.ndarray) -> Leaves:
        """For what a kernel has just copied."""
        plan = self._workspace(kind).plan
        selection = Selection.of_rows(
            plan.sample_layout, rows, self.frames.payloads_at(payload_refs)
        )
        return lambda: plan.build_leaves(selection)

    def forget(self, source: Source, for_good: bool) -> None:
        if source in self._holdings:
            chains.forget(self.frames.index, source.cursor, self._holdings[source][1])
            if for_good:
                del self._holdings[source]
            self.compact_if_emptier()

    def take_over(self, old: "SharedSteps") -> None:
        """Copies what the writers hold there, so that they can go on here."""
        copies = {}
        for source in filter(Source.held, old._holdings):
            held, copy = source.held(), Source(self, source.layout, source.most_held)
            copy.cursor[:], copies[source] = held.start, copy
            for position in held:
                leaves = old.read(source, range(position, position + 1))()
                self.append(copy, [leaf[0] for leaf in leaves])
        self._holdings = {source: self._holdings[copy] for source, copy in copies.items()}

    def compact(self) -> None:
        self.frames.compact()
        self._count_when_compacted = len(self.frames)

    def compact_if_emptier(self) -> None:
        """Appends compact as they go, but none may come."""
        if len(self.frames) < (self._count_when_compacted - _FEWEST_WORTH_COMPACTING) / 2:
            self.compact()

    def held_spans(self) -> np.ndarray:
        spans = [
            (ring[(source.end() - 1) % len(ring)], len(source.held()), kind.number)
            for source, (kind, ring) in self._holdings.items()
        ]
        return np.array(spans, SPAN)

    def count_references(self, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """By these spans: the reference count of each step and frame, and each one's size."""
        index, count = self.frames.index, len(self.frames.identities)
        of_steps, of_frames, sizes, kinds = np.zeros((4, count), np.int64)
        by_number = list(self._kinds.values())
        shapes = np.array([(kind.step_bytes, kind.layout.slots) for kind in by_number], np.int64)
        is_sound = chains.count_steps(index, spans, shapes.reshape(-1, 2), of_steps, kinds)
        steps = np.flatnonzero(of_steps)
        steps = steps[np.argsort(kinds[steps], kind="stable")]
        ends = np.searchsorted(kinds[steps], np.arange(len(by_number)), "right")
        for kind, own in zip(by_number, np.split(steps, ends)):
            leaves = kind.layout.slot_ranges()
            is_sound = is_sound and chains.count_frames(index, own, leaves, of_frames, sizes)
        if not is_sound or of_frames[steps].any():
            raise damaged("a step is malformed")
        sizes[steps] = index.places["length"][steps]
        return of_steps + of_frames, sizes

    def _forget_dropped(self) -> None:
        # Polled, since a weak reference's callback could run in the middle of an append.
        for dropped in [other for other in self._holdings if other.writer() is None]:
            self.forget(dropped, for_good=True)

    def _begin(self, source: Source) -> tuple[Kind, np.ndarray]:
        self._forget_dropped()
        holding = self.kind_of(source.layout), memory.lazy_zeros(source.most_held, np.int32)
        self._holdings[source] = holding
        return holding
