import os
import struct
from pathlib import Path

import av
import numpy as np
import pytest

from cauvis_lit.data.video import Frame, Video
from cauvis_lit.errors import UserError
from cauvis_lit.utils.outputs import OutputFolder
from cauvis_lit.visualization.video_writer import writing_video
from tests.helpers import write_video

NOISE = list(np.random.default_rng(0).integers(256, size=(40, 32, 48, 3), dtype=np.uint8))


def read(name):
    video = Video(Path(name))
    return list(video.frames()), video.problem


def write(frames, rate=10):
    with writing_video(OutputFolder(Path(), "predict"), "out.mp4", rate) as add:
        for frame in frames:
            add(frame)


def test_a_video_that_was_trimmed_without_reencoding_is_not_damaged():
    write_video("a.mp4", NOISE)
    data = bytearray(Path("a.mp4").read_bytes())
    # The movie, its track and its one edit become half as long, and the edit starts later.
    edit = data.rindex(b"elst") + 12
    length, start = struct.unpack_from(">II", data, edit)
    media_length = struct.unpack_from(">I", data, data.rindex(b"mdhd") + 20)[0]
    struct.pack_into(">II", data, edit, length // 2, start + media_length // 4)
    for offset in (data.rindex(b"mvhd") + 20, data.rindex(b"tkhd") + 24):
        struct.pack_into(">I", data, offset, length // 2)
    Path("a.mp4").write_bytes(data)
    frames, problem = read("a.mp4")
    assert (len(frames), frames[0].time, problem) == (20, 0, None)


@pytest.mark.parametrize("name", ["a.avi", "a.mkv"])
def test_a_longer_sound_track_is_not_damage(name):
    write_video(name, NOISE[:5], sound=4)
    frames, problem = read(name)
    assert np.array_equal([frame.image for frame in frames], NOISE[:5])
    assert problem is None


@pytest.mark.parametrize("name", ["a.avi", "a.mkv", "a.mp4"])
def test_a_cut_off_video_gives_its_frames_and_a_problem(name):
    write_video(name, NOISE, **({"movflags": "faststart"} if name == "a.mp4" else {}))
    os.truncate(name, Path(name).stat().st_size // 2)
    frames, problem = read(name)
    assert 10 < len(frames) < 25
    assert f"{name}: damaged or cut off; {len(frames)} of" in str(problem)


def test_frames_after_a_damaged_stretch_are_read():
    write_video("a.mp4", NOISE)
    data = bytearray(Path("a.mp4").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 3000] = bytes(3000)
    Path("a.mp4").write_bytes(data)
    frames, problem = read("a.mp4")
    assert frames[-1].time == pytest.approx(3.9)
    assert "damaged" in str(problem)


@pytest.mark.parametrize("turns", [1, 2, -1])
def test_a_phones_video_is_rotated_upright(turns):
    write_video("a.mkv", NOISE[:1], rotation=90 * turns)
    assert np.array_equal(read("a.mkv")[0][0].image, np.rot90(NOISE[0], turns))


@pytest.mark.parametrize("name", ["a.mkv", "a.mp4"])
def test_a_variable_rate_is_kept(name):
    times = [0, 8, 17, 25, 500, 2500, 2533, 2566]
    write_video(name, NOISE[:8], times)
    frames, problem = read(name)
    write(frames)
    again, _ = read("out.mp4")
    assert [1000 * frame.time for frame in again] == pytest.approx(times)
    assert Video(Path("out.mp4")).seconds == pytest.approx(2.566 + frames[-1].duration, abs=2e-3)
    assert problem is None


def test_an_avi_with_reordered_frames_keeps_its_rate():
    write_video("a.avi", NOISE[:1] * 12, lossy=True)
    assert [frame.time for frame in read("a.avi")[0]] == pytest.approx(np.arange(12) / 10)


def test_what_is_written_suits_a_browser_and_keeps_its_colours():
    image = np.full((21, 33, 3), (200, 30, 90), np.uint8)
    write([Frame(image, 0, 0.01, 4 / 3), Frame(image[:9], 0.01, 0.01, 4 / 3)], rate=119.947)
    with av.open("out.mp4") as file:
        codec = file.streams.video[0].codec_context
        assert (codec.name, codec.profile, codec.pix_fmt) == ("h264", "High", "yuv420p")
    data = Path("out.mp4").read_bytes()
    assert data.index(b"moov") < data.index(b"mdat")
    frames, _ = read("out.mp4")
    assert [(frame.image.shape, frame.pixel_aspect) for frame in frames] == [
        ((22, 34, 3), 4 / 3)
    ] * 2
    assert np.abs(frames[0].image - np.int16(image[0, 0])).max() <= 4


def test_a_video_that_cannot_be_encoded_is_named_and_leaves_no_file():
    with pytest.raises(UserError, match=r"out\.mp4: cannot write it"):
        write([Frame(np.zeros((2, 40_000, 3), np.uint8), 0, 0.1, 1)] * 2)
    assert not list(Path().iterdir())
