from pathlib import Path

import torch

from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.transfer import known_classes, start_from
from tests.helpers import TINY, weights


def test_known_classes_keep_their_rows_and_new_ones_start_anew(trained):
    classes = ["Triangle", "star", "disc", "moon"]
    detector = Settings([str(TINY)], [f"--data.classes={classes}"]).module().detector
    fresh = {name: tensor.clone() for name, tensor in detector.state_dict().items()}
    start_from(checkpoint := Checkpoint.read(trained / "best.ckpt"), detector, classes)
    assert known_classes(checkpoint, classes) == {0: 2, 2: 0}
    old, resized = weights(trained / "best.ckpt"), 0
    for name, tensor in detector.state_dict().items():
        if tensor.shape != old[name].shape:
            resized += 1
            old[name] = torch.stack([old[name][2], fresh[name][1], old[name][0], fresh[name][3]])
        assert torch.equal(tensor, old[name]), name
    assert resized == 7


def test_a_run_starts_from_a_checkpoint_and_resumes_without_it(trained, data, cli):
    Path("old.ckpt").write_bytes((trained / "last.ckpt").read_bytes())
    argv = "fit", "-c", TINY, "--start_from=old.ckpt", "--data.classes=[square]", "--model.lr=1e-9"
    cli(*argv, "--model.head.queries=5", error="needs a --config of that model")
    assert "knew 1 of 1 classes" in cli(*argv, "--trainer.max_epochs=1").err
    Path("old.ckpt").unlink()
    assert "at step 3 of 6" in cli(*argv).err
    new, old = weights(Path("checkpoints/tiny/last.ckpt")), weights(trained / "last.ckpt")
    torch.testing.assert_close(new["head.content"], old["head.content"])
