import json
import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import restore_module, settings_of
from cauvis_lit.training.mmdet import read_mmdet
from tests.published import inputs

FOLDER = Path(inputs.__file__).parent
IMPORT = "import-mmdet", "theirs.pth", "--config=mini", "--data.image_size=160", "--out=ours.ckpt"


@pytest.fixture(scope="module")
def theirs():
    return inputs.weights(json.loads((FOLDER / "recorded.json").read_text())["shapes"], tied=True)


def restored_vit():
    checkpoint = Checkpoint.read(Path("ours.ckpt"))
    return restore_module(checkpoint, settings_of(checkpoint)).detector.backbone.vit


def test_a_file_that_mmengine_saved():
    state = read_mmdet(FOLDER / "mmengine.pth")
    assert {name: t.tolist() for name, t in state.items()} == {"weight": [[0.5, 0.5]], "bias": [2]}


@pytest.mark.parametrize("function", [exec, os.system])
def test_no_pickled_code_is_run(function):
    class Call:
        def __reduce__(self):
            return function, ("open('ran', 'w')" if function is exec else "touch ran",)

    torch.save({"state_dict": {}, "meta": Call()}, "theirs.pth")
    if function is exec:
        assert read_mmdet(Path("theirs.pth")) == {}
    else:
        with pytest.raises(UserError, match="holds Python objects"):
            read_mmdet(Path("theirs.pth"))
    assert not Path("ran").exists()


def test_without_pretrained_weights_the_whole_vit_is_kept(theirs, cli):
    torch.save({"state_dict": theirs}, "theirs.pth")
    cli(*IMPORT, "--model.backbone.pretrained=false")
    assert torch.equal(restored_vit().cls_token, theirs["backbone.cls_token"])
    assert Checkpoint.read(Path("ours.ckpt")).settings["data"]["classes"][:2] == ["bus", "bike"]


def test_only_what_differs_from_the_pretrained_vit_is_kept(theirs, cli):
    save_file({name.removeprefix("backbone."): t for name, t in theirs.items()}, "vit.safetensors")
    finer = torch.randn(1, 1 + 16 * 16, 384)
    torch.save({"state_dict": theirs | {"backbone.pos_embed": finer}}, "theirs.pth")
    cli(*IMPORT, "--model.backbone.weights=vit.safetensors")
    kept = [name for name in Checkpoint.read(Path("ours.ckpt")).state_dict if ".vit." in name]
    assert kept == ["backbone.vit.pos_embed"]
    grid = finer[0, 1:].T.reshape(1, -1, 16, 16)
    grid = F.interpolate(grid, scale_factor=10.1 / 16, mode="bicubic")
    torch.testing.assert_close(restored_vit().pos_embed[0, 1:], grid[0].flatten(1).T)


def test_files_that_do_not_fit(theirs, cli, trained):
    torch.save({"state_dict": theirs}, "theirs.pth")
    argv = *IMPORT, "--model.backbone.pretrained=false"
    cli(*argv, "--data.classes=[car]", error="theirs.pth: does not fit the model")
    cli(*argv, "--out=theirs.pth", error="theirs.pth: import-mmdet would replace this")
    cli(*argv, "--out", trained / "last.ckpt", error="last.ckpt: import-mmdet would replace this")
    cli("validate", "--ckpt_path=theirs.pth", error="convert it with import-mmdet")
    cli("import-mmdet", trained / "best.ckpt", "-c", "mini", "--out=a", error="already a cauvis")
    assert not Path("ours.ckpt").exists()
