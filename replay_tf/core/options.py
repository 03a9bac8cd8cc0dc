"""What a buffer is made with, whichever class its user calls.

Each constructor makes one frozen `Options`. It also goes to actors and shards, and into a snapshot.
"""

import dataclasses
import os
from typing import Any

from replay_tf.core import limits, paths
from replay_tf.core.codecs import choice
from replay_tf.core.codecs.choice import CodecChoice, CodecLike
from replay_tf.core.errors import InvalidArgumentError
from replay_tf.core.limiting.settings import RateLimiter
from replay_tf.core.sampling.samplers import Prioritized, Sampler, Uniform
from replay_tf.core.snapshots.saving import Manifest, misfit
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import named
from replay_tf.core.spec.storage import COLUMN, SHARED, FramesLike
from replay_tf.core.spec.types import NestedSpec

KEEP_SAVES = 5
_NO_LIMIT = 1 << 62
_SCHEDULE = "schedule"  # What a snapshot has in place of a beta that is a function.


@dataclasses.dataclass(frozen=True, eq=False)
class Options:
    """The checked arguments of a buffer. `ReplayBuffer` documents them."""

    data_spec: NestedSpec
    capacity: int  # It is rounded down to a multiple of the streams.
    num_streams: int = 1
    sampler: Sampler = Uniform()
    codec: CodecLike = choice.AUTO
    frames: FramesLike | None = None
    history: int | None = None
    max_bytes: int | None = None
    rate_limiter: RateLimiter | None = None
    seed: int | None = None
    directory: Any = None  # It is given as any path, and becomes an absolute one, as a string.
    keep_saves: int | None = KEEP_SAVES
    layout: Layout = dataclasses.field(init=False)
    codecs: CodecChoice = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        layout = Layout(self.data_spec, self.frames, self.history)
        streams = limits.whole_number("num_streams", self.num_streams, 1, limits.MAX_STREAMS)
        steps = limits.whole_number("capacity", self.capacity, 1, limits.MAX_CAPACITY)
        if steps < streams:
            raise InvalidArgumentError(
                f"capacity must be at least one step for each of {streams:,} streams; got {steps:,}"
            )
        layout.check_add_size(streams)
        budget = self.max_bytes
        if budget is not None:
            least = _smallest_budget(layout, streams)
            budget = limits.whole_number("max_bytes", budget, least, _NO_LIMIT)
        # One step of every stream must fit an add, and a quarter of the budget.
        layout.limit_strings(min(limits.MAX_ADD_BYTES, (budget or _NO_LIMIT) // 4) // streams)
        if not isinstance(self.sampler, Uniform | Prioritized):
            raise InvalidArgumentError(
                f"sampler must be Uniform() or Prioritized(alpha, beta); got {self.sampler!r}"
            )
        codecs = CodecChoice(self.codec)
        directory, keep_saves = checked_directory(self.directory, self.keep_saves)
        vars(self).update(  # A frozen dataclass refuses plain assignments.
            capacity=steps - steps % streams,
            num_streams=streams,
            max_bytes=budget,
            directory=directory,
            keep_saves=keep_saves,
            layout=layout,
            codecs=codecs,
        )

    def __reduce__(self) -> tuple:
        given = {**vars(self), "codec": choice.picklable(self.codec)}
        return Options, tuple(given[field.name] for field in dataclasses.fields(self) if field.init)

    @property
    def stream_capacity(self) -> int:
        return self.capacity // self.num_streams

    @property
    def is_prioritized(self) -> bool:
        return isinstance(self.sampler, Prioritized)

    def checked_stream(self, stream: int) -> int:
        try:
            return limits.whole_number("stream", stream, 0, self.num_streams - 1)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(
                f"{error}. Streams count from 0, and the buffer has num_streams={self.num_streams}"
            ) from None

    def portable(self) -> "Options":
        """Returns options for an actor or a shard, which unpickle without TensorFlow."""
        return self.from_dict(self.to_dict(), codec=self.codec, is_portable=True)

    def to_dict(self) -> Manifest:
        """Returns what a snapshot keeps of them. It has no seed and no directory."""
        sampler = None
        if isinstance(self.sampler, Prioritized):
            beta = _SCHEDULE if callable(self.sampler.beta) else self.sampler.beta
            sampler = {"alpha": self.sampler.alpha, "beta": beta}
        return {
            "layout": self.layout.to_dict(),
            "num_streams": self.num_streams,
            "capacity": self.capacity,
            "max_bytes": self.max_bytes,
            "codec": self.codecs.name,
            "sampler": sampler,
            "rate_limiter": self.rate_limiter and dataclasses.asdict(self.rate_limiter),
        }

    @classmethod
    def from_dict(
        cls,
        manifest: Manifest,
        *,
        data_spec: NestedSpec | None = None,
        codec: CodecLike | None = None,
        sampler: Sampler | None = None,
        is_portable: bool = False,
    ) -> "Options":
        """Undoes `to_dict`. The keywords give what a snapshot cannot hold, or replace what it has.

        With `is_portable` there is no rate limiter, no schedule for beta and no class of TF-Agents.
        """
        stored = Layout.from_dict(manifest["layout"], known=data_spec is None and not is_portable)
        if data_spec is not None:
            _check_specs(Layout(data_spec), stored)
        if codec is None and not choice.is_built_in(manifest["codec"]):
            raise choice.missing_codec(manifest["codec"])
        limiter = None if is_portable else manifest["rate_limiter"]
        return cls(
            data_spec=stored.data_spec if data_spec is None else data_spec,
            capacity=manifest["capacity"],
            num_streams=manifest["num_streams"],
            sampler=_saved_sampler(manifest["sampler"], is_portable)
            if sampler is None
            else sampler,
            codec=manifest["codec"] if codec is None else codec,
            frames=stored.frames_argument(),
            history=stored.history,
            max_bytes=manifest["max_bytes"],
            rate_limiter=None if limiter is None else RateLimiter(**limiter),
        )

    def check_fit(self, manifest: Manifest) -> Layout:
        """Raises unless steps that were saved with those options can be restored with these.

        Returns the layout that they were saved in.
        """
        stored = Layout.from_dict(manifest["layout"])
        _check_specs(self.layout, stored)
        require_same("num_streams", self.num_streams, manifest["num_streams"])
        require_same("history", self.layout.history, stored.history)
        for mine, theirs in zip(self.layout.leaves, stored.leaves):
            if (mine.storage, theirs.storage) != (SHARED, COLUMN):
                require_same(f"frames= for {named(mine.path)}", mine.storage, theirs.storage)
        return stored


def checked_directory(
    directory: paths.PathLike | None, keep_saves: int | None
) -> tuple[str | None, int | None]:
    """Checks both arguments, and returns them with the directory as an absolute path."""
    if keep_saves is not None:
        keep_saves = limits.whole_number("keep_saves", keep_saves, 1, _NO_LIMIT)
    if directory is None:
        return None, keep_saves
    if os.name != "posix":
        raise InvalidArgumentError("directory= needs Linux or another POSIX system")
    if not directory or paths.is_url(paths.locate(directory)):
        raise InvalidArgumentError(
            f"directory must be a folder on the local disk; got {directory!r:.200}"
        )
    return os.path.realpath(paths.locate(directory)), keep_saves


def require_prioritized(is_prioritized: bool, user: str) -> None:
    if not is_prioritized:
        raise InvalidArgumentError(f"{user} needs a buffer made with sampler=Prioritized()")


def require_same(what: str, mine: object, saved: object) -> None:
    if mine != saved:
        raise misfit(f"{what} is {saved!r} in the snapshot, but {mine!r} in the buffer")


def _smallest_budget(layout: Layout, streams: int) -> int:
    """Returns the bytes of an empty buffer and four steps of each stream, if none compressed."""
    indexed_slots = layout.slots - sum(leaf.storage == SHARED for leaf in layout.leaves)
    step_bytes = layout.sampled_bytes + 64 * indexed_slots + 256
    return 65_536 + 4 * streams * step_bytes


def _check_specs(ours: Layout, stored: Layout) -> None:
    mine, theirs = ({leaf.path: leaf.spec for leaf in side.leaves} for side in (ours, stored))
    for path in {**theirs, **mine}:
        if mine.get(path) != theirs.get(path):
            raise misfit(
                f"{named(path)} is {theirs.get(path, 'missing')} in the snapshot, "
                f"but {mine.get(path, 'missing')} in the buffer"
            )
    if list(mine) != list(theirs):
        raise misfit(f"its fields come in the order {list(theirs)}, the buffer's as {list(mine)}")


def _saved_sampler(saved: Manifest | None, is_portable: bool) -> Sampler:
    if saved is None:
        return Uniform()
    if saved["beta"] != _SCHEDULE:
        return Prioritized(saved["alpha"], saved["beta"])
    if is_portable:
        return Prioritized(saved["alpha"], 0)
    raise InvalidArgumentError(
        "its beta was a schedule, which is not saved; pass it again as "
        f"sampler=Prioritized(alpha={saved['alpha']!r}, beta=...)"
    )
