"""Decodes videos."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np

from cauvis_lit.data.images import as_rgb, check_pixels
from cauvis_lit.data.pixel_range import PixelRange
from cauvis_lit.errors import UserError

VIDEO_SUFFIXES = frozenset({".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm"})

# A playlist, whatever its suffix, could make FFmpeg open other files or the network.
_OPTIONS = {"format_whitelist": "avi,matroska,mov,mpeg,mpegts,mpegvideo"}


class Frame(NamedTuple):
    image: np.ndarray  # uint8 RGB [H, W, 3], rotated upright as the file says.
    time: float  # In seconds since the first frame.
    duration: float
    pixel_aspect: float  # A pixel's width over its height.


class Video:
    """The frames can be read once. Afterwards, `problem` is set if some were lost."""

    def __init__(self, path: Path, pixel_range: PixelRange | None = None) -> None:
        self.path, self._pixel_range = path, pixel_range
        self._stream: Any
        self.problem: UserError | None = None
        try:
            self._container = av.open(str(path.absolute()), container_options=_OPTIONS)
            stream: Any = self._container.streams.best("video")
            self._stream, decoder = stream, stream.codec_context
            check_pixels(decoder.width * decoder.height, path)
        except (av.FFmpegError, AttributeError) as error:  # It may lack a stream or its decoder.
            raise UserError(f"{path}: not a video, or a damaged or unreadable one") from error
        decoder.thread_type = "AUTO"
        self.rate = float(self._stream.guessed_rate or self._stream.average_rate or 25)
        self.seconds = self._stated_seconds()

    def frames(self) -> Iterator[Frame]:
        time, duration, previous = 0.0, 0.0, None
        avi = self._container.format.name == "avi"  # AVI has only decoding timestamps.
        for frame in self._decoded():
            # Timestamps may be missing, or start again where two recordings were joined.
            stamp = frame.dts if avi else frame.pts
            step = 0 if stamp is None or previous is None else stamp - previous
            time += float(step * self._stream.time_base) if step > 0 else duration
            previous = stamp
            duration = float(frame.duration * self._stream.time_base) or 1 / self.rate
            grey = frame.format.name.startswith("gray")  # It may have over 8 bits.
            pixels = frame.to_ndarray() if grey else frame.to_ndarray(format="rgb24")
            turns, aspect = round(frame.rotation / 90), float(self._stream.sample_aspect_ratio or 1)
            image = as_rgb(np.rot90(pixels, turns), self._pixel_range)
            yield Frame(image, time, duration, 1 / aspect if turns % 2 else aspect)

    def _decoded(self) -> Iterator[av.VideoFrame]:
        """Every frame that can be decoded, also after a damaged stretch."""
        count, end, damaged = 0, 0.0, False
        with closing(self._container):
            try:
                for packet in self._container.demux():
                    if (start := packet.dts if packet.pts is None else packet.pts) is not None:
                        end = max(end, float((start + (packet.duration or 0)) * packet.time_base))
                    if packet.stream_index != self._stream.index:
                        continue
                    try:
                        for frame in self._stream.decode(packet):
                            count, damaged = count + 1, damaged or frame.is_corrupt
                            yield frame
                    except av.FFmpegError:
                        damaged |= count > 0  # A recording may start between two key frames.
                    damaged |= packet.is_corrupt
            except av.FFmpegError:
                damaged = True
        if damaged or not count or end < self.seconds - max(1, 0.01 * self.seconds):
            self.problem = UserError(
                f"{self.path}: damaged or cut off; {count:,} of its frames could be read"
            )

    def _stated_seconds(self) -> float:
        """The length in the header, or 0. An MP4's count of frames includes those trimmed away."""
        kind, stream = self._container.format.name, self._stream
        if kind == "avi":  # FFmpeg shortens the duration of one that is cut off.
            return float(stream.frames * stream.time_base)
        return 0 if kind.startswith("mpeg") else (self._container.duration or 0) / av.time_base
