import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from cauvis_lit.data import BaseDetectionData, Reader, Split
from cauvis_lit.errors import UserError
from cauvis_lit.ground_truth import GroundTruth
from cauvis_lit.sizes import width_and_height
from cauvis_lit.training import fit
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import find_config, read_config
from cauvis_lit.training.machine import Machine
from cauvis_lit.training.plan import QUERIES, Length, keys_in
from cauvis_lit.training.planner import make_plan
from tests.helpers import TINY, read_json

CPU, GPU = Machine(0, 2, "avx512_bf16"), Machine(80, 16)
SMALL = [
    "--data.root=data/clear",
    "--model.backbone.name=test_vit",
    "--model.backbone.pretrained=false",
    "--model.backbone.taps=[0,1,2,3]",
    "--model.neck.dim=32",
    "--model.head.hidden=32",
    "--model.head.heads=2",
]
RUN = Path("checkpoints/clear")


class Invented(Reader):
    """Images of one size, each with the same number of square objects."""

    def __init__(self, images, size, boxes, side):
        corners = np.random.default_rng(0).uniform(0, np.subtract(size, side), (images * boxes, 2))
        owners = np.repeat(np.arange(images), boxes)
        truth = GroundTruth(owners, np.c_[corners, corners + side], 0 * owners, owners < 0)
        sizes = np.tile(size, (images, 1))
        self.split = Split(Path(), np.arange(images), truth, Counter(), sizes=sizes)

    def domain_names(self):
        return ["val"]

    def read_training(self, *_):
        return self.split

    read_domain = read_training


def plan(images=200, size=(640, 480), boxes=5, side=100, machine=CPU, minutes=None, **settings):
    data = BaseDetectionData(".", Invented(images, size, boxes, side), ["a"], **settings)
    return make_plan(data, machine, {f"data.{key}" for key in settings}, minutes)


def input_of(result):
    return width_and_height(result.settings["data.image_size"])


@given(
    st.integers(1, 300),
    st.tuples(st.integers(20, 9000), st.integers(20, 9000)),
    st.integers(1, 300),
    st.integers(1, 19),
    st.sampled_from([CPU, GPU]),
)
def test_any_data_gets_a_plan_that_can_run_and_sees_every_image(images, size, boxes, side, machine):
    result = plan(images, size, boxes, side, machine)
    width, height = input_of(result)
    settings = json.loads(json.dumps(result.as_record()))["settings"]
    assert width % 16 == height % 16 == 0
    assert settings.get("model.head.queries", 0) <= 5 * width * height / 256
    crop = settings.get("data.crop_size", (width, height))
    assert all(n % 16 == 0 < n <= whole for n, whole in zip(crop, (width, height), strict=True))
    assert settings.get("data.tile_size", 32) >= 32
    assert settings["trainer.max_steps"] * settings.get("data.batch_size", 8) >= images
    assert settings.get("model.max_detections", 300) >= boxes


@pytest.mark.parametrize("size", [(1920, 1080), (600, 1200), (500, 500)])
def test_the_input_has_the_images_shape(size):
    width, height = input_of(plan(size=size, side=200))
    assert width / height == pytest.approx(size[0] / size[1], rel=0.07)


def test_smaller_objects_and_more_time_give_a_larger_input_but_never_an_enlarged_one():
    areas = [np.prod(input_of(plan(side=12, minutes=minutes))) for minutes in (2, 6, 2000)]
    assert np.prod(input_of(plan())) == areas[0] < areas[1] < areas[2] <= 640 * 480


def test_only_specks_get_tiles_in_which_they_can_be_seen():
    specks = plan(size=(4000, 3000), side=20, boxes=400).settings
    assert 20 * specks["data.image_size"] / specks["data.tile_size"] == pytest.approx(10)
    assert "model.head.queries" not in specks
    assert specks["model.max_detections"] >= 400
    assert "data.tile_size" not in plan(size=(4000, 3000), side=200).settings


def test_little_time_does_not_call_for_tiles_which_take_more():
    settings = plan(1000, (1920, 1080), side=24, minutes=1).settings
    assert "data.tile_size" not in settings
    assert 24 * settings["data.image_size"][0] / 1920 >= 5


def test_specks_get_tiles_at_the_users_size_and_among_smaller_images():
    assert plan(size=(4000, 3000), side=20, image_size=512).settings["data.tile_size"] == 1024
    reader = Invented(300, (640, 480), 5, 20)
    reader.split.sizes[:100] = 6000, 4000
    mixed = make_plan(BaseDetectionData(".", reader, ["a"]), CPU, ()).settings
    assert 20 * mixed["data.image_size"] / mixed["data.tile_size"] == pytest.approx(10)


def test_a_crop_holds_the_objects_of_a_rare_large_class():
    reader = Invented(300, (640, 480), 120, 12)
    reader.split.truth.boxes[::120], reader.split.truth.labels[::120] = (0, 0, 400, 300), 1
    result = make_plan(BaseDetectionData(".", reader, ["a", "b"]), CPU, (), minutes=2000)
    assert (input_of(result), result.settings["data.crop_size"]) == ((640, 480), (400, 304))


def test_large_files_leave_time_for_fewer_steps():
    small, large = (plan(size=(4 * n, 3 * n), side=n).settings for n in (200, 1000))
    assert small["data.image_size"] == large["data.image_size"]
    assert large["trainer.max_steps"] < 0.7 * small["trainer.max_steps"]


def test_a_setting_counts_as_given_in_any_spelling():
    flags = ['--model.head={"init_args": {"queries": 5}}', "--data", '{"image_size": 64}']
    expected = {"model.head.queries", "data.image_size", "minutes"}
    assert keys_in([*flags, "--minutes", "3"]) == expected


def test_small_objects_are_trained_on_in_crops_if_the_head_and_the_transforms_allow_it():
    cropped = plan(300, side=12)
    assert (input_of(cropped), cropped.settings["data.crop_size"]) == ((640, 480), (320, 240))
    assert plan(side=300, image_size=(640, 480)).settings["data.crop_size"] == (320, 304)
    assert "data.crop_size" not in plan(side=479, image_size=(512, 512), size=(500, 500)).settings
    assert "data.crop_size" not in plan(1000, side=12, transforms=[]).settings
    assert "data.crop_size" not in plan(1000, side=12, machine=GPU).settings


def test_a_crowd_gets_a_query_and_a_detection_for_each_object():
    settings = plan(boxes=400, side=22).settings
    assert min(settings["model.head.queries"], settings["model.max_detections"]) >= 400


def test_the_machine_chooses_the_backbone_and_the_precision():
    cases = [(CPU, 5000), (GPU, 200), (GPU._replace(gpu_gib=15), 5000), (GPU, 5000)]
    configs = [plan(images, machine=machine).config for machine, images in cases]
    assert configs == ["custom_quick", "custom_base", "custom_base", "custom_large"]
    assert plan().settings["trainer.precision"] == "bf16-mixed"
    assert "trainer.precision" not in plan(machine=Machine(0, 2)).settings
    assert plan(machine=CPU._replace(cores=64)).settings == plan().settings
    for name, queries in QUERIES.items():
        assert read_config(find_config(name))["model"]["head"]["init_args"]["queries"] == queries


def test_the_rest_of_the_plan_suits_what_the_user_sets():
    steps = plan().settings["trainer.max_steps"]
    for settings in ({"image_size": 640, "crop_size": None}, {"batch_size": 16}):
        result = plan(**settings)
        assert not result.flags().keys() & {f"data.{key}" for key in settings}
        assert result.settings["trainer.max_steps"] < steps / 3
    assert input_of(plan(crop_size=320)) == (320, 320)
    assert input_of(plan(size=(4000, 3000), tile_size=(1000, 500))) == (368, 176)


def test_check_prints_the_plan_that_fit_takes_and_a_resume_keeps_it(cli, data, monkeypatch):
    checked = cli("check", "--data.root=data/clear").out
    planned = json.loads(cli("check", "--data.root=data/clear", "--json").out)["plan"]["settings"]
    started = cli("fit", *SMALL, "--trainer.max_time=00:00:00:00", status=124).err
    assert checked[checked.index("The plan") : checked.index("It should take")] in started
    config = yaml.safe_load((RUN / "config.yaml").read_text())
    assert config["data"]["image_size"] == planned["data.image_size"]
    assert config["trainer"]["max_steps"] == planned["trainer.max_steps"]

    monkeypatch.setattr(Machine, "detect", lambda *_: GPU)
    assert "Resuming" in cli("fit", *SMALL, "--trainer.max_steps=2").err
    assert read_json(RUN / "metrics.json")["run_steps"] == 2

    last = Checkpoint.read(RUN / "last.ckpt")
    last.training["plan"]["settings"]["trainer.callbacks"] = "os.system"
    last.write()
    cli("fit", *SMALL, error="last.ckpt: a damaged checkpoint")


def test_the_users_epochs_replace_the_planned_length(cli, data):
    values = yaml.safe_load(cli("fit", *SMALL, "--trainer.max_epochs=3", "--print_config").out)
    assert (values["trainer"]["max_epochs"], values["trainer"]["max_steps"]) == (3, -1)


def test_a_setting_that_only_dino_has_keeps_that_head(cli, data):
    printed = cli("fit", *SMALL, "--model.head.denoiser.pairs=7", "--print_config").out
    assert yaml.safe_load(printed)["model"]["head"]["class_path"] == "cauvis_lit.heads.DINO"


def test_a_start_from_a_checkpoint_keeps_its_queries(cli, data, trained):
    printed = cli("fit", *SMALL, f"--start_from={trained}/best.ckpt", "--print_config").out
    assert yaml.safe_load(printed)["model"]["head"]["init_args"]["queries"] == 12


def test_a_trial_keeps_its_length_when_the_minutes_are_left_out(cli, data, monkeypatch):
    monkeypatch.setattr(fit, "length_until", lambda *_: (Length(2, 1), 60))
    cli("fit", *SMALL, "--minutes=1", "--trainer.max_time=00:00:00:00", status=124)
    cli("fit", *SMALL)
    assert read_json(RUN / "metrics.json")["run_steps"] == 2
    assert "--trainer.default_root_dir" in cli("fit", *SMALL).out


def test_a_run_in_bf16_may_go_on_in_float32_only_where_bf16_is_emulated(cli, data, monkeypatch):
    monkeypatch.setattr(fit, "has_native_bf16", lambda _: False)
    started = cli("fit", "-c", TINY, "--trainer.precision=bf16", "--trainer.max_steps=1")
    assert "emulates bf16" in started.err
    again = "fit", "-c", TINY, "--trainer.precision=32", "--trainer.max_steps=2"
    with monkeypatch.context() as patch:
        patch.setattr(fit, "has_native_bf16", lambda _: True)
        cli(*again, error="trainer.precision was bf16-mixed")
    assert "Resuming" in cli(*again).err


def test_check_reports_on_the_data_even_if_the_gpu_cannot_be_used(cli, data, monkeypatch):
    def fail(*_):
        raise UserError("the driver is too old")

    monkeypatch.setattr(Machine, "detect", fail)
    checked = cli("check", "--data.root=data/clear")
    assert "contact sheet" in checked.out
    assert "driver is too old" in checked.err
