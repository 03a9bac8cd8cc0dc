"""Which images may have a palette, and the encoding of frames with one."""

import functools
import math
from typing import NamedTuple

import numpy as np

from replay_tf.core.codecs.auto import AutoEncoder
from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Encoded, StagedFrame
from replay_tf.core.codecs.copy_runs.codec import CopyRuns
from replay_tf.core.codecs.differences.codec import Predictor
from replay_tf.core.codecs.differences.residuals import RGB, RGB_PLANES, RGBA
from replay_tf.core.codecs.palettes import kernels
from replay_tf.core.codecs.palettes.codec import wrapping
from replay_tf.core.codecs.palettes.order import CodeOrder, SortKey, colour_keys, number_keys
from replay_tf.core.codecs.palettes.palette import (
    CODES,
    COLOUR_PLANES,
    COLOURS,
    WIDTHS,
    Palette,
    PaletteFormat,
    number_format,
)
from replay_tf.core.spec.arrays import ArraySpec, is_float

_FEWEST_PIXELS = 2 * CODES  # In a smaller image, any values would seem few.
_SAMPLED_PIXELS = 4 * CODES  # A sample of this size rules out most images with too many values.
_COLOUR_FORMATS = {RGB: COLOURS, RGB_PLANES: COLOUR_PLANES, RGBA: number_format(4)}

Values = list[np.ndarray]  # For each of a palette's tables, the bits of some distinct values.


class PaletteImage(NamedTuple):
    """A shape of image, as a palette would hold it."""

    format: PaletteFormat
    codes: ArraySpec  # The shape of an image's codes.
    sort_key: SortKey

    @classmethod
    def of(cls, spec: ArraySpec) -> "PaletteImage | None":
        """Returns one for colour images in bytes or numbers that have no `Predictor`, or None."""
        predictor = Predictor.of(spec)
        image = cls._of_colours(spec, predictor) if predictor else cls._of_numbers(spec)
        is_large = image and image.codes.nbytes >= _FEWEST_PIXELS * image.format.tables
        return image if is_large else None

    @classmethod
    def _of_colours(cls, spec: ArraySpec, predictor: Predictor) -> "PaletteImage | None":
        if predictor.kind not in _COLOUR_FORMATS:
            return None
        shape = [length for length in spec.shape if length != 1]
        del shape[0 if predictor.kind == RGB_PLANES else -1]
        codes = ArraySpec(tuple(shape), np.uint8)
        return cls(_COLOUR_FORMATS[predictor.kind], codes, colour_keys)

    @classmethod
    def _of_numbers(cls, spec: ArraySpec) -> "PaletteImage | None":
        dtype = spec.dtype
        if dtype.itemsize not in WIDTHS or not (is_float(dtype) or dtype.kind in "iu"):
            return None
        codes = ArraySpec(spec.shape, np.uint8)
        predictor = Predictor.of(codes)
        kind = predictor.kind if predictor else None
        tables = 3 if kind in (RGB, RGB_PLANES) else 1
        format = number_format(dtype.itemsize, tables, is_planar=kind == RGB_PLANES)
        return cls(format, codes, functools.partial(number_keys, dtype))

    def few_values(self, frame: StagedFrame) -> Values | None:
        """Returns a frame's distinct values, unless they are too many for a palette."""
        pixels = self._pixels(frame)
        spacing = math.ceil(pixels.shape[1] / _SAMPLED_PIXELS) | 1  # It is odd, unlike most rows.
        for some in (pixels[:, ::spacing], pixels):
            values = []
            for table in some:
                values.append(np.unique(self._bits(table)))
                if len(values[-1]) > CODES:
                    return None
        return values

    def _pixels(self, frame: StagedFrame) -> np.ndarray:
        """Returns a view of a frame as [table, pixel, byte]."""
        _, width, tables, is_planar = self.format
        data = np.frombuffer(frame.data, np.uint8)
        if self.format.is_split:
            return data.reshape(1, width, -1).swapaxes(1, 2)
        if is_planar:
            return data.reshape(tables, -1, width)
        return data.reshape(-1, tables, width).swapaxes(0, 1)

    def _bits(self, pixels: np.ndarray) -> np.ndarray:
        """Turns [pixel, byte] into a palette's entries."""
        dtype = self.format.entry_dtype
        if self.format.width < dtype.itemsize:
            padded = np.zeros((len(pixels), dtype.itemsize), np.uint8)
            padded[:, : self.format.width] = pixels
            pixels = padded
        return pixels.view(dtype)[:, 0]


class PaletteWriter:
    """Encodes frames as the codes of one palette. Its dictionary holds up to `capacity` of them."""

    def __init__(self, image: PaletteImage, values: Values, capacity: int, fallback: Codec) -> None:
        self._palette = Palette(image.format)
        self._orders = [CodeOrder(own, image.sort_key) for own in values]
        self._cells = np.full((image.format.tables, kernels.HASH_CELLS), kernels.EMPTY, np.int16)
        self._to_codes = kernels.encoder(image.format)
        self._staged = StagedFrame.blank(image.codes.nbytes)
        self._codes = np.frombuffer(self._staged.data, np.uint8)
        predictor = Predictor.of(image.codes)
        self.auto = AutoEncoder(len(self._codes), capacity, predictor, fallback, self._palette)
        self._misplaced_share = 0.0
        self._waste = 0.0  # A guess at the bytes that misplaced codes have cost.
        self._publish()

    @property
    def values(self) -> Values:
        return [order.values for order in self._orders]

    @property
    def is_worth_reordering(self) -> bool:
        """Whether misplaced codes have cost as much as the dictionary that a new order needs."""
        writer = self.auto.writer
        return writer is not None and self._waste > writer.dictionary.nbytes

    def add(self, values: Values) -> bool:
        """Gives codes to all of the values or to none, and returns whether there was room."""
        if not all(map(CodeOrder.has_room_for, self._orders, values)):
            return False
        for order, own in zip(self._orders, values):
            order.add(own)
        self._publish()
        return True

    def encode(self, frame: StagedFrame) -> Encoded | None:
        """Encodes a frame, or returns None if one of its values has no code."""
        if not self._to_codes(frame.address, self._cells, self._palette.entries, self._codes):
            return None
        _, length, inner = self.auto.encode(self._staged)
        payload = self._staged.data if inner is UNCOMPRESSED else self._staged.payload
        frame.payload[:length] = payload[:length]
        if not isinstance(inner, CopyRuns):  # Runs do as well in any order.
            self._waste += length * self._misplaced_share
        assert self.auto.writer
        return frame.payload_address, length, wrapping(inner, self.auto.writer.dictionary)

    def _publish(self) -> None:
        """Brings the palette and the hash tables up to date with the orders."""
        for order, entries, cells in zip(self._orders, self._palette.entries, self._cells):
            values = order.values
            codes = np.array(list(order.codes.values()))
            entries[codes] = values
            kernels.enter(cells, values.astype(np.int64), codes)
        self._misplaced_share = max(order.misplaced / len(order.codes) for order in self._orders)
