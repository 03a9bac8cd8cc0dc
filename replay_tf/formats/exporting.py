"""Writes what buffers hold as a dataset."""

from collections.abc import Iterator, Sequence
from typing import Any

from tqdm import tqdm

from replay_tf.core.buffer import Buffer, buffer_of
from replay_tf.core.errors import NotEnoughDataError
from replay_tf.core.support.file_system import Location, PathLike, locate
from replay_tf.formats.reader import Piece, steps_per_piece


def export_dataset(buffer: Any, path: PathLike, *, progress: bool = False) -> None:
    """Writes every stored step to a new folder as RLDS, losslessly and atomically."""
    export_shards([buffer_of(buffer, "export_dataset")], locate(path), progress)


def export_shards(shards: Sequence[Buffer], target: Location, progress: bool) -> tuple[int, int]:
    """As one dataset. It returns how many episodes and steps that has."""
    from replay_tf.formats.rlds_shards import INFO_FILE  # Only now is the extra needed.
    from replay_tf.formats.rlds_writer import RldsWriter

    writer, steps = RldsWriter(shards[0].layout, target), 0
    total = sum(shard.size() for shard in shards)
    with (
        target.new_folder(last=INFO_FILE) as folder,
        tqdm(desc="exporting", total=total, unit=" steps", disable=not progress) as bar,
    ):

        def counted_pieces() -> Iterator[Piece]:
            nonlocal steps
            for shard in shards:
                for piece in _pieces(shard):
                    yield piece
                    steps += piece.steps
                    bar.update(piece.steps)

        episodes = writer.write(counted_pieces(), folder)
        if not episodes:
            raise NotEnoughDataError("the buffer holds no steps to export")
    return episodes, steps


def _pieces(buffer: Buffer) -> Iterator[Piece]:
    """A long episode is never decoded whole."""
    paths = buffer.layout.nest.paths()
    size = steps_per_piece(leaf.sampled_spec for leaf in buffer.layout.leaves)
    stretches = buffer.stored_episodes()
    beginnings = {(stretch.stream, stretch.positions.start) for stretch in stretches}
    parts = (
        stretch._replace(positions=stretch.positions[start : start + size])
        for stretch in stretches
        for start in range(0, len(stretch.positions), size)
    )
    reached = None
    for part, leaves in buffer.read_stretches(parts):  # It passes over what has been evicted.
        place = part.stream, part.positions.start
        yield Piece(dict(zip(paths, leaves)), place == reached and place not in beginnings)
        reached = part.stream, part.positions.stop
