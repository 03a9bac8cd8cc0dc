"""A palette: the few distinct values of some images, each of which a one-byte code stands for."""

from typing import NamedTuple

import numpy as np

from replay_tf.core.snapshots.saving import damaged

CODES = 256


class PaletteFormat(NamedTuple):
    """How the values that codes stand for lie in a frame."""

    name: str  # Snapshots keep it.
    width: int  # Bytes in a value, which is a number or a whole colour.
    tables: int = 1  # With three, each channel of a colour image has a table of its own.
    is_planar: bool = False  # Each channel is a plane of its own, as in a channel-first image.

    @property
    def is_split(self) -> bool:
        """Whether a value is a colour that has a byte in each plane."""
        return self.is_planar and self.tables == 1

    @property
    def entry_dtype(self) -> np.dtype:
        """The unsigned integer that holds a value's bits. A colour of three bytes takes four."""
        return np.dtype(f"<u{self.width + self.width % 2}")


COLOURS = PaletteFormat("rgb", 3)
COLOUR_PLANES = PaletteFormat("rgb planes", 3, is_planar=True)
WIDTHS = (2, 4, 8)


def number_format(width: int, tables: int = 1, is_planar: bool = False) -> PaletteFormat:
    """Returns the format for numbers of one of the WIDTHS."""
    layout = "" if tables == 1 else " in planes" if is_planar else " in channels"
    return PaletteFormat(f"{8 * width} bits{layout}", width, tables, is_planar)


_ALL_FORMATS = [
    COLOURS,
    COLOUR_PLANES,
    *(number_format(width) for width in WIDTHS),
    *(number_format(width, 3) for width in WIDTHS),
    *(number_format(width, 3, is_planar=True) for width in WIDTHS),
]
FORMATS = {format.name: format for format in _ALL_FORMATS}


class Palette:
    """The value of each code. An entry is 0 until it is set, once, so payloads stay valid."""

    def __init__(self, format: PaletteFormat) -> None:
        self.format = format
        self.entries = np.zeros((format.tables, CODES), format.entry_dtype)

    def merge(self, entries: np.ndarray) -> None:
        """Takes in the entries of an older or a newer copy of this palette.

        Raises:
            SnapshotError: The copy has another value for an entry that is set. Nothing changes.
        """
        if ((entries != self.entries) & (entries != 0) & (self.entries != 0)).any():
            raise damaged("a palette contradicts its earlier copy")
        np.copyto(self.entries, entries, where=entries != 0)
