"""Gets a buffer's new steps ready for the one kernel that stores them."""

import numpy as np

from replay_tf.core.codecs.jpeg.stored import StoredJpeg
from replay_tf.core.errors import logger
from replay_tf.core.frames.frame_store import FrameStore
from replay_tf.core.spec.layout import Layout, Leaf
from replay_tf.core.steps.colour import ColourDetector
from replay_tf.core.steps.rows import TOP_PRIORITY
from replay_tf.core.steps.staging import Stage, StagedSteps

_STEPS_BEFORE_SHARING_HINT = 4000
FileCodecs = tuple[tuple[Leaf, StoredJpeg], ...]  # They name the leaves that come as JPEG files.


class Stager:
    """Keeps a `Stage` for each number of steps that is added at once. It is not thread-safe."""

    def __init__(
        self, layout: Layout, num_streams: int, is_prioritized: bool, jpeg_quality: int | None
    ) -> None:
        self._layout = layout
        self._is_prioritized = is_prioritized
        self._jpeg_quality = jpeg_quality
        self._stages: dict[tuple[int, FileCodecs], Stage] = {}
        self._colour_detector = ColourDetector(layout, num_streams)
        # A lone colour image is no stack, so nobody should expect it to share frames.
        may_have_stacks = not all(
            leaf.added_slices == leaf.channels > 1 for leaf in layout.compressed
        )
        should_share = may_have_stacks and not layout.history
        self._steps_until_hint = _STEPS_BEFORE_SHARING_HINT if should_share else 0

    def stage(
        self,
        leaves: list,
        count: int,
        streams: np.ndarray,
        priorities: np.ndarray | None,
        times: int,
        store: FrameStore,
        file_codecs: FileCodecs,
    ) -> StagedSteps:
        """Checks, copies and hashes steps, and compresses the frames that the store lacks.

        Args:
            leaves: Each leaf of `count` steps, stream by stream. Those at the end may be padding.
            count: How many steps the leaves hold.
            streams: The streams that get steps.
            priorities: One for each step, or None for the largest so far.
            times: How many steps each stream gets.
            store: Where the frames will go. Nothing is stored there yet.
            file_codecs: The leaves that are JPEG files and not pixels, each with its codec.

        Returns:
            The steps, in memory that the next call reuses.
        """
        stage = self._stages.get((count, file_codecs))
        if stage is None:
            stage = self._stages[count, file_codecs] = Stage(
                self._layout, count, self._colour_detector, self._jpeg_quality, dict(file_codecs)
            )
        frames = stage.fill(leaves)
        if self._is_prioritized:
            stage.priorities[...] = TOP_PRIORITY if priorities is None else priorities
        if frames.staged:
            new_frames = frames.compress_missing(store)
            if self._steps_until_hint and not file_codecs:
                self._watch_sharing(count, is_shared=new_frames < frames.compressible)
        rows = stage.rows if times == 1 else stage.rows.reshape(len(streams), times, -1)
        return StagedSteps(streams, rows, frames.digests, frames.payload_refs)

    def _watch_sharing(self, steps: int, is_shared: bool) -> None:
        """Warns once if no frame ever repeats, as when a stack's axis was inferred wrongly."""
        self._steps_until_hint = 0 if is_shared else max(self._steps_until_hint - steps, 0)
        if not is_shared and not self._steps_until_hint:
            logger.warning(
                "No frame has repeated in %d steps, with frames=%r. If these leaves are stacks of "
                "frames, name their stack axis with frames=.",
                _STEPS_BEFORE_SHARING_HINT,
                {leaf.path: leaf.storage for leaf in self._layout.compressed},
            )
