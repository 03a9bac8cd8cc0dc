"""Decodes the frames of an MP4 file by their numbers, through PyAV."""

import contextlib
import itertools
from collections.abc import Iterator

import numpy as np

from replay_tf.core import limits, paths
from replay_tf.formats.errors import needing_extra

with needing_extra():
    import av
    from av.video.reformatter import VideoReformatter

_SIZE_LIMIT = {"max_pixels": str(limits.MAX_FRAME_BYTES // 3)}
# Without these, the decoders fill in what is damaged, or take zeros for a part of the picture.
_STRICTNESS = {"err_detect": "explode", "strict": "strict"}


class Video:
    """An open video whose frames have this shape, (height, width, 3), and are numbered from 0.

    It lists the time of every frame as it opens, without decoding any. Each decoded frame must
    then have the time of the one that was asked for, so that a lost frame never shifts the others.
    Whatever is wrong with the file is a `ValueError` or one of PyAV's errors.
    """

    def __init__(self, file: str, image_shape: tuple[int, ...]) -> None:
        self.file = file
        self._image_shape = image_shape
        self._reformatter = VideoReformatter()  # It is slow to make one for each frame.
        self._decoded: Iterator[av.VideoFrame] = iter(())
        self._position: tuple[int, int] | None = None  # The next frame, and its clip's end.
        with contextlib.ExitStack() as stack:
            # Given a name, FFmpeg might see a protocol in it. Left to guess the format, it would
            # follow a playlist to other files.
            source = stack.enter_context(paths.open_to_read(file))
            self._container = stack.enter_context(
                av.open(source, "r", format="mp4", options=_SIZE_LIMIT)
            )
            if not self._container.streams.video:
                raise ValueError("it has no video stream")
            self._stream = self._container.streams.video[0]
            decoder = self._stream.codec_context
            self._check_size(decoder.height, decoder.width)
            decoder.options = _SIZE_LIMIT | _STRICTNESS
            decoder.thread_type = "AUTO"
            decoder.thread_count = 0  # That is one for each core.
            self._list_frames()
            self._opened = stack.pop_all()

    def close(self) -> None:
        self._decoded = iter(())
        self._opened.close()

    def frames_between(self, start: float, stop: float) -> range:
        """Returns the numbers of the frames from `start` until `stop`, which are in seconds."""
        # The times may have been rounded either way, so each counts from half a frame earlier.
        edges = np.array([start, stop]) / float(self._stream.time_base) - self._period / 2
        return range(*np.searchsorted(self._pts, edges).tolist())

    def read(self, clip: range, part: slice) -> np.ndarray:
        """Returns a part of the frames with the numbers in `clip`, as RGB.

        It decodes ahead as far as the clip's end, so the next part of the same clip needs no seek.
        """
        numbers = clip[part]
        if (numbers.start, clip.stop) != self._position:
            self._decoded = self._decode(slice(numbers.start, clip.stop))
        self._position = None
        images = np.empty((len(numbers), *self._image_shape), np.uint8)
        for image, number in zip(images, numbers):
            frame = next(self._decoded, None)
            if frame is None or frame.pts != self._pts[number] or frame.is_corrupt:
                raise ValueError(f"frame {number} cannot be decoded")
            self._check_size(frame.height, frame.width)
            image[...] = self._reformatter.reformat(frame, format="rgb24").to_ndarray()
        self._position = numbers.stop, clip.stop
        return images

    def _list_frames(self) -> None:
        """Notes each frame's two times: when it is shown (pts), and when it is decoded (dts)."""
        frames, key_frames = [], []
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt:
                raise ValueError("it is cut short")
            if packet.is_keyframe:
                key_frames.append((packet.pts, packet.dts))
            # The last packet is empty, and a trimmed video keeps some that it does not show.
            if packet.size and not packet.is_discard:
                frames.append((packet.pts, packet.dts))
        if not (frames and key_frames):
            raise ValueError("it has no frames")
        self._pts, self._dts = np.array(sorted(frames)).T
        self._key_pts, self._key_dts = np.array(key_frames).T
        self._period = np.median(np.diff(self._pts)) if len(frames) > 1 else 1

    def _decode(self, numbers: slice) -> Iterator[av.VideoFrame]:
        """Yields these frames. Of the others, it decodes only those that they may depend on."""
        first_pts = self._pts[numbers.start]
        key = max(np.searchsorted(self._key_pts, first_pts, "right") - 1, 0)
        first_dts, last_dts = int(self._key_dts[key]), self._dts[numbers].max()
        self._container.seek(first_dts, stream=self._stream)  # It may land on an earlier key frame.
        packets = self._container.demux(self._stream)
        packets = itertools.takewhile(lambda one: one.size and one.dts <= last_dts, packets)
        packets = (packet for packet in packets if packet.dts >= first_dts)
        for packet in itertools.chain(packets, [None]):  # None makes the decoder finish.
            frames = self._stream.codec_context.decode(packet)
            yield from (frame for frame in frames if frame.pts >= first_pts)

    def _check_size(self, height: int, width: int) -> None:
        expected_height, expected_width, _ = self._image_shape
        if (height, width) != (expected_height, expected_width):
            raise ValueError(
                f"its frames are {height} high and {width} wide, but the dataset says "
                f"{expected_height} and {expected_width}"
            )
