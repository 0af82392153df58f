import re
from pathlib import Path

import pytest
import torch

import cauvis_lit
from cauvis_lit.backbone import Adapter
from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import PACKAGED, find_config, read_config
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY

DINO = {"class_path": "cauvis_lit.heads.DINO", "init_args": {"queries": 5, "hidden": 8}}
SEVEN_QUERIES = DINO | {"init_args": {"queries": 7, "hidden": 8}}


def read(**files):
    """Writes each text to `<name>.yaml`, and reads the last."""
    for name, text in files.items():
        (path := Path(f"{name}.yaml")).write_text(text)
    return read_config(path)


def test_a_config_wins_over_its_bases_and_a_later_base_over_an_earlier_one():
    assert read(
        a="model: {lr: 1, muon: true, lr_drop_epochs: [1, 2]}\ndata: {root: a}",
        b="model: {lr: 2, lr_drop_epochs: [3]}\ndata: {image_size: 16}",
        mine="base: [a.yaml, b.yaml]\nmodel: {muon: false}\ndata: {root: null}\ntrainer:",
    ) == {
        "model": {"lr": 2, "muon": False, "lr_drop_epochs": [3]},
        "data": {"root": None, "image_size": 16},
    }


def test_a_base_is_found_beside_the_file_or_else_in_the_package():
    Path("folder").mkdir()
    Path("a.yaml").write_text("model: {lr: 1}")
    Path("folder/a.yaml").write_text("base: mini\nmodel: {lr: 2}")
    Path("folder/mini.yaml").write_text("base: a.yaml")
    expected = read_config(find_config("configs/mini.yaml"))
    expected["model"]["lr"] = 2
    assert read_config(Path("folder/mini.yaml")) == expected


def test_a_copy_of_a_packaged_config_works_anywhere():
    for path in PACKAGED.glob("*.yaml"):
        assert read(copy=path.read_text()) == read_config(path)


@pytest.mark.parametrize(
    ("text", "head"),
    [
        ("model: {head: {init_args: {queries: 7}}}", SEVEN_QUERIES),
        ("model: {head: {queries: 7}}", SEVEN_QUERIES),
        ("model.head.queries: 7", SEVEN_QUERIES),
        ("model: {head.init_args.queries: 7}", SEVEN_QUERIES),
        ("model: {head: {class_path: cauvis_lit.heads.DINO}}", DINO),
        ("model: {head: DINO}", DINO | {"class_path": "DINO"}),
        ("model: {head: {class_path: my.DINO}}", {"class_path": "my.DINO"}),
        ("model: {head: cauvis_lit.heads.DETR}", {"class_path": "cauvis_lit.heads.DETR"}),
        ("model: {head: null}", None),
    ],
)
def test_init_args_are_inherited_only_by_the_same_class(text, head):
    config = read(a=f"model: {{head: {DINO}}}", mine=f"base: a.yaml\n{text}")
    assert config == {"model": {"head": head}}


@pytest.mark.parametrize(
    ("base", "mine", "merged"),
    [
        ("{callbacks: [A]}", "{callbacks+: B}", {"callbacks": ["A", "B"]}),
        ("{callbacks+: A}", "{callbacks+: [B]}", {"callbacks+": ["A", "B"]}),
        ("{callbacks+: A}", "{callbacks: [B]}", {"callbacks": ["B"]}),
        ("{logger: A}", "{logger: {b: 1}}", {"logger": {"class_path": "A", "init_args": {"b": 1}}}),
        (
            "{lr_scheduler: A}",
            "{lr_scheduler: {interval: epoch, b: 1}}",
            {"lr_scheduler": {"class_path": "A", "interval": "epoch", "init_args": {"b": 1}}},
        ),
        ("{a: {b: 1}}", "{a: {class_path: A}}", {"a": {"class_path": "A", "init_args": {"b": 1}}}),
        ("{domains: {a.1: x}}", "{domains: {a.2: z}}", {"domains": {"a.1": "x", "a.2": "z"}}),
    ],
)
def test_the_short_forms_of_jsonargparse_merge(base, mine, merged):
    assert read(a=f"group: {base}", mine=f"base: a.yaml\ngroup: {mine}") == {"group": merged}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"mine": "base: sdgd"}, "mine.yaml: base: sdgd: no such config; the packaged ones are"),
        ({"mine": "base: {a: 1}"}, "mine.yaml: base: should be a config's name or path"),
        ({"a": "[1]", "mine": "base: a.yaml"}, "a.yaml: not a config"),
        ({"a": "base: mine.yaml", "mine": "base: a.yaml"}, "mine.yaml -> a.yaml -> mine.yaml"),
        ({f"c{n}": f"base: c{n - 1}.yaml" for n in range(40)}, "c39.yaml: inherits from more than"),
        ({"mine": f"base: [{'mini, ' * 9}]"}, "mine.yaml: inherits from more than 32 configs"),
    ],
)
def test_a_bad_base_is_named_with_its_cause(files, message):
    with pytest.raises(UserError, match=re.escape(message)):
        read(**files)


class MyAdapter(Adapter):
    def __init__(self, dim: int):
        super().__init__()
        self.scale = torch.nn.Parameter(torch.ones(dim))


def test_a_checkpoint_may_name_a_class_that_a_base_names():
    read(
        a=f"base: {TINY}\nmodel.backbone.adapter: {{class_path: {__name__}.MyAdapter}}",
        mine="base: a.yaml\nmodel: {lr: 0.5}",
    )
    settings = Settings(["mine.yaml"])
    Checkpoint.of(settings.module().detector, settings.as_dict(), Path("a.ckpt")).write()
    with pytest.raises(UserError, match="MyAdapter, which is not a class of this package"):
        cauvis_lit.load("a.ckpt")
    detector = cauvis_lit.load("a.ckpt", config="mine.yaml").detector
    assert isinstance(detector.backbone.adapter, MyAdapter)
