"""Decodes the frames of an MP4 file by their numbers, through PyAV."""

import contextlib
from collections.abc import Iterator

import numpy as np

from replay_tf.core import limits, paths
from replay_tf.formats.errors import needing_extra

with needing_extra():
    import av
    from av.video.reformatter import VideoReformatter

_DECODER_OPTIONS = {
    "max_pixels": str(limits.MAX_FRAME_BYTES // 3),
    "err_detect": "explode",  # Otherwise FFmpeg fills in what is damaged from its neighbours.
}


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
        self._next_number: int | None = None
        with contextlib.ExitStack() as stack:
            # Given a name, FFmpeg might see a protocol in it. Left to guess the format, it would
            # follow a playlist to other files.
            source = stack.enter_context(paths.open_to_read(file))
            self._container = stack.enter_context(
                av.open(source, "r", format="mp4", options=_DECODER_OPTIONS)
            )
            if not self._container.streams.video:
                raise ValueError("it has no video stream")
            self._stream = self._container.streams.video[0]
            decoder = self._stream.codec_context
            self._check_size(decoder.height, decoder.width)
            decoder.options = dict(_DECODER_OPTIONS)
            decoder.thread_type = "AUTO"
            decoder.thread_count = 0  # That is one for each core.
            self._list_frames()
            self.close = stack.pop_all().close

    def frames_between(self, start: float, stop: float) -> range:
        """Returns the numbers of the frames from `start` until `stop`, which are in seconds."""
        # The times may have been rounded either way, so each counts from half a frame earlier.
        edges = np.array([start, stop]) / float(self._stream.time_base) - self._duration / 2
        return range(*np.searchsorted(self._times, edges).tolist())

    def read(self, numbers: range) -> np.ndarray:
        """Returns consecutive frames as RGB. It seeks unless they follow those last read."""
        images = np.empty((len(numbers), *self._image_shape), np.uint8)
        if numbers and numbers.start != self._next_number:
            self._seek(self._times[numbers.start])
        self._next_number = None
        for image, number in zip(images, numbers):
            frame = next(self._decoded, None)
            if frame is None or frame.pts != self._times[number] or frame.is_corrupt:
                raise ValueError(f"frame {number} cannot be decoded")
            self._check_size(frame.height, frame.width)
            image[...] = self._reformatter.reformat(frame, format="rgb24").to_ndarray()
            self._next_number = number + 1
        return images

    def _list_frames(self) -> None:
        """Notes when each frame is shown, and when each key frame is shown and is decoded."""
        times = []
        self._key_frames: list[tuple[int, int]] = []
        for packet in self._container.demux(self._stream):
            if packet.is_corrupt:
                raise ValueError("it is cut short")
            if packet.is_keyframe:
                self._key_frames.append((packet.pts, packet.dts))
            # The last packet is empty, and a trimmed video keeps some that it does not show.
            if packet.size and not packet.is_discard:
                times.append(packet.pts)
        self._times = np.sort(times)
        self._duration = np.median(np.diff(self._times)) if len(times) > 1 else 1

    def _seek(self, time: int) -> None:
        """Makes the frame that is shown at this time the next to be decoded."""
        # Going by the time of showing, FFmpeg can land on a key frame that is shown later.
        start = max((decoded for shown, decoded in self._key_frames if shown <= time), default=0)
        self._container.seek(start, stream=self._stream)
        frames = self._container.decode(self._stream)
        self._decoded = (frame for frame in frames if frame.pts >= time)

    def _check_size(self, height: int, width: int) -> None:
        expected_height, expected_width, _ = self._image_shape
        if (height, width) != (expected_height, expected_width):
            raise ValueError(
                f"its frames are {height} high and {width} wide, but the dataset says "
                f"{expected_height} and {expected_width}"
            )
