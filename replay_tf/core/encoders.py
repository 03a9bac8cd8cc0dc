"""Turns frames into payloads, choosing for each the scheme that suits it."""

from replay_tf.core import codecs
from replay_tf.core.books import Book, BookWriter, book_capacity
from replay_tf.core.codecs import Codec, CodecSet
from replay_tf.core.kernels.runs import MAX_BOOK_BYTES
from replay_tf.core.staging import StagedFrame

Scheme = Book | Codec | None  # What it takes to decode a payload. None: it is the frame itself.
Encoded = tuple[int, int, Scheme]  # A payload's address and length, and its scheme.

_SMALLEST_COMPRESSED = 64
# Runs decode ten times as fast as zstd, so they are kept until they are this share of the frame.
_WORST_RUNS = 0.45
_WORST_ZSTD = 0.8
_LONGEST_BACKOFF = 64
_DRIFT_WINDOW = 256
_DRIFT_TOLERANCE = 1.25
_BOOK_PRICE = 1.0  # In books: the excess that payloads must have cost before one is replaced.


class _Backoff:
    """Spaces out attempts at something that keeps failing."""

    def __init__(self, patience: int, longest: int) -> None:
        self._patience, self._longest = patience, longest
        self._failures = self._skips = 0

    def is_due(self) -> bool:
        self._skips -= 1
        return self._skips < 0

    def record(self, success: bool) -> None:
        self._failures = 0 if success else min(self._failures + 1, self._patience + 30)
        self._skips = min(2 ** max(self._failures - self._patience, 0) - 1, self._longest)


class _AutoEncoder:
    """For frames of one size: copy runs where they do well, else zstd, else nothing."""

    def __init__(self, frame_bytes: int, capacity: int, fallback: Codec) -> None:
        self._frame_bytes, self._capacity, self._fallback = frame_bytes, capacity, fallback
        self._limit = int(frame_bytes * _WORST_RUNS)
        self._runs = _Backoff(patience=8, longest=_LONGEST_BACKOFF)
        self._zstd = _Backoff(patience=4, longest=_LONGEST_BACKOFF)
        self._rescues = _Backoff(patience=2, longest=_LONGEST_BACKOFF)
        self.writer: BookWriter | None = None
        self._forget_costs()

    def encode(self, frame: StagedFrame) -> Encoded:
        if self._capacity and self._runs.is_due():
            writer = self.writer or self._open_book(frame)
            length = writer.encode(frame, self._limit)
            self._runs.record(length >= 0)
            if length < 0:
                # A new kind of screen, or one that no book can help: find out, ever more rarely.
                wanted = self._rescues.is_due()
                if wanted:
                    self._rescues.record(False)
            else:
                wanted = writer.wants(length)
            if writer.is_full and self._has_drifted(length if length >= 0 else frame.size):
                writer = self._open_book(frame)
                length = writer.encode(frame, self._limit)
            elif wanted and not writer.is_full:
                writer.add_reference(frame)
                length = writer.encode(frame, self._limit)
            if length >= 0:
                return frame.payload_address, length, writer.book
        if self._zstd.is_due():
            encoded = _compressed(frame, self._fallback, int(frame.size * _WORST_ZSTD))
            self._zstd.record(encoded[2] is not None)
            return encoded
        return frame.address, frame.size, None

    def _open_book(self, first: StagedFrame) -> BookWriter:
        writer = BookWriter(self._frame_bytes, self._capacity)
        writer.add_reference(first)
        self._forget_costs()
        self._rescues.record(True)
        self.writer = writer
        return writer

    def _forget_costs(self) -> None:
        self._frames_seen = 0
        self._fresh_cost = self._excess = 0.0

    def _has_drifted(self, cost: int) -> bool:
        """A cumulative-sum test of payload lengths against those just after the book filled."""
        self._frames_seen += 1
        if self._frames_seen <= 8 * _DRIFT_WINDOW:
            self._fresh_cost += (cost - self._fresh_cost) / self._frames_seen
        # A book that never fitted must go too: the screens may have changed as it filled.
        fair_cost = min(self._fresh_cost * _DRIFT_TOLERANCE, self._limit)
        self._excess = max(self._excess + cost - fair_cost, 0.0)
        return self._excess > _BOOK_PRICE * self._frame_bytes * self._capacity


class FrameEncoder:
    """Encodes frames of any size with one of the choices for `codec=`. Not thread-safe."""

    def __init__(self, codec_set: CodecSet, book_budget: int = MAX_BOOK_BYTES) -> None:
        self._codec = codec_set.general
        self._is_auto = codec_set.name == codecs.AUTO
        self._book_budget = book_budget
        self._by_size: dict[int, _AutoEncoder] = {}

    def encode(self, frame: StagedFrame) -> Encoded:
        """The payload lies in `frame`, and is valid until that is filled again."""
        if frame.size in self._by_size:
            return self._by_size[frame.size].encode(frame)
        if self._codec is None or frame.size < _SMALLEST_COMPRESSED:
            return frame.address, frame.size, None
        if not self._is_auto:
            return _compressed(frame, self._codec, frame.size - 1)
        capacity = book_capacity(frame.size, self._book_budget)
        self._by_size[frame.size] = _AutoEncoder(frame.size, capacity, self._codec)
        return self.encode(frame)

    def open_books(self) -> list[Book]:
        return [writer.book for writer in self._writers()]

    def table_bytes(self) -> int:
        return sum(writer.table_bytes for writer in self._writers())

    def _writers(self) -> list[BookWriter]:
        return [auto.writer for auto in list(self._by_size.values()) if auto.writer]


def _compressed(frame: StagedFrame, codec: Codec, limit: int) -> Encoded:
    payload = codec.compress(frame.data)
    if not 0 < len(payload) <= limit:
        return frame.address, frame.size, None
    frame.payload[: len(payload)] = payload
    return frame.payload_address, len(payload), codec
