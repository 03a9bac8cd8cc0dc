"""Turns frames into payloads, choosing for each the codec that suits it."""

from replay_tf.core.compression.choice import AUTO, CodecChoice
from replay_tf.core.compression.codec import UNCOMPRESSED, Book, Codec, StagedFrame
from replay_tf.core.compression.copy_runs import LARGEST_BUDGET, BookWriter, book_capacity

Encoded = tuple[int, int, Codec]  # A payload's address and length, and its codec.

_SMALLEST_COMPRESSED = 64
# Runs decode ten times as fast as zstd, so they are kept until they are this share of the frame.
_WORST_RUNS = 0.45
_WORST_ZSTD = 0.8
_LONGEST_BACKOFF = 64
_TRUSTED_STREAK = 64  # After so many successes, a failure is taken for a new kind of screen.
_FRESH_FRAMES = 2048  # After a book fills, these show what its payloads should cost.
_DRIFT_TOLERANCE = 1.25


class _Backoff:
    """Spaces out attempts at something that keeps failing."""

    def __init__(self, patience: int) -> None:
        self._patience = patience
        self._failures = self._skips = 0

    def is_due(self) -> bool:
        self._skips -= 1
        return self._skips < 0

    def record(self, success: bool) -> int:
        """Returns how many attempts will now be skipped."""
        self._failures = 0 if success else min(self._failures + 1, self._patience + 30)
        self._skips = min(2 ** max(self._failures - self._patience, 0) - 1, _LONGEST_BACKOFF)
        return self._skips


class _AutoEncoder:
    """For frames of one size: copy runs where they do well, else zstd, else nothing."""

    def __init__(self, frame_bytes: int, capacity: int, fallback: Codec) -> None:
        self._frame_bytes, self._capacity, self._fallback = frame_bytes, capacity, fallback
        self._limit = int(frame_bytes * _WORST_RUNS)
        self._runs = _Backoff(patience=8)
        self._zstd = _Backoff(patience=4)
        self._rescues = _Backoff(patience=2)
        self.writer: BookWriter | None = None
        self._streak = 0
        self._forget_costs()

    def encode(self, frame: StagedFrame) -> Encoded:
        if self._capacity and self._runs.is_due() and (encoded := self._as_runs(frame)):
            return encoded
        if self._zstd.is_due():
            encoded = _compressed(frame, self._fallback, int(frame.size * _WORST_ZSTD))
            self._zstd.record(encoded[2] is not UNCOMPRESSED)
            return encoded
        return frame.address, frame.size, UNCOMPRESSED

    def _as_runs(self, frame: StagedFrame) -> Encoded | None:
        writer = self.writer or self._open_book(frame)
        length = writer.encode(frame, self._limit)
        skips = self._runs.record(length >= 0)
        self._streak = self._streak + 1 if length >= 0 else 0
        if self._streak == _TRUSTED_STREAK:
            self._rescues.record(True)
        if writer.is_full:
            # The frames that a failure makes us skip will not get runs either.
            if self._has_drifted(length if length >= 0 else frame.size * (1 + skips)):
                writer = self._open_book(frame)
                length = writer.encode(frame, self._limit)
        elif writer.wants(length) if length >= 0 else self._is_rescue_due():
            writer.add_reference(frame)
            length = writer.encode(frame, self._limit)
        return (frame.payload_address, length, writer.codec) if length >= 0 else None

    def _is_rescue_due(self) -> bool:
        """A new kind of screen, or one that no book can help? Finds out, ever more rarely."""
        is_due = self._rescues.is_due()
        if is_due:
            self._rescues.record(False)
        return is_due

    def _open_book(self, first: StagedFrame) -> BookWriter:
        writer = BookWriter(self._frame_bytes, self._capacity)
        writer.add_reference(first)
        self._forget_costs()
        self._runs.record(True)
        self.writer = writer
        return writer

    def _forget_costs(self) -> None:
        self._frames_seen = 0
        self._fresh_cost = self._excess = 0.0

    def _has_drifted(self, cost: int) -> bool:
        """A cumulative-sum test of payload lengths against those just after the book filled."""
        self._frames_seen += 1
        if self._frames_seen <= _FRESH_FRAMES:
            self._fresh_cost += (cost - self._fresh_cost) / self._frames_seen
        # A book that never fitted must go too: the screens may have changed as it filled.
        fair_cost = min(self._fresh_cost * _DRIFT_TOLERANCE, self._limit)
        self._excess = max(self._excess + cost - fair_cost, 0.0)
        # It goes once the excess has cost as much as a new book will.
        return self._excess > self._frame_bytes * self._capacity


class FrameEncoder:
    """Encodes frames of any size with one of the choices for `codec=`. Not thread-safe."""

    def __init__(self, choice: CodecChoice, book_budget: int = LARGEST_BUDGET) -> None:
        self.choice, self._codec = choice, choice.general
        self._is_auto = choice.name == AUTO
        self._book_budget = book_budget
        self._by_size: dict[int, _AutoEncoder] = {}

    def encode(self, frame: StagedFrame) -> Encoded:
        """The payload lies in `frame`, and is valid until that is filled again."""
        if frame.size in self._by_size:
            return self._by_size[frame.size].encode(frame)
        if frame.size < _SMALLEST_COMPRESSED:
            return frame.address, frame.size, UNCOMPRESSED
        if not self._is_auto:
            return _compressed(frame, self._codec, frame.size - 1)
        capacity = book_capacity(frame.size, self._book_budget)
        self._by_size[frame.size] = _AutoEncoder(frame.size, capacity, self._codec)
        return self.encode(frame)

    def open_books(self) -> list[Book]:
        return [writer.book for writer in self.writers()]

    def writers(self) -> list[BookWriter]:
        return [auto.writer for auto in list(self._by_size.values()) if auto.writer]


def _compressed(frame: StagedFrame, codec: Codec, limit: int) -> Encoded:
    length = codec.encode(frame, limit)
    if length < 0:
        return frame.address, frame.size, UNCOMPRESSED
    return frame.payload_address, length, codec
