"""Encoding videos that a browser plays: H.264 in MP4, with 4:2:0 colour."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Any

import av
import numpy as np

from cauvis_lit.data.video import Frame
from cauvis_lit.errors import UserError
from cauvis_lit.utils.outputs import OutputFolder

_TICKS = 90_000  # Per second.
_BT709 = 1  # FFmpeg's number for this colour space, its primaries and its transfer function.


@contextmanager
def writing_video(
    folder: OutputFolder, name: str, rate: float
) -> Iterator[Callable[[Frame], None]]:
    """Yields `add(frame)`. An encoding error is raised only at the end, so detection can finish."""
    failures = list[av.FFmpegError]()

    def add(frame: Frame) -> None:
        try:
            if not failures:
                encoder.add(frame)
        except av.FFmpegError as error:
            failures.append(error)

    with folder.writing(name) as file:
        try:
            # FFmpeg needs the file's name, because it reopens it to move the index to the front.
            with av.open(file.name, "w", "mp4", container_options={"movflags": "faststart"}) as mp4:
                encoder = _Encoder(mp4, rate)
                yield add
                if not failures:
                    encoder.encode(None)
        except av.FFmpegError as error:
            failures.append(error)
        if failures:
            raise UserError(f"{folder.path / name}: cannot write it: {failures[0].strerror}")


class _Encoder:
    """Frames keep their timestamps, and are resized to the size of the first frame."""

    def __init__(self, container: Any, rate: float) -> None:
        self._container, self._time = container, -1
        self._durations: dict[int, int] = {}  # By timestamp, for the frames still in the encoder.
        # With B-frames, an MP4 with a variable frame rate would report the wrong duration.
        options = {"preset": "veryfast", "crf": "20", "bf": "0"}
        self._stream = container.add_stream(
            "libx264", Fraction(rate).limit_denominator(1001), options
        )
        codec = self._stream.codec_context
        codec.pix_fmt, codec.time_base = "yuv420p", Fraction(1, _TICKS)
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709

    def add(self, frame: Frame) -> None:
        height, width, _ = frame.image.shape
        even = np.pad(frame.image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        codec = self._stream.codec_context
        if self._time < 0:
            codec.height, codec.width, _ = even.shape
            codec.sample_aspect_ratio = Fraction(frame.pixel_aspect).limit_denominator(1000)
        picture = av.VideoFrame.from_ndarray(even, "rgb24").reformat(
            codec.width, codec.height, "yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        self._time = max(self._time + 1, round(frame.time * _TICKS))
        picture.pts, picture.time_base = self._time, codec.time_base
        self._durations[self._time] = max(1, round(frame.duration * _TICKS))
        self.encode(picture)

    def encode(self, picture: av.VideoFrame | None) -> None:
        """None flushes the encoder."""
        for packet in self._stream.encode(picture):
            packet.duration = self._durations.pop(packet.pts)
            self._container.mux(packet)
