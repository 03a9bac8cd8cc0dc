"""The encoder for a layout, which writes books only for the kinds of frame that it is given."""

import collections

from replay_tf.core.compression.choice import CodecChoice
from replay_tf.core.compression.codec import StagedFrame
from replay_tf.core.compression.copy_runs import LARGEST_BUDGET, BookWriter
from replay_tf.core.compression.encoder import Encoded, FrameEncoder
from replay_tf.core.spec.layout import Layout

_PATIENCE = 16  # Frames of other sizes, after which a size is taken to be out of use.


def encoder_for(layout: Layout, codecs: CodecChoice, budget: int | None = None) -> FrameEncoder:
    """`budget` is for all the books that are being written."""
    kinds = len(layout.sizes_at_once())
    share = LARGEST_BUDGET if budget is None else min(budget // max(kinds, 1), LARGEST_BUDGET)
    if any(leaf.is_judged for leaf in layout.frame_leaves):
        return _ForgetfulEncoder(codecs, share, kinds)
    return FrameEncoder(codecs, share)


class _ForgetfulEncoder(FrameEncoder):
    """A leaf may change between planes and colour. This closes the book that it leaves behind."""

    def __init__(self, codecs: CodecChoice, share: int, kinds: int) -> None:
        super().__init__(codecs, share)
        self._share, self._kinds, self._frames = share, kinds, 0
        self._in_use: dict[int, tuple[int, FrameEncoder]] = {}  # By size, with its latest use.
        self._closings: collections.Counter[int] = collections.Counter()

    def encode(self, frame: StagedFrame) -> Encoded:
        known = self._in_use.get(frame.size)
        encoder = known[1] if known else FrameEncoder(self.choice, self._share)
        self._frames += 1
        self._in_use[frame.size] = self._frames, encoder
        if len(self._in_use) > self._kinds:
            used, size = min((used, size) for size, (used, _) in self._in_use.items())
            # A size that keeps coming back would otherwise pay for a new book each time.
            if self._frames - used > _PATIENCE << self._closings[size]:
                self._closings[size] += 1
                del self._in_use[size]
        return encoder.encode(frame)

    def writers(self) -> list[BookWriter]:
        return [writer for _, one in list(self._in_use.values()) for writer in one.writers()]
