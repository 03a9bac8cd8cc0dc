"""Chosen fields at chosen offsets, such as a few images and the actions that follow them."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from replay_tf.core import limits
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.jit.decorators import inline_subroutine
from replay_tf.core.jit.structs import Packed, Struct
from replay_tf.core.sampling.samples import Samples
from replay_tf.core.sampling.views.base import ArrayOrTensor, Output, Rules, View, at_time
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.types import Steps
from replay_tf.core.steps.blocks import Rows
from replay_tf.core.steps.rows import BEGINS, IS_BOUNDARY, copy_row, flags_at, has_successor

_PADDINGS = "edge", "zeros"


class ChunkBatch(NamedTuple):
    """The items that `Chunk` gives, as two dicts whose keys are the view's paths.

    Attributes:
        steps: The leaf or the nest at each path, `[B, len(offsets), ...]`.
        mask: Which of each path's offsets are real and not padding, as bools, `[B, len(offsets)]`.
    """

    steps: dict[str, Steps]
    mask: dict[str, ArrayOrTensor]


@dataclasses.dataclass(frozen=True)
class Chunk(View[ChunkBatch]):
    """A view that gives each of some fields at its own offsets from a start, as a `ChunkBatch`.

    Nothing else is decoded, so two images and sixteen actions cost two images a camera, and a
    camera that you do not name costs nothing. With `history`, each offset has its own stack.

    A chunk holds only the actions of its start's episode, which are its steps but a LAST one. So it
    never has the final observation. What lies before or after them is padding, with a false `mask`.

    Every action is a start, once all its offsets are stored or its episode has ended, and until a
    step that it needs is evicted. So eviction never looks like the beginning of an episode. A chunk
    has the priority of its start.

    Args:
        offsets: For each path, the offsets to give it at, such as `range(-1, 1)` for the step
            before the start and the start itself. A path names a leaf or a nest, as "action" and
            "observation/images" do. It has 1 to 65,536 offsets of at most 2**24 either way,
            which keep their order. Paths may overlap.
        padding: "edge" to repeat the episode's nearest action step, or "zeros".
        whole: Whether only the starts that need no padding are drawn.

    Raises:
        InvalidArgumentError: An argument is out of range or, at sampling, the spec lacks
            `step_type` or one of the paths.

    Example:
        >>> steps = {"step_type": [0, 1, 1, 2], "observation": [5, 6, 7, 8], "action": [1, 2, 3, 0]}
        >>> spec = dict.fromkeys(steps, replay_tf.ArraySpec((), np.int32))
        >>> buffer = replay_tf.ReplayBuffer(spec, 100)
        >>> keys = buffer.extend(steps)
        >>> view = replay_tf.Chunk({"observation": [-1, 0], "action": range(2)})
        >>> chunks, info = buffer.get(buffer.starts(view), view)
        >>> chunks.steps["observation"].tolist(), chunks.steps["action"].tolist()
        ([[5, 5], [5, 6], [6, 7]], [[1, 2], [2, 3], [3, 3]])
        >>> chunks.mask["action"].tolist()
        [[True, True], [True, True], [True, False]]
    """

    offsets: Mapping[str, Sequence[int] | np.ndarray]
    _: dataclasses.KW_ONLY
    padding: str = "edge"
    whole: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "offsets", _checked_offsets_by_path(self.offsets))
        self._check_choice("padding", _PADDINGS)
        self._check_flag("whole")

    def __hash__(self) -> int:
        return hash((frozenset(self.offsets.items()), self.padding, self.whole))

    def rules(self) -> Rules:
        offsets = [offset for run in self._times_by_offsets() for offset in run]
        before, after = max(-min(offsets), 0), max(max(offsets), 0)
        if self.whole:
            needs = f"{before + 1 + after:,} consecutive action(s) of one episode"
        else:
            intact = f", with none of the {before:,} step(s) before it evicted" if before else ""
            needs = f"{after + 1:,} consecutive action(s) of one episode, or a finished one{intact}"
        return Rules(
            width=len(offsets),
            needs=needs,
            lookahead=after + 1,
            lookback=before,
            within_episode=True,
            whole=self.whole,
            start_setting=after if self.whole else 0,
            copy_setting=self._setting(offsets),
        )

    def outputs(self, layout: Layout) -> ChunkBatch:
        layout.require("Chunk", "step_type")
        nests = {nest.path: nest for nest in layout.nest.descendants()}
        leaves = {leaf.path: leaf for leaf in layout.leaves}
        times = self._times_by_offsets()
        batch = ChunkBatch({}, {})
        for path, offsets in self.offsets.items():
            if path not in nests:
                raise InvalidArgumentError(
                    f"Chunk names {path!r}, which is no leaf or nest of data_spec; "
                    f"its leaves are {list(leaves)}"
                )
            outputs = [at_time(leaves[at], times[tuple(offsets)]) for at in nests[path].paths()]
            batch.steps[path] = nests[path].pack(outputs)
            batch.mask[path] = Output(
                (len(offsets),), bool, compute=_write_mask, setting=self._setting(offsets)
            )
        return batch

    @staticmethod
    def is_start(rows: Rows, stream: int, position: int, offset: int) -> bool:
        """Tells whether the step at this offset, the last that must be an action, is one."""
        return not flags_at(rows, stream, position + offset) & IS_BOUNDARY

    @staticmethod
    def copy_rows(
        rows: Rows, stream: int, position: int, setting: int, out: np.ndarray
    ) -> tuple[int, int]:
        """Copies a row for each offset. Returns the range of offsets that are no padding."""
        chunking = _chunking_at(setting)
        first = last = 0
        while first > chunking.lowest and not flags_at(rows, stream, position + first) & BEGINS:
            first -= 1
        while last < chunking.highest and _has_next_action(rows, stream, position + last):
            last += 1
        for time, offset in enumerate(chunking.offsets):
            nearest = min(max(offset, first), last)
            if nearest == offset or chunking.repeats_edges:
                copy_row(rows, stream, position + nearest, out[time])
        return first, last + 1

    def _times_by_offsets(self) -> dict[tuple[int, ...], range]:
        """Gives each distinct list of offsets its own rows of a sample, one list after another."""
        times = {}
        stop = 0
        # They are sorted because equal views must agree, whatever the order of their paths.
        for offsets in sorted({tuple(offsets) for offsets in self.offsets.values()}):
            times[offsets] = range(stop, stop + len(offsets))
            stop += len(offsets)
        return times

    def _setting(self, offsets: Sequence[int] | np.ndarray) -> Packed[_Chunking]:
        array = np.array(offsets, np.int64)
        return _CHUNKING.pack(_Chunking(array, array.min(), array.max(), self.padding == "edge"))


def _checked_offsets_by_path(offsets: object) -> dict[str, tuple[int, ...]]:
    if not (isinstance(offsets, Mapping) and offsets and all(isinstance(p, str) for p in offsets)):
        raise InvalidArgumentError(
            'Chunk takes a dict from paths to offsets, such as {"action": range(16)}; '
            f"got {offsets!r:.80}"
        )
    return {path: _checked_offsets(path, given) for path, given in offsets.items()}


def _checked_offsets(path: str, offsets: Iterable[int]) -> tuple[int, ...]:
    try:
        listed = list(itertools.islice(offsets, limits.MAX_OFFSETS + 1))
    except TypeError:
        listed = []
    if not listed or isinstance(offsets, str | bytes | Set | Mapping):
        raise InvalidArgumentError(
            f"Chunk's offsets for {path!r} must be a sequence of one or more whole numbers, "
            f"such as [0] or range(16); got {offsets!r:.80}"
        )
    if len(listed) > limits.MAX_OFFSETS:
        raise InvalidArgumentError(
            f"Chunk has more than {limits.MAX_OFFSETS:,} offsets for {path!r}, which is the limit"
        )
    name = f"each of Chunk's offsets for {path!r}"
    most = limits.MAX_VIEW_STEPS
    return tuple(limits.whole_number(name, offset, -most, most) for offset in listed)


class _Chunking(NamedTuple):
    """Offsets and their padding, as the kernels take them."""

    offsets: np.ndarray  # int64
    lowest: int
    highest: int
    repeats_edges: bool


_CHUNKING = Struct(_Chunking(np.zeros(0, np.int64), 0, 0, False))
_chunking_at = _CHUNKING.reader()


@inline_subroutine
def _has_next_action(rows: Rows, stream: int, position: int) -> bool:
    if not has_successor(rows, stream, position):
        return False
    return not flags_at(rows, stream, position + 1) & IS_BOUNDARY


def _write_mask(samples: Samples, setting: int, out: np.ndarray) -> None:
    offsets = _chunking_at(setting).offsets
    for sample, header in enumerate(samples.headers):
        for number, offset in enumerate(offsets):
            out[sample, number] = header.first_time <= offset < header.stop_time
