import json
import os
import resource
import signal
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file

from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY, weights


def edited(trained, change):
    content = torch.load(trained / "best.ckpt", weights_only=True)
    change(content)
    torch.save(content, "edited.ckpt")
    return "edited.ckpt"


def test_the_format(trained):
    content = torch.load(trained / "last.ckpt", weights_only=True)
    assert (content["format_version"], content["global_step"]) == (1, 6)
    assert content["settings"].keys() == {"model", "data"}
    assert content["settings"]["data"]["classes"] == ["disc", "square", "triangle"]
    assert "backbone.vit.cls_token" in content["state_dict"]  # Nothing could stand for this ViT.


def test_a_hash_stands_for_a_pretrained_vit(cli, data):
    for name in ("vit", "other"):
        save_file(timm.create_model("test_vit").state_dict(), f"{name}.safetensors")
    pretrained = ["--model.backbone.pretrained=true", "--model.backbone.weights=vit.safetensors"]
    cli("fit", "-c", TINY, *pretrained, "--trainer.max_steps=1")
    assert not any(".vit." in name for name in weights(Path("checkpoints/tiny/best.ckpt")))

    Path("vit.safetensors").rename("moved.safetensors")
    cli("validate", "--model.backbone.weights=moved.safetensors")
    cli("validate", "--model.backbone.weights=other.safetensors", error="other pretrained weights")


class Touch:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c.pop("format_version"), "not a cauvis-lit checkpoint"),
        (lambda c: c.update(format_version=2), "its format is version 2"),
        (lambda c: c.pop("state_dict"), "a damaged checkpoint"),
        (lambda c: c["state_dict"].pop("head.content"), "does not fit the model that the settings"),
        (lambda c: c.update(more=Touch()), "it holds Python objects"),
    ],
)
def test_a_wrong_checkpoint_is_named_with_its_cause(change, message, trained, cli):
    cli("validate", "--ckpt_path", edited(trained, change), error=f"edited.ckpt: {message}")
    assert not Path("ran").exists()


def test_files_that_are_no_checkpoints(trained, cli):
    Path("cut.ckpt").write_bytes((trained / "best.ckpt").read_bytes()[:50_000])
    Path("text.ckpt").write_text("<html>")
    for name in ("cut.ckpt", "text.ckpt"):
        cli("validate", "--ckpt_path", name, error=f"{name}: not a checkpoint, or a damaged")
    cli("validate", "--ckpt_path", "absent.ckpt", error="absent.ckpt: No such file")


def test_a_zeroed_block_is_detected(trained, cli):
    data = bytearray((trained / "best.ckpt").read_bytes())
    start = data.index(weights(trained / "best.ckpt")["head.content"].numpy().tobytes())
    data[start : start + 512] = bytes(512)
    Path("holed.ckpt").write_bytes(data)
    cli("validate", "--ckpt_path=holed.ckpt", error="holed.ckpt: a damaged checkpoint")


def test_class_names_come_back_as_they_were(module):
    names = [
        "[x, y]",
        "[1.5, 2]",
        "{a: b}",
        "a: b",
        "no",
        "null",
        "1e3",
        "007",
        "${x}",
        "-",
        "#",
        "'",
    ]
    values = Settings([str(TINY)], [f"--data.classes={json.dumps(names)}"]).as_dict()
    Checkpoint.of(module.detector, values, Path("a.ckpt")).write()
    Path("config.yaml").write_text(as_yaml(values))
    assert settings_of(Checkpoint.read(Path("a.ckpt"))).data().classes == names
    assert Settings(["config.yaml"]).data().classes == names


def test_settings_that_do_not_fit_the_weights(trained, cli):
    argv = ["validate", "--ckpt_path", trained / "best.ckpt"]
    cli(*argv, "--model.head.queries=5", error="head.content is [12, 64], not [5, 64]")
    cli(*argv, "--data.classes=[square, disc, triangle]", error="its classes are ['disc'")


@pytest.mark.parametrize(
    "adapter",
    [
        {"class_path": "plugin.Mine"},
        "plugin.Mine",
        "{class_path: plugin.Mine}",
        {"class_path": "cauvis_lit.utils.files.os.mkdir"},
        {"class_path": "cauvis_lit.backbone.Cauvis", "dict_kwargs": {}},
    ],
)
def test_a_checkpoint_cannot_import_other_code(adapter, trained, cli, tmp_path, monkeypatch):
    Path("plugin.py").write_text("open('ran', 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    file = edited(
        trained, lambda c: c["settings"]["model"]["backbone"]["init_args"].update(adapter=adapter)
    )
    cli("validate", "--ckpt_path", file, error="not a class of this package")
    assert not Path("ran").exists()


def test_other_code_loads_when_a_config_names_it(cli, data, tmp_path, monkeypatch):
    Path("my_adapter.py").write_text(
        "import torch\nfrom cauvis_lit.backbone import Adapter\n"
        "class Shift(Adapter):\n"
        "    def __init__(self, dim: int, start=0.0):\n"
        "        super().__init__()\n"
        "        self.shift = torch.nn.Parameter(torch.full((dim,), start))\n"
        "    def forward(self, x):\n"
        "        return x + self.shift\n"
    )
    Path("mine.yaml").write_text("model: {backbone: {adapter: {class_path: my_adapter.Shift}}}")
    monkeypatch.syspath_prepend(tmp_path)
    cli("fit", "-c", TINY, "-c", "mine.yaml", "--trainer.max_steps=2")
    cli("validate", error="it names my_adapter.Shift")
    checkpoint = Checkpoint.read(Path("checkpoints/mine/best.ckpt"))
    module = restore_module(checkpoint, settings_of(checkpoint, ["mine.yaml"]))
    assert module.detector.backbone.adapter.shift.any()


def test_a_full_disk_leaves_the_previous_checkpoint_whole(trained):
    checkpoint = Checkpoint.read(trained / "last.ckpt")
    checkpoint.path = Path("last.ckpt")
    checkpoint.write()
    before, limits = checkpoint.path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(UserError, match=r"last\.ckpt: cannot write it: File too large"):
            checkpoint.write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert checkpoint.path.read_bytes() == before
    assert list(Path().iterdir()) == [checkpoint.path]
