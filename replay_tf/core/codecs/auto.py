"""What `codec="auto"` does with a frame.

It takes the first of these codecs whose payload is short enough. Those that decode faster come
first.

    copy runs     within max(pixels / 6, min(70% of the latest payload of differences, 45% of the
                  frame)) bytes; where differences do not apply, within 45% of the frame
    differences   within 80% of the frame, for images of 8-bit or 16-bit integers
    zstd          within 80% of the frame
    none          otherwise

A codec that keeps failing is tried ever more rarely, so noise costs little time. The first two
share a dictionary. `dictionaries.py` has the rules for adding a frame to that and for replacing it,
and `palettes/choice.py` those for turning an image into codes first.
"""

from replay_tf.core.codecs.codec import LENGTH, TOO_LONG, UNCOMPRESSED, Codec, Encoded, StagedFrame
from replay_tf.core.codecs.dictionaries import DictionaryWriter, DriftDetector
from replay_tf.core.codecs.differences.codec import Predictor
from replay_tf.core.codecs.differences.residuals import GREY, KINDS
from replay_tf.core.codecs.palettes.palette import Palette

_GOOD_RUNS = 1 / 6  # Runs within so many bytes a pixel are taken without trying another codec.
_MAX_RUNS_SHARE = 0.45  # This and the next are shares of a frame's size.
_MAX_PAYLOAD_SHARE = 0.8
# Runs that are not good are many and short, and decode more slowly than differences. So they must
# be within this share of the latest differences. That limit decays with each attempt, until runs
# fail and differences are measured again.
_RUNS_OVER_DIFFERENCES = 0.7
_LIMIT_DECAY = 0.998

_TRUSTED_STREAK = 64  # After runs succeed so often in a row, a failure suggests a new screen.
_AVERAGED_FRAMES = 1024  # The moving average of payloads' lengths is over about so many.
_MOST_SKIPS = 64


class Backoff:
    """Spaces out the attempts at something that keeps failing.

    After `free_failures` in a row, it skips 1, 3, 7 and at last 64 turns between attempts. Each
    success ends that, and earns one more free failure, up to `most_credit` of them.
    """

    def __init__(self, free_failures: int, most_credit: int = 0) -> None:
        self._free_failures = free_failures
        self._most_credit = most_credit
        self._failures = 0  # It is negative while there is credit.
        self._turns_to_skip = 0

    @property
    def is_failing(self) -> bool:
        return self._failures > self._free_failures

    def take_turn(self) -> bool:
        """Counts a turn, and returns whether to make an attempt in it."""
        self._turns_to_skip -= 1
        return self._turns_to_skip < 0

    def record(self, success: bool) -> None:
        """Takes note of how an attempt went."""
        if not success:
            self._failures = min(self._failures + 1, self._free_failures + 30)
            doublings = max(self._failures - self._free_failures, 0)
            self._turns_to_skip = min(2**doublings - 1, _MOST_SKIPS)
        elif self._failures > -self._most_credit:
            self._failures = max(min(self._failures, 0) - 1, -self._most_credit)
            self._turns_to_skip = 0


class AutoEncoder:
    """Chooses a codec for each frame of one size, and writes those frames' dictionaries.

    Args:
        frame_bytes: The size of the frames.
        capacity: How many references a dictionary holds. With 0, only `fallback` is tried.
        predictor: The encoder of differences, if the frames are images that it suits.
        fallback: The codec for frames that suit neither runs nor differences.
        palette: The palette that each dictionary gets, if the frames are its codes.
    """

    def __init__(
        self,
        frame_bytes: int,
        capacity: int,
        predictor: Predictor | None,
        fallback: Codec,
        palette: Palette | None = None,
    ) -> None:
        self._capacity = capacity
        self._predictor = predictor
        self._fallback = fallback
        self._palette = palette
        self.writer: DictionaryWriter | None = None  # The first frame starts a dictionary.
        self._drift = DriftDetector(frame_bytes * capacity)

        # These are lengths of payloads.
        self._max_payload_bytes = int(frame_bytes * _MAX_PAYLOAD_SHARE)
        self._good_runs_bytes = self._max_runs_bytes = int(frame_bytes * _MAX_RUNS_SHARE)
        if predictor:
            self._good_runs_bytes = int(frame_bytes / KINDS[predictor.kind].channels * _GOOD_RUNS)
        self._runs_limit: float = self._good_runs_bytes
        self._average_length = 0.0

        self._runs_backoff = Backoff(free_failures=8, most_credit=512)
        self._differences_backoff = Backoff(free_failures=4)
        self._fallback_backoff = Backoff(free_failures=4)
        self._references_backoff = Backoff(free_failures=2)  # For frames that runs failed on.
        self._runs_streak = 0
        # Grey games mostly do well on the dictionary alone, so they start with the quicker search.
        self._searches_within_frames = predictor is None or predictor.kind != GREY

    def writers(self) -> list[DictionaryWriter]:
        return [self.writer] if self.writer else []

    def encode(self, frame: StagedFrame) -> Encoded:
        encoded = self._try_dictionary(frame) if self._capacity else None
        return encoded or self._try_fallback(frame)

    def _try_dictionary(self, frame: StagedFrame) -> Encoded | None:
        """Tries runs and then differences, unless the frame becomes a reference itself."""
        writer = self.writer
        if writer is None:
            return self._start_dictionary(frame)
        is_filling = not writer.is_full

        tries_runs = self._runs_backoff.take_turn()
        encoded = self._try_runs(writer, frame) if tries_runs else None
        if is_filling and self._choose_as_reference(writer, encoded, tries_runs):
            return self._add_reference(writer, frame)
        encoded = encoded or self._try_differences(writer, frame)

        if self._record_length(encoded[LENGTH] if encoded else frame.size, is_filling):
            return self._start_dictionary(frame)
        return encoded

    def _record_length(self, length: int, is_filling: bool) -> bool:
        """Takes note of a payload's length, and returns whether to replace the dictionary."""
        # An old dictionary that does badly should be replaced, and a wider search would hide that.
        if not self._searches_within_frames and self._drift.is_new:
            self._average_length += (length - self._average_length) / _AVERAGED_FRAMES
            self._searches_within_frames = self._average_length > self._good_runs_bytes
        if is_filling:
            self._drift.record_while_filling(length)
            return False
        limit = self._max_runs_bytes if self._searches_within_frames else self._good_runs_bytes
        return self._drift.record_when_full(length, limit)

    def _try_runs(self, writer: DictionaryWriter, frame: StagedFrame) -> Encoded | None:
        if self._searches_within_frames:
            writer.runs.search_frames_too()
        self._runs_limit *= _LIMIT_DECAY
        limit = max(int(self._runs_limit), self._good_runs_bytes)
        length = writer.runs.encode(frame, writer.references, limit)
        self._runs_backoff.record(length != TOO_LONG)
        if length == TOO_LONG:
            self._runs_streak = 0
            return None
        self._runs_streak += 1
        if self._runs_streak == _TRUSTED_STREAK:
            self._references_backoff.record(success=True)
        return frame.payload_address, length, writer.runs.codec

    def _try_differences(self, writer: DictionaryWriter, frame: StagedFrame) -> Encoded | None:
        if not (self._predictor and self._differences_backoff.take_turn()):
            return None
        length = self._predictor.encode(frame, writer.references, self._max_payload_bytes)
        self._differences_backoff.record(length != TOO_LONG)
        if length == TOO_LONG:
            self._runs_limit = self._max_runs_bytes
            return None
        self._runs_limit = min(length * _RUNS_OVER_DIFFERENCES, self._max_runs_bytes)
        return frame.payload_address, length, self._predictor.codec(writer.dictionary)

    def _try_fallback(self, frame: StagedFrame) -> Encoded:
        if not self._fallback_backoff.take_turn():
            return frame.address, frame.size, UNCOMPRESSED
        address, length, codec = self._fallback.encode_or_keep(frame, self._max_payload_bytes)
        self._fallback_backoff.record(codec is not UNCOMPRESSED)
        return address, length, codec

    def _choose_as_reference(
        self, writer: DictionaryWriter, as_runs: Encoded | None, tried_runs: bool
    ) -> bool:
        """Decides whether a frame joins a dictionary that has room for it, and notes the turn."""
        if as_runs:
            return writer.is_worth_adding(as_runs[LENGTH])
        differences_work = self._predictor and not self._differences_backoff.is_failing
        if not (tried_runs or differences_work):
            return False  # The frames are noise, which references would not help.
        # The frame may be a new screen, which runs will suit once it is a reference. Each such
        # attempt counts as a failure until a streak of runs shows otherwise. A camera never has
        # one, so it adds references ever more rarely, and differences are taken from those.
        is_due = self._references_backoff.take_turn()
        if is_due:
            self._references_backoff.record(success=False)
        return is_due

    def _add_reference(self, writer: DictionaryWriter, frame: StagedFrame) -> Encoded | None:
        """Adds a frame to the dictionary, and encodes it as runs from there."""
        writer.add_reference(frame)
        length = writer.runs.encode(frame, writer.references, self._max_runs_bytes)
        return None if length == TOO_LONG else (frame.payload_address, length, writer.runs.codec)

    def _start_dictionary(self, first: StagedFrame) -> Encoded | None:
        writer = DictionaryWriter(first.size, self._capacity)
        writer.dictionary.palette = self._palette
        encoded = self._add_reference(writer, first)
        self._drift = self._drift.for_next_dictionary(self._max_runs_bytes)
        self._runs_backoff.record(success=True)
        self.writer = writer
        return encoded
