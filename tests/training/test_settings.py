import re
from pathlib import Path

import pytest

from cauvis_lit.errors import UserError
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import as_yaml, flatten
from cauvis_lit.training.loading import settings_of
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY


def values(configs=(), overrides=()):
    return flatten(Settings([str(config) for config in configs], overrides).as_dict())


def test_the_command_line_wins_over_a_config_which_wins_over_a_checkpoint(trained):
    Path("mine.yaml").write_text("model: {lr: 2e-4}\ndata: {batch_size: 6, published_min_size: 3}")
    checkpoint = Checkpoint.read(trained / "best.ckpt")
    got = flatten(settings_of(checkpoint, ["mine.yaml"], ["--data.batch_size=2"]).as_dict())
    assert (got["data.batch_size"], got["data.published_min_size"]) == (2, 3)
    assert (got["model.lr"], got["model.head.queries"]) == (2e-4, 12)


def test_written_settings_read_back_the_same():
    settings = Settings(["sdgod"], ["--model.backbone.adapter=null", "--trainer.devices=2"])
    Path("config.yaml").write_text(as_yaml(settings.as_dict()))
    assert Settings(["config.yaml"]).as_dict() == settings.as_dict()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding):
    Path("a.yaml").write_bytes(TINY.read_text().replace("\n", "\r\n").encode(encoding))
    assert values(["a.yaml"]) == values([TINY])


def test_a_group_without_keys_changes_nothing():
    Path("a.yaml").write_text("trainer:\n  # max_epochs: 1\n")
    assert values([TINY, "a.yaml"]) == values([TINY])


BOMB = "a: &0 [1]\n" + "".join(f"k{n}: &{n + 1} [{f'*{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {lrr: 1}", "model.lrr: no such key; did you mean model.lr?"),
        ("modle: {lr: 1}", "modle.lr: no such key; did you mean model.lr?"),
        (
            "model: {head: {init_args: {querys: 1}}}",
            "model.head.querys: no such key; did you mean model.head.queries?",
        ),
        ("model: {backbone: {adapter: {promts: 1}}}", "model.backbone.adapter.promts: no such key"),
        ("data: {batch_size: many}", "data.batch_size: 'many' is not a valid int"),
        ("model: 3", "model: should hold keys"),
        ("data:\n  root: a\ndata:\n  batch_size: 2", "line 3: the key data appears twice"),
        ("data:\n\troot: a", "line 2: found character '\\t'"),
        ("data: !!python/object/apply:os.getcwd []", "line 1: could not determine a constructor"),
        ("", "not a config"),
        ("a:\xa01\nb: 2", "line 2: mapping values are not allowed here (the file has no-break"),
        ("a: &a [*a]", "over the limit"),
        (BOMB, "over the limit"),
    ],
    ids=range(13),
)
def test_a_bad_config_is_named_with_its_cause(text, message):
    Path("bad.yaml").write_text(text)
    with pytest.raises(UserError, match=re.escape(f"bad.yaml: {message}")):
        values(["mini", "bad.yaml"])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--trainer.max_epoch=3", "no such key; did you mean trainer.max_epochs?"),
        ("--trainer.gradient_clip_val=1", "set model.clip_norm"),
        ("--model.image_size=3", "no such key; did you mean data.image_size?"),
        ("--model.optimiser=SGD", "no such key; did you mean model.optimizer?"),
        (
            "--model.head.querys=3",
            "model.head.querys: no such key; did you mean model.head.queries?",
        ),
        ("--model.head.queries=x", "model.head.queries: 'x' is not a valid int"),
        ("--model.head.queries=0", "model.head.queries: 0 is not a number above 0"),
        ("--model.head=Nothing", "model.head: "),
        ("--model.lr=-1", "model.lr: -1.0 is not a number above 0"),
        ("--data.batch_size=0", "data.batch_size: 0 is not a number above 0"),
        ("--data.classes=[a, a]", "must name each class once"),
        ("--trainer.precision=fp16", "trainer.precision: use one of 32-true, bf16-mixed"),
        ("--trainer.precision=16-true", "trainer.precision: 16-true is not offered"),
        ("--trainer.accelerator=abacus", "trainer: "),
        ("--trainer.limit_val_batches=0.1", "0.1 of clear is not one batch"),
        ("--trainer.check_val_every_n_epoch=0", "0 is not a number above 0"),
        ("--trainer.max_time=soon", "trainer.max_time: soon is not"),
        ("--trainer.num_nodes=2", "2 nodes need srun"),
        ("--trainer.callbacks=absent.Callback", "No module named 'absent'"),
        ("--trainer.callbacks=EarlyStopping", "monitor"),
        ("--data.reader=cauvis_lit.data.Voc", "has no attribute 'Voc'"),
        ("--data.reader=cauvis_lit.data.Reader", "abstract"),
        ("--model.loss.l1_weight=-5", "model.loss.l1_weight: -5.0 is not"),
        ("--model.head.denoiser.label_noise=7", "7.0 is not from 0 to 1"),
        ("--data.root=absent", "absent: no such folder"),
    ],
)
def test_a_bad_setting_is_refused_before_anything_is_written(option, message, cli, data):
    cli("fit", "--config", TINY, option, error=message)
    assert not list(Path().glob("checkpoints/*/*.*ml"))


def test_a_misspelt_argument_gets_a_suggestion_in_the_config_that_names_its_class():
    Path("bad.yaml").write_text(TINY.read_text().replace("prompts", "promts"))
    with pytest.raises(UserError, match=r"did you mean model\.backbone\.adapter\.prompts\?"):
        values(["bad.yaml"])


def test_without_the_benchmark_it_says_where_to_get_it(cli):
    assert "AmingWu" in cli("fit", "--config", "sdgod", error="data/Single-DGOD: no such").err
    cli("fit", "--config", "sdgd", error="sdgd: no such config; the packaged ones are")
