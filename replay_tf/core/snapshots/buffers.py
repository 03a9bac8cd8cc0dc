"""A whole buffer as a snapshot: its settings, cursors, rows, priorities and frames."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Generator
from typing import Any

import numpy as np

from replay_tf.core.buffer import Buffer
from replay_tf.core.compression.codec import BUILT_IN, missing_codec
from replay_tf.core.errors import InvalidArgumentError, SnapshotError
from replay_tf.core.kernels.blocks import NEXT, OLDEST, OPEN_START
from replay_tf.core.kernels.rows import write_priorities
from replay_tf.core.limiter import Pace, RateLimiter
from replay_tf.core.sampling import samplers
from replay_tf.core.sampling.samplers import Prioritized, Sampler, Uniform, checked_priorities
from replay_tf.core.snapshots import frames
from replay_tf.core.snapshots.stream import (
    Body,
    Loader,
    Part,
    Reading,
    Snapshot,
    count_in,
    damaged,
    require_kind,
)
from replay_tf.core.spec import nests
from replay_tf.core.spec.arrays import ArraySpec
from replay_tf.core.spec.layout import Layout
from replay_tf.core.spec.nests import named
from replay_tf.core.state import Contents
from replay_tf.core.store.step_store import Storage
from replay_tf.core.support import limits

_KIND = "replay buffer"

_logger = logging.getLogger("replay_tf")
_SCHEDULE = "schedule"
_LARGEST_SPANS = 6  # Times what the steps need. A buffer's own stay under that.


def capture(buffer: Buffer) -> Snapshot:
    """The buffer as it is now. Writers are held up only while references are taken."""
    shape, width = buffer.shape, buffer.layout.row_bytes
    with buffer.lock:
        contents = buffer.contents
        steps = contents.storage.steps
        cursors = steps.rows.cursors[:, [OLDEST, NEXT, OPEN_START]]
        spans = contents.distribution.spans
        rows, priorities = Part(width * len(steps), steps.read_later(width)), steps.priorities()
        frame_manifest, frame_parts = frames.capture(contents.storage.frames)
        state = {
            "top_priority": float(steps.rows.top_priority[0]),
            "random": samplers.random_state(contents.random),
            "batches_drawn": contents.batches_drawn,
            "steps_sampled": contents.steps_sampled,
            "ignored_updates": contents.ignored_updates,
            "pace": dataclasses.asdict(buffer.pace()),
        }
    manifest = {
        "kind": _KIND,
        "layout": buffer.layout.describe(),
        "num_streams": shape.streams,
        "capacity": shape.capacity,
        "max_bytes": shape.max_bytes,
        "codec": buffer.codecs.name,
        "sampler": _described(buffer.sampler),
        "rate_limiter": buffer.throttle and dataclasses.asdict(buffer.throttle.limiter),
        "store": frame_manifest,
        **state,
    }
    parts = [Part.of(cursors), Part.of(spans), rows, Part.of(priorities), *frame_parts]
    return Snapshot(manifest, parts)


def restorer(buffer: Buffer, size: int) -> Loader:
    """A loader whose result is a function that puts the snapshot in `buffer`."""
    return Loader(size, functools.partial(_read_into, buffer))


def loader(size: int, **options: Any) -> Loader:
    """A loader whose result is a new buffer. It takes the keywords of `read_new`."""
    return Loader(size, functools.partial(read_new, **options))


def read_new(
    manifest: dict[str, Any],
    body: Body,
    *,
    data_spec: Any = None,
    codec: Any = None,
    sampler: Sampler | None = None,
    read_only: bool = False,
) -> Reading:
    """A `read_only` buffer has no rate limiter, and needs no schedule for beta."""
    require_kind(manifest, _KIND)
    stored = _stored_layout(manifest, known=data_spec is None and not read_only)
    if data_spec is not None:
        _check_specs(Layout(data_spec), stored)
    if codec is None and manifest["codec"] not in BUILT_IN:
        raise missing_codec(manifest["codec"])
    limiter = None if read_only else manifest["rate_limiter"]
    buffer = Buffer(
        stored.data_spec if data_spec is None else data_spec,
        manifest["capacity"],
        num_streams=manifest["num_streams"],
        sampler=_stored_sampler(manifest["sampler"], read_only) if sampler is None else sampler,
        codec=manifest["codec"] if codec is None else codec,
        frames=stored.frames_argument(),
        history=stored.history,
        max_bytes=manifest["max_bytes"],
        rate_limiter=None if limiter is None else RateLimiter(**limiter),
    )
    finish = yield from _read_into(buffer, manifest, body)

    def result() -> Buffer:
        finish()()
        return buffer

    return result


def _read_into(buffer: Buffer, manifest: dict[str, Any], body: Body) -> Reading:
    require_kind(manifest, _KIND)
    _check_fit(buffer, manifest)
    storage = buffer.new_storage()
    frame_reader = frames.FrameReader(storage.frames, manifest["store"], buffer.codecs)
    spans = yield from _read_rows(storage, manifest, body)
    had_priorities = manifest["sampler"] is not None
    priorities = body.array((len(storage.steps) * had_priorities,), np.float64, "priorities")
    yield priorities
    yield from frame_reader.read(body)

    def finish() -> Callable[[], None]:
        counted = storage.count_references(frame_reader.ids)
        if counted is None:
            raise damaged("a step is malformed")
        frame_reader.finish(*counted)
        if buffer.is_prioritized:
            _put_priorities(storage, priorities if had_priorities else None, manifest)
        elif had_priorities:
            _logger.warning("The snapshot's priorities are dropped: the buffer samples uniformly.")
        contents = _contents(buffer, storage, spans, manifest)
        pace = manifest["pace"]
        waits = (limits.real_number(name, pace[name], 0) for name in pace if "wait" in name)
        pace = Pace(count_in(pace, "inserts"), count_in(pace, "samples"), *waits)
        return functools.partial(buffer.replace, contents, pace)

    return finish


def _read_rows(
    storage: Storage, manifest: dict[str, Any], body: Body
) -> Generator[np.ndarray, None, np.ndarray]:
    """Returns the streams' spans."""
    streams, width = storage.shape.streams, storage.shape.layout.row_bytes
    cursors = body.array((streams, 3), np.int64, "cursors")
    yield cursors
    if "span" in manifest:  # Format 1 has one for all streams.
        spans = np.full(streams, count_in(manifest, "span"))
    else:
        spans = body.array((streams,), np.int64, "spans")
        yield spans
    oldest, end, open_start = cursors.T
    is_sound = (0 <= oldest) & (oldest <= end) & (end < (1 << 62) // streams)
    is_sound &= (0 <= open_start) & (open_start <= end) & ((oldest < end) | (open_start == end))
    if not is_sound.all():
        raise damaged("a stream's positions are out of range")
    body.claim(int((end - oldest).sum()) * width, "steps")
    storage.steps.lay_out(cursors)
    yield from storage.steps.fill(width)
    return spans


def _put_priorities(storage: Storage, priorities: np.ndarray | None, manifest: Any) -> None:
    top = limits.real_number("top_priority", manifest["top_priority"], 0, limits.MAX_PRIORITY)
    storage.steps.rows.top_priority[0] = top
    given = checked_priorities(top if priorities is None else priorities, len(storage.steps))
    write_priorities(storage.steps.rows, given)


def _contents(
    buffer: Buffer, storage: Storage, spans: np.ndarray, manifest: dict[str, Any]
) -> Contents:
    saved_steps, room = len(storage.steps), buffer.shape.stream_capacity
    if storage.steps.lengths().max() > room:
        storage.keep_newest(room)
    random = samplers.restored_random(manifest["random"])
    contents = Contents(storage, buffer.sampler, random, spans.clip(1, room))
    contents.distribution.shrink(_LARGEST_SPANS)
    contents.batches_drawn = count_in(manifest, "batches_drawn")
    contents.steps_sampled = count_in(manifest, "steps_sampled")
    contents.ignored_updates = count_in(manifest, "ignored_updates")
    contents.tidy([book for book, *_ in storage.frames.closed_books()])
    if len(storage.steps) < saved_steps:
        _logger.warning(
            "The snapshot holds %d steps, more than the buffer has room for; kept the newest %d.",
            saved_steps,
            len(storage.steps),
        )
    return contents


def _stored_layout(manifest: dict[str, Any], known: bool = False) -> Layout:
    described = manifest["layout"]
    spec = nests.rebuilt(described["spec"], ArraySpec.described, known=known)
    return Layout(spec, dict(described["frames"]), described["history"])


def _check_fit(buffer: Buffer, manifest: dict[str, Any]) -> None:
    ours, stored = buffer.layout, _stored_layout(manifest)
    _check_specs(ours, stored)
    differences = [
        ("num_streams", buffer.shape.streams, manifest["num_streams"]),
        ("history", ours.history, stored.history),
        *(
            (f"frames= for {named(mine.path)}", mine.storage, theirs.storage)
            for mine, theirs in zip(ours.leaves, stored.leaves)
        ),
    ]
    for what, mine, theirs in differences:
        if mine != theirs:
            raise misfit(f"{what} is {theirs!r} in the snapshot, but {mine!r} in the buffer")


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


def misfit(detail: str) -> SnapshotError:
    return SnapshotError(f"the snapshot does not fit the buffer: {detail}")


def _described(sampler: Sampler) -> dict[str, Any] | None:
    if isinstance(sampler, Uniform):
        return None
    return {"alpha": sampler.alpha, "beta": _SCHEDULE if callable(sampler.beta) else sampler.beta}


def _stored_sampler(described: Any, read_only: bool) -> Sampler:
    if described is None:
        return Uniform()
    if described["beta"] != _SCHEDULE:
        return Prioritized(described["alpha"], described["beta"])
    if read_only:
        return Prioritized(described["alpha"], 0)
    raise InvalidArgumentError(
        "its beta was a schedule, which is not saved; pass it again as "
        f"sampler=Prioritized(alpha={described['alpha']!r}, beta=...)"
    )
