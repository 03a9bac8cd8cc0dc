"""Turns frames of any size into payloads."""

import collections
import functools
import math

from replay_tf.core.codecs.auto import AutoEncoder
from replay_tf.core.codecs.choice import CodecChoice
from replay_tf.core.codecs.codec import UNCOMPRESSED, Dictionary, Encoded, StagedFrame
from replay_tf.core.codecs.dictionaries import LARGEST_BUDGET, DictionaryWriter, dictionary_capacity
from replay_tf.core.codecs.differences.codec import Predictor
from replay_tf.core.codecs.jpeg.staged import StagedJpeg
from replay_tf.core.codecs.palettes.choice import PaletteChooser
from replay_tf.core.codecs.palettes.writer import PaletteImage
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout

_SMALLEST_COMPRESSED = 64
_IDLE_FRAMES = 16  # After so many frames of other sizes, a size is taken to be out of use.


class FrameEncoder:
    """Encodes frames as `codec=` asks. Only one thread may use it at a time.

    Args:
        choice: The codec. With "auto", each size of frame gets an encoder of its own.
        dictionary_budget: The bytes that each size's dictionary may take, with its tables.
        most_sizes: How many sizes keep their encoders. A leaf may change between planes and
            colour, and should not leave an open dictionary behind.
    """

    def __init__(
        self,
        choice: CodecChoice,
        dictionary_budget: int = LARGEST_BUDGET,
        most_sizes: float = math.inf,
    ) -> None:
        self.choice = choice
        self._dictionary_budget = dictionary_budget
        self._most_sizes = most_sizes
        self._clock = 0  # It counts the frames that came while there were too many sizes.
        # The keys of all of these are sizes of frames.
        self._predictors: dict[int, Predictor | None] = {}
        self._images: dict[int, PaletteImage | None] = {}
        self._encoders: dict[int, AutoEncoder | PaletteChooser] = {}
        self._last_uses: dict[int, int] = {}
        self._times_dropped: collections.Counter[int] = collections.Counter()

    def expect(self, spec: ArraySpec) -> None:
        """Notes a shape of frame. All frames of a size are taken to have its first image shape."""
        self._predictors[spec.nbytes] = self._predictors.get(spec.nbytes) or Predictor.of(spec)
        self._images[spec.nbytes] = self._images.get(spec.nbytes) or PaletteImage.of(spec)

    def encode(self, frame: StagedFrame) -> Encoded:
        """Encodes a frame. The payload lies in `frame`, and is valid until that is filled again."""
        if isinstance(frame, StagedJpeg):
            return frame.encode_itself()
        size = frame.size
        if size not in self._encoders:
            if size < _SMALLEST_COMPRESSED:
                return frame.address, size, UNCOMPRESSED
            if not self.choice.is_automatic:
                return self.choice.general_codec.encode_or_keep(frame, size - 1)
            self._last_uses[size] = self._clock
            self._encoders[size] = self._new_encoder(size)
        if len(self._encoders) > self._most_sizes:
            self._drop_idle_encoder(size)
        return self._encoders[size].encode(frame)

    def open_dictionaries(self) -> list[Dictionary]:
        """Returns the dictionaries that new payloads may refer to."""
        return [writer.dictionary for writer in self.writers()]

    def writers(self) -> list[DictionaryWriter]:
        return [writer for encoder in list(self._encoders.values()) for writer in encoder.writers()]

    def _new_encoder(self, size: int) -> AutoEncoder | PaletteChooser:
        budget, fallback = self._dictionary_budget, self.choice.general_codec
        capacity = dictionary_capacity(size, budget)
        predictor = self._predictors.get(size)
        new_plain = functools.partial(AutoEncoder, size, capacity, predictor, fallback)
        if image := self._images.get(size):
            codes_capacity = dictionary_capacity(image.codes.nbytes, budget // image.format.width)
            if codes_capacity:
                return PaletteChooser(image, codes_capacity, fallback, new_plain)
        return new_plain()

    def _drop_idle_encoder(self, size_in_use: int) -> None:
        self._clock += 1
        self._last_uses[size_in_use] = self._clock
        size = min(self._encoders, key=self._last_uses.__getitem__)
        # The wait doubles, or a size that keeps coming back would pay for a dictionary each time.
        if self._clock - self._last_uses[size] > _IDLE_FRAMES << self._times_dropped[size]:
            self._times_dropped[size] += 1
            del self._encoders[size]


def encoder_for(layout: Layout, choice: CodecChoice, budget: int | None = None) -> FrameEncoder:
    """Returns an encoder for a layout's frames. All of its open dictionaries share `budget`."""
    sizes = max(len(layout.largest_frame_sizes()), 1)
    share = LARGEST_BUDGET if budget is None else min(budget // sizes, LARGEST_BUDGET)
    sizes_may_change = any(leaf.detects_colour for leaf in layout.frame_leaves)
    encoder = FrameEncoder(choice, share, sizes if sizes_may_change else math.inf)
    for spec in layout.frame_specs():
        encoder.expect(spec)
    return encoder
