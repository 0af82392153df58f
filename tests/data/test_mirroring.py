import pytest
import torch
from lightning import Fabric

from cauvis_lit.data.mirroring import sided_classes
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY

SIDED = "--data.classes=[disc, square, no_left_turn]"


@pytest.mark.parametrize(
    "names",
    [
        "turn_left,turn_right",
        "left_hand,right_hand",
        "TurnLeft",
        "no_left_turn",
        "Keep RIGHT",
        "arrow-right2",
        "turnleft,keepright,RIGHTHAND,UpRight",
        "hand_L,hand_R",
        "LEye,REye",
        "clockwise,Anticlockwise,rotate_ccw",
        "facing east,facing west",
        "b,d",
        "Linksabbieger,virage à droite,giro_izquierda,налево,左转,←",
    ],
)
def test_names_that_tell_left_from_right(names):
    sided = names.split(",")
    assert sided_classes(["car", *sided, "stop"]) == sided


@pytest.mark.parametrize(
    "names",
    [
        "bus,bike,car,motor,person,rider,truck",
        "bright spot,upright piano,copyright,cleft,leftovers,traffic light,freight",
        "size_L,type_b,west highland terrier,0,1,directory,rechteck",
    ],
)
def test_names_that_do_not(names):
    assert sided_classes(names.split(",")) == []


@pytest.mark.parametrize(
    ("words", "mirrors"),
    [([], True), ([SIDED], False), ([SIDED, "--data.flip_probability=0.5"], True)],
)
def test_sided_classes_are_mirrored_only_on_request(words, mirrors, data):
    def images(*more):
        source = Settings([str(TINY)], [*words, *more]).data()
        steps = source.epoch_loader(0, Fabric(accelerator="cpu"))
        return torch.cat([batch.images for step in steps for batch in step.batches])

    assert torch.equal(images(), images("--data.flip_probability=0")) != mirrors


def test_fit_says_so_and_does_not_go_on_with_a_mirrored_run(data, cli):
    fit = "fit", "-c", TINY, SIDED, "--trainer.max_time=00:00:00:00"
    printed = cli(*fit, "--trainer.default_root_dir=other", status=124)
    assert "no_left_turn, so no image is mirrored" in printed.err
    assert "Set it to 0" in cli(*fit, "--data.flip_probability=0.5", status=124).err
    cli(*fit, error="data.flip_probability was 0.5, and is now 0.0")
