import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cauvis_lit.backbone import Adapter
from cauvis_lit.data.images import read_image
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.settings import Settings
from cauvis_lit.visualization.adapter_plots import PLOTS
from tests.helpers import TINY, read_json

OUT, PHOTO = Path("out"), Path("photo.png")
INSPECT = "inspect", "--ckpt_path", "a.ckpt", "--source", PHOTO, "--out", OUT
PAPER = "mini_sdgod_paper", TINY


@pytest.fixture(autouse=True)
def _photo():
    Image.fromarray(np.random.default_rng(0).integers(256, size=(40, 60, 3), dtype="u1")).save(
        PHOTO
    )


def save(*configs, argv=(), **weights):
    """An untrained detector as a.ckpt, with one tap, since each takes time to draw."""
    argv = ["--model.backbone.taps=[1]", "--model.neck.scales=[2]", *argv]
    settings = Settings(list(map(str, configs)), argv)
    detector = settings.module().detector
    for name, value in weights.items():
        getattr(detector.backbone.adapter, name).data.fill_(value)
    Checkpoint.of(detector, settings.as_dict(), Path("a.ckpt")).write()
    return detector, settings.data().pipeline.batch([read_image(PHOTO)])


def test_the_codes_adapter_has_one_prompt_and_uniform_attention(cli):
    save(TINY)
    assert "Distinct prompts: 1 of 5." in cli(*INSPECT).out
    assert {path.name for path in OUT.glob("[!.]*")} == {*PLOTS, "inspect.json"}
    (tap,) = read_json(OUT / "inspect.json")["taps"]
    assert np.array(tap["attention"]["largest"]) == pytest.approx(np.full((3, 3), 0.2))
    assert tap["singular_values"]["weights"] == pytest.approx([(9 / 5) ** 0.5, 0, 0, 0, 0])


def test_the_papers_adapter_has_its_rank_and_its_filter(cli):
    save(*PAPER, argv=[f"--model.backbone.adapter.{word}" for word in ("svd=top_k", "svd_k=2")])
    assert "Distinct prompts: 5 of 5." in cli(*INSPECT).out
    (tap,) = read_json(OUT / "inspect.json")["taps"]
    scores, kept = (tap["singular_values"][name] for name in ("scores", "after_svd"))
    assert min(scores) > 1e-3
    assert kept == pytest.approx([*scores[:2], 0, 0, 0], abs=1e-5)
    before, after = (np.array(tap["spectrum"][side]["grid"]) for side in ("before", "after"))
    assert before[1, 1] == pytest.approx(0.5, abs=0.05)  # The sigmoid's mean.
    before[1, 1] = 0
    assert after == pytest.approx(before, abs=1e-6)


def test_a_branchs_size_is_that_of_what_the_detector_adds(cli):
    detector, inputs = save(*PAPER, "ablation_no_fourier", alpha=0.5)
    seen = []
    detector.backbone.vit.blocks[1].register_forward_hook(lambda *a: seen.append(a[2][0, 1:]))
    detector.neck.register_forward_pre_hook(lambda _, a: seen.append(a[0][0][0].flatten(1).T))
    detector.detect(*inputs)
    cli(*INSPECT)
    measurements = read_json(OUT / "inspect.json")
    features, main = (x.square().mean().sqrt().item() for x in (seen[0], seen[1] - seen[0]))
    expected = {"features": features, "rescaling": 0, "main": main}
    assert measurements["blocks"][1]["rms"] == pytest.approx(expected, rel=1e-5)
    assert "spectrum" not in measurements["taps"][0]


def test_a_second_call_replaces_all_of_the_first(cli):
    save(*PAPER, "ablation_no_fourier")
    cli(*INSPECT, "--trainer.precision=bf16-mixed")
    first = {path: path.read_bytes() for path in OUT.iterdir()}
    save(TINY, "ablation_no_prompts")
    assert "0 of 0" in cli(*INSPECT).out
    assert all(path.read_bytes() != content for path, content in first.items())
    assert read_json(OUT / "inspect.json")["taps"][0].keys() == {"block", "spectrum"}
    cli(*INSPECT, "--source", OUT / "spectrum.png", error="spectrum.png: --out would replace")


@pytest.mark.parametrize("name", ["branches.png", "inspect.json"])
@pytest.mark.parametrize("content", [None, "[1]", '{"mine": 1}'])
def test_a_users_file_is_never_replaced(name, content, cli):
    save(TINY)
    OUT.mkdir()
    (OUT / name).write_text(content) if content else shutil.copy(PHOTO, OUT / name)
    before = (OUT / name).read_bytes()
    cli(*INSPECT, error=f"{name}: inspect would replace this file")
    assert [path.read_bytes() for path in OUT.iterdir()] == [before]


class Foreign(Adapter):
    def __init__(self, dim: int):
        super().__init__()


def test_other_adapters_and_none_are_refused_by_name(cli):
    save(TINY, "ablation_no_adapter")
    cli(*INSPECT, error="a.ckpt: its backbone has no adapter")
    adapter = f"adapter: {{class_path: {__name__}.Foreign}}"
    Path("mine.yaml").write_text(f"model: {{backbone: {{init_args: {{{adapter}}}}}}}")
    save(TINY, "mine.yaml")
    cli(*INSPECT, "--config", "mine.yaml", error="a.ckpt: its adapter is Foreign")
    assert not OUT.exists()


def test_bad_input_is_named(cli):
    save(*PAPER, delta=torch.nan)
    cli(*INSPECT, error="a.ckpt: its features after block 0 are not finite")
    cli(*INSPECT, "--source", "a.ckpt", error="a.ckpt: not an image")
    cli(*INSPECT, "--source", ".", error="Is a directory")
    cli(*INSPECT, "--out", PHOTO, error="photo.png: cannot write into this folder")
