"""`export`: the detector as ONNX and as a `torch.export` program, both checked."""

import json
import logging
import shutil
import tempfile
import warnings
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.export import Dim, ExportedProgram

from cauvis_lit.backbone.weights import hash_weights
from cauvis_lit.data.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, read_image
from cauvis_lit.data.pixel_range import PixelRange
from cauvis_lit.data.synthetic import draw_scene
from cauvis_lit.distributed.launch import lone_fabric
from cauvis_lit.errors import UserError, full_message, require_extra
from cauvis_lit.inference.portable import Portable
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.structures import BatchDetections
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.loading import settings_of
from cauvis_lit.utils.console import err, out
from cauvis_lit.utils.files import walk_files
from cauvis_lit.utils.outputs import OutputFolder

_OUTPUTS = ["boxes", "scores", "labels"]
_SCORE, _PIXELS = 0.002, 1.0  # Within these, two detections are the same.
# Proposals whose scores tie to rounding can swap their queries, so a few detections may differ.
_LEAST_AGREEMENT = 0.9
_CHECKED_IMAGES = 8
_SCRATCH = ".export.partial-"

_Runner = Callable[[Tensor], Sequence[Any]]


def run(arguments: Namespace, overrides: list[str]) -> None:
    writers = {f"model.{name}": _WRITERS[name] for name in arguments.format}
    if "model.onnx" in writers:
        require_extra("export", "onnx", "onnxscript", "onnxruntime")
    checkpoint = Checkpoint.read(arguments.ckpt_path)
    folder = arguments.out or checkpoint.path.with_name(f"export-{checkpoint.path.stem}")
    output = OutputFolder(folder, "export")
    output.claim([*writers, "model.json"])
    before, weights = output.read_json("model.json"), hash_weights(checkpoint.state_dict)
    earlier = before.get("files", {})
    kept = {
        name: earlier[name] for name in earlier if name not in writers and (folder / name).exists()
    }
    settings = settings_of(checkpoint, arguments.config, [*overrides, "--speed.compile=false"])
    pixel_range = settings.data().pipeline.pixel_range
    batches = _batches(arguments.source, pixel_range)
    plain = settings.trainer_arguments() | {"accelerator": "cpu", "devices": 1, "precision": "32"}
    predictor = Predictor(checkpoint, settings, lone_fabric(plain))
    made_from: dict[str, Any] = {"weights": weights, "nms_iou": predictor.detector.nms_iou}
    if kept and (changed := [key for key in made_from if before.get(key) != made_from[key]]):
        raise UserError(
            f"{folder / min(kept)}: it has other {changed[0]}; export it too, or name another --out"
        )

    expected = [predictor.detect(predictor.pipeline.batch(list(b.numpy()))) for b in batches]
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    files = {}
    for left in folder.glob(f"{_SCRATCH}*"):  # By an export that was stopped.
        shutil.rmtree(left, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        program = None
        for name, write in writers.items():
            err.print(f"Exporting {name}")
            try:
                with warnings.catch_warnings(action="ignore"):
                    program = program or _trace(predictor)
                    runner = write(program, Path(scratch, name), predictor.classes)
                    files[name] = _compare([runner(batch) for batch in batches], expected)
            except Exception as error:  # The exporters have dozens of types.
                raise UserError(f"{checkpoint.path}: no {name}: {full_message(error)}") from error
            del runner
            if files[name]["agree"] < _LEAST_AGREEMENT * files[name]["detections"]:
                raise UserError(
                    f"{checkpoint.path}: {name} is not kept: only {_words(files[name])}"
                )
        about: dict[str, Any] = {"checkpoint": checkpoint.path.name, **made_from}
        about |= {"classes": predictor.classes, "pixel_range": pixel_range, "files": kept | files}
        for path in Path(scratch).iterdir():
            with path.open("rb") as checked, output.writing(path.name) as file:
                shutil.copyfileobj(checked, file)
        output.write_json("model.json", about)
    for name, figures in files.items():
        out.print(f"{folder / name}: {_words(figures)}.")
    out.print(
        "The input `images` is RGB as uint8 [batch, height, width, 3], of any size. The outputs "
        "are `boxes` (xyxy in its pixels), `scores` and `labels`; model.json has the class names."
    )
    if pixel_range:
        out.print("Scale deeper images to uint8 first, from {:g} to {:g}.".format(*pixel_range))


def _batches(source: Path | None, pixel_range: PixelRange | None) -> list[Tensor]:
    """What the check runs on: other batch and image sizes than those that are traced."""
    if source is None:
        scenes = [np.asarray(draw_scene(np.random.default_rng(seed))[0]) for seed in range(4)]
        return [torch.tensor(np.stack(scenes[:3])), torch.tensor(scenes[3][None, :, 50:201])]
    paths = _images_in(source) if source.is_dir() else [source]
    if not (images := [read_image(path, pixel_range) for path in islice(paths, _CHECKED_IMAGES)]):
        raise UserError(f"{source}: holds no images")
    return [torch.tensor(image[None]) for image in images]


def _images_in(folder: Path) -> Iterator[Path]:
    for path in walk_files(folder):
        if path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            err.print(f"Skipped {path}, whose format is not read")
        elif path.suffix.lower() in IMAGE_SUFFIXES:
            yield path


def _trace(predictor: Predictor) -> ExportedProgram:
    model = Portable(predictor.detector, predictor.pipeline).requires_grad_(False).eval()
    example = torch.zeros(2, 90, 120, 3, dtype=torch.uint8)
    free = dict.fromkeys(range(3), Dim.DYNAMIC)
    # Without the second step, a graph with autocast regions is saved but does not load.
    program = torch.export.export(model, (example,), dynamic_shapes=[free]).run_decompositions({})
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It has the paths of this machine.
    return program


def _write_program(program: ExportedProgram, path: Path, classes: list[str]) -> _Runner:
    torch.export.save(program, path, extra_files={"classes.json": json.dumps(classes)})
    return torch.export.load(path).module()


def _write_onnx(program: ExportedProgram, path: Path, classes: list[str]) -> _Runner:
    import onnxruntime

    names = {"images": {0: "batch", 1: "height", 2: "width"}}
    onnx = torch.onnx.export(program, output_names=_OUTPUTS, dynamic_shapes=names, verbose=False)
    assert onnx is not None
    onnx.model.metadata_props["classes"] = json.dumps(classes)
    onnx.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(_OUTPUTS, {"images": images.numpy()})


_WRITERS = {"pt2": _write_program, "onnx": _write_onnx}


def _compare(results: list[Sequence[Any]], expected: list[BatchDetections]) -> dict[str, int]:
    """How many of the checkpoint's detections are among the results, in whatever order."""
    agree = []
    for result, true in zip(results, expected, strict=True):
        boxes, scores, labels = (torch.as_tensor(part)[:, None] for part in result)
        same = (true.boxes[:, :, None] - boxes).abs().amax(-1) <= _PIXELS
        same &= (true.scores[..., None] - scores).abs() <= _SCORE
        agree += (same & (true.labels[..., None] == labels)).any(-1)[true.scores > 0].tolist()
    return {"agree": sum(agree), "detections": len(agree)}


def _words(figures: dict[str, int]) -> str:
    return (
        "{agree:,} of {detections:,} detections match the checkpoint's, ".format(**figures)
        + f"within {_SCORE} in score and {_PIXELS:g} pixel"
    )
