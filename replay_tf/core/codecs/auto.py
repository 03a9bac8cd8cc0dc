"""What `codec="auto"` does: copy runs, else differences, else zstd, else nothing."""

from replay_tf.core.codecs.codec import UNCOMPRESSED, Codec, Encoded, StagedFrame
from replay_tf.core.codecs.dictionaries import DictionaryWriter
from replay_tf.core.codecs.differences import Predictor
from replay_tf.core.codecs.palettes.palette import Palette
from replay_tf.core.codecs.residuals import GREY, KINDS

_GOOD_RUNS = 1 / 6  # Bytes a pixel, within which no other codec is tried.
_WORST_RUNS, _WORST_PAYLOAD = 0.45, 0.8  # Shares of a frame's size.
# Runs that are longer than good are many and short, and decode more slowly than differences. They
# must beat the latest of those by this factor, which fades, so that it is measured again.
_RUNS_HANDICAP, _FADING = 0.7, 0.998

_LONGEST_BACKOFF = 64
_MOST_GOODWILL = 512
_TRUSTED_STREAK = 64  # After so many successes, a failure is taken for a new kind of screen.
_USUAL_FRAMES = 1024
_FRESH_FRAMES = 2048  # After a dictionary fills, these show what its payloads should cost.
_DRIFT_TOLERANCE = 1.25
_JUMP_TOLERANCE = 2.5  # Over what payloads cost while the dictionary filled.
_MOST_RELUCTANCE = 64


class Backoff:
    """Spaces out attempts at something that keeps failing.

    Each success, up to `goodwill` of them, excuses one more failure.
    """

    def __init__(self, patience: int, goodwill: int = 0) -> None:
        self._patience, self._goodwill = patience, goodwill
        self._failures = self._skips = 0

    @property
    def is_failing(self) -> bool:
        return self._failures > self._patience

    def is_due(self) -> bool:
        self._skips -= 1
        return self._skips < 0

    def record(self, success: bool) -> None:
        if not success:
            self._failures = min(self._failures + 1, self._patience + 30)
            self._skips = min(2 ** max(self._failures - self._patience, 0) - 1, _LONGEST_BACKOFF)
        elif self._failures > -self._goodwill:
            self._failures, self._skips = max(min(self._failures, 0) - 1, -self._goodwill), 0


class AutoEncoder:
    """For frames of one size. Its dictionary holds up to `capacity` of them.

    If the frames are a palette's codes, each of its dictionaries gets that `palette`.
    """

    def __init__(
        self,
        frame_bytes: int,
        capacity: int,
        predictor: Predictor | None,
        fallback: Codec,
        palette: Palette | None = None,
    ) -> None:
        self._frame_bytes, self._capacity = frame_bytes, capacity
        self._predictor, self._fallback = predictor, fallback
        self._palette = palette
        self._worst_runs = int(frame_bytes * _WORST_RUNS)
        self._good_runs = self._worst_runs
        if predictor:
            self._good_runs = int(frame_bytes / KINDS[predictor.kind].channels * _GOOD_RUNS)
        self._runs_limit: float = self._good_runs
        self._runs = Backoff(patience=8, goodwill=_MOST_GOODWILL)
        self._differences, self._zstd = Backoff(patience=4), Backoff(patience=4)
        self._rescues = Backoff(patience=2)
        # Grey games do well enough on their dictionary, and so start with the quicker search.
        self._searches_frames = predictor is None or predictor.kind != GREY
        self._usual_cost = 0.0
        self.writer: DictionaryWriter | None = None
        self._streak, self._reluctance = 0, 1
        self._forget_costs()

    def writers(self) -> list[DictionaryWriter]:
        return [self.writer] if self.writer else []

    def encode(self, frame: StagedFrame) -> Encoded:
        if self._capacity and (encoded := self._with_dictionary(frame)):
            return encoded
        if self._zstd.is_due():
            encoded = self._fallback.encoded(frame, int(frame.size * _WORST_PAYLOAD))
            self._zstd.record(encoded[2] is not UNCOMPRESSED)
            return encoded
        return frame.address, frame.size, UNCOMPRESSED

    def _with_dictionary(self, frame: StagedFrame) -> Encoded | None:
        if (writer := self.writer) is None:
            return self._open_dictionary(frame)
        tries_runs, is_full = self._runs.is_due(), writer.is_full
        if not tries_runs and (not self._predictor or self._differences.is_failing):
            encoded = None  # Noise, which references would not help.
        else:
            encoded = self._as_runs(writer, frame) if tries_runs else None
            if not is_full and (writer.wants(encoded[1]) if encoded else self._is_rescue_due()):
                return self._as_reference(writer, frame)
        encoded = encoded or self._as_differences(writer, frame)
        cost = encoded[1] if encoded else frame.size
        # An old dictionary that does badly is replaced instead. The search would hide that it is stale.
        if not self._searches_frames and self._frames_seen < _FRESH_FRAMES:
            self._usual_cost += (cost - self._usual_cost) / _USUAL_FRAMES
            self._searches_frames = self._usual_cost > self._good_runs
        if not is_full:
            self._filling_frames += 1
            self._filling_bytes += cost
        return self._open_dictionary(frame) if is_full and self._has_drifted(cost) else encoded

    def _as_runs(self, writer: DictionaryWriter, frame: StagedFrame) -> Encoded | None:
        if self._searches_frames:
            writer.runs.search_frames_too()
        self._runs_limit *= _FADING
        limit = max(int(self._runs_limit), self._good_runs)
        length = writer.runs.encode(frame, writer.references, limit)
        self._runs.record(length >= 0)
        self._streak = self._streak + 1 if length >= 0 else 0
        if self._streak == _TRUSTED_STREAK:
            self._rescues.record(True)
        return (frame.payload_address, length, writer.runs.codec) if length >= 0 else None

    def _as_differences(self, writer: DictionaryWriter, frame: StagedFrame) -> Encoded | None:
        if not (self._predictor and self._differences.is_due()):
            return None
        length = self._predictor.encode(frame, writer.references, int(frame.size * _WORST_PAYLOAD))
        self._differences.record(length >= 0)
        to_beat = length if length >= 0 else frame.size
        self._runs_limit = min(to_beat * _RUNS_HANDICAP, self._worst_runs)
        if length < 0:
            return None
        return frame.payload_address, length, self._predictor.codec(writer.dictionary)

    def _as_reference(self, writer: DictionaryWriter, frame: StagedFrame) -> Encoded | None:
        writer.add_reference(frame)
        length = writer.runs.encode(frame, writer.references, self._worst_runs)
        return (frame.payload_address, length, writer.runs.codec) if length >= 0 else None

    def _is_rescue_due(self) -> bool:
        """A new kind of screen, or one that runs cannot help? Finds out, ever more rarely.

        For a camera, these rare frames are the references that differences are taken from.
        """
        is_due = self._rescues.is_due()
        if is_due:
            self._rescues.record(False)
        return is_due

    def _open_dictionary(self, first: StagedFrame) -> Encoded | None:
        writer = DictionaryWriter(first.size, self._capacity)
        writer.dictionary.palette = self._palette
        encoded = self._as_reference(writer, first)
        never_fitted = self._fresh_cost > self._worst_runs
        self._reluctance = min(2 * self._reluctance, _MOST_RELUCTANCE) if never_fitted else 1
        self._forget_costs()
        self._runs.record(True)
        self.writer = writer
        return encoded

    def _forget_costs(self) -> None:
        self._frames_seen = self._filling_frames = self._filling_bytes = 0
        self._fresh_cost = self._excess = 0.0

    def _has_drifted(self, cost: int) -> bool:
        """A cumulative-sum test of payload lengths against those just after the dictionary filled."""
        self._frames_seen += 1
        if self._frames_seen <= _FRESH_FRAMES:
            self._fresh_cost += (cost - self._fresh_cost) / self._frames_seen
        # A dictionary that never fitted must go too: the screens may have changed as it filled.
        most: float = self._worst_runs if self._searches_frames else self._good_runs
        if self._filling_frames >= _FRESH_FRAMES:
            most = min(most, self._filling_bytes / self._filling_frames * _JUMP_TOLERANCE)
        fair_cost = min(self._fresh_cost * _DRIFT_TOLERANCE, most)
        self._excess = max(self._excess + cost - fair_cost, 0.0)
        # It goes once the excess has cost as much as a new dictionary will, or more if the last did too.
        return self._excess > self._frame_bytes * self._capacity * self._reluctance
