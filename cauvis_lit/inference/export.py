"""Exporting a detector. Each file is loaded again and compared with the checkpoint."""

import copy
import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.export import ExportedProgram

from cauvis_lit.backbone.weights import hash_weights
from cauvis_lit.data.images import IMAGE_SUFFIXES, UNSUPPORTED_SUFFIXES, read_image
from cauvis_lit.data.pixel_range import PixelRange
from cauvis_lit.data.synthetic import draw_scene
from cauvis_lit.distributed.launch import lone_fabric
from cauvis_lit.errors import UserError, full_message, require_extra
from cauvis_lit.inference.portable import trace
from cauvis_lit.inference.predictor import Predictor
from cauvis_lit.structures import BatchDetections
from cauvis_lit.training.checkpoint import Checkpoint
from cauvis_lit.training.settings import Settings
from cauvis_lit.utils.console import err
from cauvis_lit.utils.files import walk_files
from cauvis_lit.utils.outputs import OutputFolder

_MAX_CHECKED_IMAGES = 8
_SCRATCH = ".export.partial-"

Agreement = dict[str, int]  # The checkpoint's `detections`, and how many of them `agree`.
_Model = Callable[[Tensor], Sequence[Any]]


class Tolerance(NamedTuple):
    """How close an export must be. Rounding can swap two proposals, so a few may differ."""

    score: float
    pixels: float  # Of a box's corners.
    of_side: float  # Added to `pixels`, as a fraction of the image's longer side.
    min_agreement: float

    @classmethod
    def of(cls, half: bool) -> "Tolerance":
        return cls(0.05, 1, 0.02, 0.75) if half else cls(0.002, 1, 0, 0.9)

    def describe(self, agreement: Agreement) -> str:
        return (
            f"{agreement['agree']:,} of {agreement['detections']:,} detections match the "
            f"checkpoint's, within {self.score} in score and {self.pixels} pixel"
        ) + (f" plus {self.of_side:.0%} of the image's side" if self.of_side else "")


def export(
    checkpoint: Checkpoint,
    settings: Settings,
    formats: Sequence[str],
    folder: Path,
    source: Path | None = None,
    half: bool = False,
    batched: bool = False,
) -> dict[str, Agreement]:
    """Write `model.<format>` and `model.json`, if all files pass the check on `source`'s images.

    With `half`, the models are in mixed precision, and are named `model.fp16.<format>`.
    Without it and `batched`, the ONNX model takes a batch's images in turn, which suits a CPU.
    """
    stem, tolerance = "model.fp16" if half else "model", Tolerance.of(half)
    # The program is saved first, because the ONNX exporter traces it again and can add guards.
    every: dict[str, Callable[..., _Model]] = {
        "pt2": _write_program,
        "onnx": partial(_write_onnx, batched=batched or half),
    }
    writers = {f"{stem}.{name}": write for name, write in every.items() if name in formats}
    if "onnx" in formats:
        require_extra("export", "onnx", "onnxscript", "onnxruntime")
    output = OutputFolder(folder, "export")
    output.claim([*writers, "model.json"])
    pixel_range = settings.data().pipeline.pixel_range
    batches = _test_batches(source, pixel_range)
    on_cpu = settings.trainer_arguments() | {"accelerator": "cpu", "devices": 1, "precision": "32"}
    predictor = Predictor(checkpoint, settings, lone_fabric(on_cpu))
    # A graph cannot cut an image of any size into tiles, so its caller does.
    predictor.pipeline = copy.copy(predictor.pipeline)
    tile_size, predictor.pipeline.tile = predictor.pipeline.tile, None
    origin = {"weights": hash_weights(checkpoint.state_dict), "nms_iou": predictor.detector.nms_iou}

    # model.json describes the whole folder, so an earlier export there must be of the same model.
    earlier = output.read_json("model.json")
    others = earlier.get("files", {}).items()
    kept = {name: item for name, item in others if name not in writers and (folder / name).exists()}
    if kept and (changed := [key for key in origin if earlier.get(key) != origin[key]]):
        raise UserError(
            f"{folder / min(kept)}: it has other {changed[0]}; export it too, or name another --out"
        )

    expected = [predictor.detect(predictor.pipeline.batch(list(b.numpy()))) for b in batches]
    for name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    for leftover in folder.glob(f"{_SCRATCH}*"):  # From an export that was killed.
        shutil.rmtree(leftover, ignore_errors=True)
    program, files = None, {}
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=folder) as scratch:
        for name, write in writers.items():
            err.print(f"Exporting {name}")
            try:
                with warnings.catch_warnings(action="ignore"):
                    program = program or trace(predictor.detector, predictor.pipeline, half)
                    model = write(program, Path(scratch, name), predictor.classes)
                    files[name] = _compare(model, batches, expected, tolerance)
                    del model  # It holds a copy of the weights.
            except Exception as error:  # The exporters raise dozens of types.
                cause = full_message(error)
                raise UserError(f"{checkpoint.path}: cannot export {name}: {cause}") from error
            if files[name]["agree"] < tolerance.min_agreement * files[name]["detections"]:
                cause = tolerance.describe(files[name])
                raise UserError(f"{checkpoint.path}: {name} is not kept: only {cause}")
        for path in Path(scratch).iterdir():
            with path.open("rb") as checked, output.writing(path.name) as file:
                shutil.copyfileobj(checked, file)
    about: dict[str, Any] = {"classes": predictor.classes, "threshold": predictor.threshold}
    about |= {"pixel_range": pixel_range, "tile_size": tile_size, "files": kept | files}
    output.write_json("model.json", {"checkpoint": checkpoint.path.name, **origin, **about})
    return files


def _test_batches(source: Path | None, pixel_range: PixelRange | None) -> list[Tensor]:
    """The user's images, or drawn ones in a landscape, a portrait and a square shape."""
    if source is None:
        drawn = [np.asarray(draw_scene(np.random.default_rng(seed))[0]) for seed in range(5)]
        scenes = torch.tensor(np.stack(drawn))
        return [scenes[:3], scenes[3:4, :, 50:201].clone(), scenes[4:, :180, :180].clone()]
    batches = list[Tensor]()
    for path in walk_files(source) if source.is_dir() else [source]:
        if len(batches) == _MAX_CHECKED_IMAGES:
            break
        if path == source or path.suffix.lower() in IMAGE_SUFFIXES:
            batches.append(torch.tensor(read_image(path, pixel_range)[None]))
        elif path.suffix.lower() in UNSUPPORTED_SUFFIXES:
            err.print(f"Skipped {path}, whose format is not supported")
    if not batches:
        raise UserError(f"{source}: holds no images")
    return batches


def _write_program(program: ExportedProgram, path: Path, classes: list[str]) -> _Model:
    torch.export.save(program, path, extra_files={"classes.json": json.dumps(classes)})
    return torch.export.load(path).module()


def _write_onnx(program: ExportedProgram, path: Path, classes: list[str], batched: bool) -> _Model:
    import onnxruntime

    from cauvis_lit.inference.onnx_scan import scan_over_images  # It needs the extra.

    outputs, axes = list(BatchDetections._fields), {"images": {0: "batch", 1: "height", 2: "width"}}
    onnx = torch.onnx.export(program, output_names=outputs, dynamic_shapes=axes, verbose=False)
    assert onnx is not None
    if not batched:
        scan_over_images(onnx.model)
    onnx.model.metadata_props["classes"] = json.dumps(classes)
    onnx.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(outputs, {"images": images.numpy()})


def _compare(
    model: _Model, batches: list[Tensor], expected: list[BatchDetections], tolerance: Tolerance
) -> Agreement:
    """Counts the checkpoint's detections that are among the model's, in any order."""
    agree = []
    for images, batch in zip(batches, expected, strict=True):
        boxes, scores, labels = (torch.as_tensor(part)[:, None] for part in model(images))
        pixels = tolerance.pixels + tolerance.of_side * max(images.shape[1:3])
        same = (batch.boxes[:, :, None] - boxes).abs().amax(-1) <= pixels
        same &= (batch.scores[..., None] - scores).abs() <= tolerance.score
        agree += (same & (batch.labels[..., None] == labels)).any(-1)[batch.scores > 0].tolist()
    return {"agree": sum(agree), "detections": len(agree)}
