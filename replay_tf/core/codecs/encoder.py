"""Turns frames of any size into payloads."""

import collections
import functools
import math

from replay_tf.core.codecs.auto import AutoEncoder
from replay_tf.core.codecs.choice import AUTO, CodecChoice
from replay_tf.core.codecs.codec import UNCOMPRESSED, Dictionary, Encoded, StagedFrame
from replay_tf.core.codecs.dictionaries import LARGEST_BUDGET, DictionaryWriter, dictionary_capacity
from replay_tf.core.codecs.differences import Predictor
from replay_tf.core.codecs.palettes.choice import PaletteChooser
from replay_tf.core.codecs.palettes.writer import PaletteImage
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout

_SMALLEST_COMPRESSED = 64
_PATIENCE = 16  # Frames of other sizes, after which a size is taken to be out of use.


class FrameEncoder:
    """With one of the choices for `codec=`. Not thread-safe.

    A leaf may change between planes and colour. So that it leaves no open dictionary behind, dictionaries are
    written for only `most_sizes` sizes of frame at a time.
    """

    def __init__(
        self,
        choice: CodecChoice,
        dictionary_budget: int = LARGEST_BUDGET,
        most_sizes: float = math.inf,
    ) -> None:
        self.choice, self._dictionary_budget, self._most_sizes = (
            choice,
            dictionary_budget,
            most_sizes,
        )
        self._predictors: dict[int, Predictor | None] = {}  # All five are by size.
        self._images: dict[int, PaletteImage | None] = {}
        self._autos: dict[int, AutoEncoder | PaletteChooser] = {}
        self._latest_uses: dict[int, int] = {}
        self._closings: collections.Counter[int] = collections.Counter()
        self._frames = 0

    def expect(self, spec: ArraySpec) -> None:
        """Frames of one size are all taken to have the first image shape that is given for it."""
        self._predictors[spec.nbytes] = self._predictors.get(spec.nbytes) or Predictor.of(spec)
        self._images[spec.nbytes] = self._images.get(spec.nbytes) or PaletteImage.of(spec)

    def encode(self, frame: StagedFrame) -> Encoded:
        """The payload lies in `frame`, and is valid until that is filled again."""
        size = frame.size
        if size not in self._autos:
            if size < _SMALLEST_COMPRESSED:
                return frame.address, size, UNCOMPRESSED
            if self.choice.name != AUTO:
                return self.choice.general.encoded(frame, size - 1)
            self._latest_uses[size] = self._frames
            self._autos[size] = self._new_auto(size)
        if len(self._autos) > self._most_sizes:
            self._close_unused(size)
        return self._autos[size].encode(frame)

    def open_dictionaries(self) -> list[Dictionary]:
        return [writer.dictionary for writer in self.writers()]

    def writers(self) -> list[DictionaryWriter]:
        return [writer for auto in list(self._autos.values()) for writer in auto.writers()]

    def _new_auto(self, size: int) -> AutoEncoder | PaletteChooser:
        predictor, image = self._predictors.get(size), self._images.get(size)
        fallback = self.choice.general
        capacity = dictionary_capacity(size, self._dictionary_budget)
        new_plain = functools.partial(AutoEncoder, size, capacity, predictor, fallback)
        if image is None:
            return new_plain()
        capacity = dictionary_capacity(
            image.codes.nbytes, self._dictionary_budget // image.format.width
        )
        if not capacity:
            return new_plain()
        return PaletteChooser(image, capacity, fallback, new_plain)

    def _close_unused(self, used: int) -> None:
        self._frames += 1
        self._latest_uses[used] = self._frames
        size = min(self._autos, key=self._latest_uses.__getitem__)
        # A size that keeps coming back would otherwise pay for a new dictionary each time.
        if self._frames - self._latest_uses[size] > _PATIENCE << self._closings[size]:
            self._closings[size] += 1
            del self._autos[size]


def encoder_for(layout: Layout, choice: CodecChoice, budget: int | None = None) -> FrameEncoder:
    """`budget` is for all the dictionaries that are being written."""
    sizes = max(len(layout.sizes_at_once()), 1)
    share = LARGEST_BUDGET if budget is None else min(budget // sizes, LARGEST_BUDGET)
    is_judged = any(leaf.is_judged for leaf in layout.frame_leaves)
    encoder = FrameEncoder(choice, share, sizes if is_judged else math.inf)
    for spec in layout.frame_specs():
        encoder.expect(spec)
    return encoder
