import shutil
from pathlib import Path

import pytest

from cauvis_lit.errors import UserError
from cauvis_lit.utils.outputs import RECORD, OutputFolder, outputs_in
from tests.helpers import TINY, read_json


def folder(command="predict", path="out"):
    return OutputFolder(Path(path), command)


def test_a_command_replaces_only_what_it_wrote_and_nobody_has_changed():
    for number in range(2):
        folder().claim(["a/b.json"])
        folder().write_json("a/b.json", number)
    assert folder(path=shutil.copytree("out", "copy")).may_replace("a/b.json")
    assert not folder("validate").may_replace("a/b.json")
    assert outputs_in(Path("out")) == ["a/b.json"]
    Path("out/a/b.json").write_text("7\n")
    with pytest.raises(UserError, match=r"out/a/b\.json: predict would replace this file"):
        folder().claim(["a/b.json"])
    assert outputs_in(Path("out")) == []


def test_a_folder_or_a_broken_link_is_not_replaced_but_an_empty_file_is():
    Path("out/a.png").mkdir(parents=True)
    Path("out/a-2.png").symlink_to("gone")
    Path("out/a-3.png").touch()
    assert folder().free_name("a.png") == "a-3.png"


def test_a_kill_before_the_rename_or_within_the_record_leaves_the_file_ours(monkeypatch):
    folder().write_json("a.json", 1)
    with monkeypatch.context() as patch:
        patch.delattr(Path, "replace")
        with pytest.raises(AttributeError):
            folder().write_json("a.json", 2)
    with Path("out", RECORD).open("a") as record:
        record.write('\n["b.js')
    folder().write_json(long := "b" * 250, 3)
    assert read_json(Path("out/a.json")) == 1
    assert outputs_in(Path("out")) == ["a.json", long]


def test_a_new_run_keeps_an_earlier_log(data, cli):
    (log := Path("checkpoints/tiny/logs/version_0/metrics.csv")).parent.mkdir(parents=True)
    log.write_text("step,loss\n1,2\n")
    cli("fit", "-c", TINY, "--trainer.max_steps=1")
    assert log.read_text() == "step,loss\n1,2\n"
    assert "best/foggy/map" in Path("checkpoints/tiny/logs/version_1/metrics.csv").read_text()


def test_a_run_without_its_record_goes_on_in_its_own_files_alone(trained, data, cli):
    run = shutil.copytree(trained, Path("checkpoints/tiny"), ignore=shutil.ignore_patterns(".*"))
    (run / "report.html").write_text("mine")
    cli("fit", "-c", TINY, "--trainer.max_epochs=3")
    assert read_json(run / "metrics.json")["run_steps"] == 9
    assert "max_epochs: 3" in (run / "config.yaml").read_text()
    assert (run / "report.html").read_text() == "mine"
    (run / "metrics.json").write_text("mine")
    cli("fit", "-c", TINY, "--trainer.max_epochs=4", error="metrics.json: fit would replace")
