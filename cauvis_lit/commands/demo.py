"""`demo`: make a small data set, train on its clear images, and score and draw the foggy ones."""

from argparse import Namespace
from pathlib import Path

from cauvis_lit.data.synthetic import write_shapes
from cauvis_lit.distributed.collectives import alone
from cauvis_lit.distributed.launch import lone_fabric
from cauvis_lit.inference.prediction import Prediction
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.config_files import PACKAGED
from cauvis_lit.training.fit import fit
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.console import err
from cauvis_lit.utils.files import make_writable_folder

_FOLDER = Path("cauvis-demo")
_PICTURES = 4  # Of each domain.


def run(arguments: Namespace, overrides: list[str]) -> None:
    settings = Settings([str(PACKAGED / "demo.yaml")], overrides)
    if not (_FOLDER / "data").exists():
        err.print(f"Drawing the data into {_FOLDER / 'data'}")
        make_writable_folder(_FOLDER)
        write_shapes(_FOLDER / ".data.partial")
        (_FOLDER / ".data.partial").rename(_FOLDER / "data")
    result = fit(settings)
    if not result.is_global_zero:
        return
    with alone():  # Rank 0 draws alone.
        images = {
            path.name: path
            for split in settings.data().domains.values()
            for path in map(split.path, range(min(_PICTURES, len(split))))
        }
        best, fabric = Checkpoint.read(result.run.best), lone_fabric(settings.trainer_arguments())
        predictor = Predictor(best, settings, fabric)
        Prediction(predictor, _FOLDER / "detections").run(images)
