import json
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch

from cauvis_lit.data.synthetic import draw_scene
from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.structures import Detections, Targets
from cauvis_lit.training.checkpoint import Checkpoint

TINY = Path(__file__).with_name("tiny.yaml")


def as_boxes(truth, found):
    """From rows of image, label, x1, y1, x2, y2 and then difficult, or score."""
    truth, found = (np.float32(rows).reshape(-1, 7) for rows in (truth, found))
    return (
        GroundTruth(
            truth[:, 0].astype(int), truth[:, 2:6], truth[:, 1].astype(int), truth[:, 6] > 0
        ),
        Detections(found[:, 0].astype(int), found[:, 2:6], found[:, 1].astype(int), found[:, 6]),
    )


def random_targets(*counts):
    labels = [torch.randint(3, (count,)) for count in counts]
    return Targets.pad(labels, [0.2 + 0.2 * torch.rand(count, 4) for count in counts])


def annotation(*objects):
    """VOC XML from tuples of name, four corners and, optionally, more XML."""
    return "<annotation>{}</annotation>".format(
        "".join(
            f"<object><name>{name}</name>{''.join(more)}<bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
            f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
            for name, a, b, c, d, *more in objects
        )
    )


def in_new_process(*words, **options):
    command = [sys.executable, "-m", "cauvis_lit", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=240, **options)


def scenes(count):
    return [np.array(draw_scene(np.random.default_rng(seed))[0]) for seed in range(count)]


def write_video(path, frames, times=None, sound=0, rotation=0, pixels=None, lossy=False, **options):
    """Lossless, unless it is MP4. Times are in milliseconds, and the sound's length in seconds."""
    codec, usual = ("libx264", "yuv420p") if lossy or path.endswith("mp4") else ("ffv1", "bgr0")
    with av.open(str(Path(path).absolute()), "w", container_options=options) as file:
        stream = file.add_stream(codec, 10)
        context = stream.codec_context
        context.height, context.width = frames[0].shape[:2]
        context.pix_fmt = pixels or usual
        if times:
            context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        if sound:
            track = file.add_stream("pcm_s16le", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000 * sound), "i2"), layout="mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux(track.encode(silence))
        for number, image in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(image, pixels or "rgb24")
            frame.pts = times[number] if times else number
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))


def label_own_detections(cli, checkpoint, data):
    """The barely trained model finds no true box, so some of its detections become the truth."""
    source = data / "clear/JPEGImages"
    cli("predict", "--ckpt_path", checkpoint, "--source", source, "--out=found", "--threshold=0")
    found = read_json(Path("found/detections.json"))
    for number, file in enumerate(sorted(data.glob("clear/Annotations/*test*"))):
        mine = [item for item in found if item["image"] == f"{file.stem}.jpg"][number::7]
        file.write_text(annotation(*((item["label"], *item["box"]) for item in mine)))


def weights(path):
    return Checkpoint.read(path).state_dict


def read_json(path):
    return json.loads(path.read_text())


def assert_same(ours, theirs, inputs, tolerance=1e-4):
    """Two results, and their gradients."""
    upstream = torch.randn_like(ours)
    assert ours.dtype == theirs.dtype
    results = [(r, *torch.autograd.grad(r, inputs, upstream)) for r in (ours, theirs)]
    for mine, other in zip(*results, strict=True):
        assert (mine - other).norm() <= tolerance * other.norm()
