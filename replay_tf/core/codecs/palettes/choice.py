"""When `codec="auto"` gives images a palette, and when it gives one up.

Wide numbers, such as floats, get one as soon as a frame has few values. Colours in bytes mostly do
well as they are, and get one only after several frames that compress poorly.
"""

from collections.abc import Callable

import numpy as np

from replay_tf.core.codecs.auto import AutoEncoder, Backoff
from replay_tf.core.codecs.codec import LENGTH, Codec, Encoded, StagedFrame
from replay_tf.core.codecs.dictionaries import DictionaryWriter
from replay_tf.core.codecs.palettes.order import colour_keys
from replay_tf.core.codecs.palettes.palette import CODES
from replay_tf.core.codecs.palettes.writer import PaletteImage, PaletteWriter, Values

# Colours get a palette once so many frames, which each took more than so many bytes a pixel, have
# had few enough colours between them.
_POOR_FRAMES, _POOR_PAYLOAD = 8, 0.4
_POOR_PLANES_BYTES = 2048  # Planes need three times the runs, so large ones are poor sooner.
_LONGEST_PAUSE = 4096  # At most so many frames pass between two searches for few values.
_LONGEST_NUMBERS_PAUSE = 256  # Floats gain much more by a palette than colours in bytes do.
# A frame is a *hit* if the palette can hold its values, and otherwise a *miss*.
_MOST_MISSES = 64  # After so many in a row, the palette is dropped.
_FEWEST_HITS = 256  # After so many in a row, the dictionary for frames without codes is dropped.


class PaletteChooser:
    """Encodes frames of one size: with a palette if their values are few, and else as they are.

    Args:
        image: The frames' shape.
        capacity: How many references a dictionary of codes holds, at least 1.
        fallback: The codec for codes that no better one suits.
        new_plain: Makes an encoder for frames as they are.
    """

    def __init__(
        self,
        image: PaletteImage,
        capacity: int,
        fallback: Codec,
        new_plain: Callable[[], AutoEncoder],
    ) -> None:
        self._image, self._capacity, self._fallback = image, capacity, fallback
        self._new_plain = new_plain
        # Colours in bytes get a palette only if such an encoder does badly on them.
        self._prefers_plain = image.sort_key is colour_keys
        self._poor_length = image.codes.nbytes * _POOR_PAYLOAD
        if image.format.is_split:
            self._poor_length = min(self._poor_length, _POOR_PLANES_BYTES)
        self._plain: AutoEncoder | None = None
        self._paletted: PaletteWriter | None = None
        self._additions_backoff = Backoff(free_failures=2)
        self._seen: list[Values] = []  # The values of the latest frames that had few.
        self._pause = self._frames_to_skip = 0
        self._hits = self._misses = 0  # Both count frames in a row.
        self._hits_to_close_plain = _FEWEST_HITS

    def writers(self) -> list[DictionaryWriter]:
        paletted, plain = self._paletted, self._plain
        return (paletted.auto.writers() if paletted else []) + (plain.writers() if plain else [])

    def encode(self, frame: StagedFrame) -> Encoded:
        if not (self._paletted or self._prefers_plain):
            self._look_for_few_values(frame, needed=1)
        encoded = self._with_palette(self._paletted, frame) if self._paletted else None
        if encoded:
            return encoded
        if self._plain is None:
            self._plain = self._new_plain()
        encoded = self._plain.encode(frame)
        if self._prefers_plain and not self._paletted and encoded[LENGTH] > self._poor_length:
            self._look_for_few_values(frame, needed=_POOR_FRAMES)
        return encoded

    def _with_palette(self, writer: PaletteWriter, frame: StagedFrame) -> Encoded | None:
        """Encodes a frame as codes, and first gives its new values some if there is room."""
        if writer.is_worth_reordering:
            writer = self._open_palette(writer.values)
        encoded = writer.encode(frame)
        if not encoded and self._additions_backoff.take_turn():
            values = self._image.few_values(frame)
            if values and writer.add(values):
                encoded = writer.encode(frame)
            self._additions_backoff.record(encoded is not None)
        if encoded:
            self._count_hit()
        else:
            self._count_miss()
        return encoded

    def _count_hit(self) -> None:
        self._hits += 1
        self._misses = 0
        if self._hits == _FEWEST_HITS:  # It has paid, so the next one need not wait for long.
            self._pause = 0
        if self._plain and self._hits >= self._hits_to_close_plain:
            self._plain = None
            # Otherwise misses that keep coming back would each pay for a new dictionary.
            self._hits_to_close_plain *= 2

    def _count_miss(self) -> None:
        self._misses += 1
        self._hits = 0
        if self._misses >= _MOST_MISSES:
            self._paletted = None
            self._lengthen_pause(_LONGEST_PAUSE)

    def _look_for_few_values(self, frame: StagedFrame, needed: int) -> None:
        """Opens a palette once `needed` frames in a row would fit in one."""
        self._frames_to_skip -= 1
        if self._frames_to_skip >= 0:
            return
        values = self._image.few_values(frame)
        if values:
            self._seen.append(values)
            values = [np.unique(np.concatenate(table)) for table in zip(*self._seen)]
        if not values or max(map(len, values)) > CODES:
            self._seen = []
            self._lengthen_pause(_LONGEST_PAUSE if self._prefers_plain else _LONGEST_NUMBERS_PAUSE)
        elif len(self._seen) >= needed:
            self._seen = []
            self._open_palette(values)

    def _open_palette(self, values: Values) -> PaletteWriter:
        self._additions_backoff = Backoff(free_failures=2)
        self._misses = 0
        self._paletted = PaletteWriter(self._image, values, self._capacity, self._fallback)
        return self._paletted

    def _lengthen_pause(self, longest: int) -> None:
        self._pause = min(4 * self._pause + 4, longest)
        self._frames_to_skip = self._pause
