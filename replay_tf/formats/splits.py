"""Works out which episodes a split in TFDS's syntax means, such as "train[:80%]+val"."""

import re
from typing import NamedTuple

from replay_tf.core.errors import InvalidArgumentError
from replay_tf.formats.errors import dataset_error
from replay_tf.formats.reader import DEFAULT_SPLIT, Reader

_ALL = "all"
_TERM = re.compile(r"(?P<name>[^\[\]]+?)\s*(\[(?P<bounds>[^\[\]]*)\])?")
_BOUND = re.compile(r"(?P<number>-?[\d_.]+)(?P<unit>%|shard)?")
_EXAMPLES = "'train', 'train[:100]', 'train[80%:]', 'train[:2shard]', 'train+val' or 'all'"


class SplitSlice(NamedTuple):
    """Consecutive episodes of one split."""

    split: str
    numbers: range | None  # None stands for the whole split, which need not be counted.


def resolve_split(split: str | None, reader: Reader, source: str) -> list[SplitSlice]:
    """Returns the slices that a user's `split` means, in the order in which they are loaded."""
    names = list(reader.splits)
    if split is None:
        if len(names) > 1 and DEFAULT_SPLIT not in names:
            raise dataset_error(source, f"it has no split 'train'; choose a split from {names}")
        return [SplitSlice(names[0] if len(names) == 1 else DEFAULT_SPLIT, None)]
    if not isinstance(split, str):
        raise InvalidArgumentError(f"split must be a string such as {_EXAMPLES}; got {split!r}")
    slices = []
    for term in map(str.strip, split.split("+")):
        parsed = _TERM.fullmatch(term)
        if not parsed:
            raise _syntax_error(split)
        name, bounds = parsed["name"], parsed["bounds"]
        if name in names:
            numbers = None if bounds is None else _numbers(term, bounds, reader, name)
            slices.append(SplitSlice(name, numbers))
        elif name != _ALL:
            raise InvalidArgumentError(f"{source} has no split {name!r}, only {names}")
        elif bounds is not None:
            raise InvalidArgumentError(f"'all' cannot be sliced; slice each of {names} instead")
        else:  # A name with a slash, such as "mask/train", only repeats episodes of another split.
            slices += [SplitSlice(one, None) for one in names if "/" not in one]
    return slices


def _numbers(term: str, bounds: str, reader: Reader, split: str) -> range:
    """Returns the numbers of the episodes within the brackets of a term like "train[:80%]"."""
    try:
        start, stop, unit = _parse_bounds(bounds)
    except ValueError:
        raise _syntax_error(term) from None
    total = reader.splits[split]
    shard_lengths = reader.shard_lengths(split)
    limit, noun = {
        "": (total, "episodes"),
        "%": (100, "percent"),
        "shard": (len(shard_lengths), "shards"),
    }[unit]
    if any(abs(bound or 0) > limit for bound in (start, stop)):
        raise InvalidArgumentError(f"split {term!r} goes beyond the {limit:,} {noun} of {split!r}")

    def episodes_before(bound: float | None) -> int | None:
        if bound is None:
            return None
        if unit == "shard":
            return sum(shard_lengths[: int(bound)])
        # As in TFDS, a half goes to the even neighbour, and a negative bound is rounded first.
        return round(bound * total / 100) if unit == "%" else int(bound)

    return range(total)[episodes_before(start) : episodes_before(stop)]


def _parse_bounds(text: str) -> tuple[float | None, float | None, str]:
    """Returns the start, the stop and the unit of text like "10%:20%", or raises ValueError."""
    parts = [part.strip() for part in text.split(":")]
    numbers: list[str | None] = []
    units = set()
    for part in parts:
        bound = _BOUND.fullmatch(part)
        if part and not bound:
            raise ValueError(f"{part} is no bound")
        numbers.append(bound["number"] if bound else None)
        units.add(bound["unit"] if bound else None)
    (unit,) = units - {None} or {""}  # One bound's unit is the other's too.
    convert = float if unit == "%" else int
    values = [None if number is None else convert(number) for number in numbers]
    if unit == "shard" and len(values) == 1:
        values.append((values[0] or 0) + 1 or None)
    start, stop = values
    return start, stop, unit or ""


def _syntax_error(split: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"split must be written like {_EXAMPLES}; got {split!r}")
