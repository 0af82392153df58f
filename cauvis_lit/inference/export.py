"""Exporting a detector. Each file is loaded again and compared with the checkpoint."""

import json
import logging
import shutil
import tempfile
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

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

_SCORE_TOLERANCE, _PIXEL_TOLERANCE = 0.002, 1.0
# Rounding can swap two proposals with almost equal scores, so a few detections may differ.
_MIN_AGREEMENT = 0.9
_MAX_CHECKED_IMAGES = 8
_SCRATCH = ".export.partial-"

Agreement = dict[str, int]  # The checkpoint's `detections`, and how many of them `agree`.
_Model = Callable[[Tensor], Sequence[Any]]


def export(
    checkpoint: Checkpoint,
    settings: Settings,
    formats: Sequence[str],
    folder: Path,
    source: Path | None = None,
    half: bool = False,
) -> dict[str, Agreement]:
    """Write `model.<format>` and `model.json`, if all files pass the check on `source`'s images.

    With `half`, the models are in mixed precision, and are named `model.fp16.<format>`.
    """
    stem = "model.fp16" if half else "model"
    writers = {f"{stem}.{name}": write for name, write in _WRITERS.items() if name in formats}
    if "onnx" in formats:
        require_extra("export", "onnx", "onnxscript", "onnxruntime")
    output = OutputFolder(folder, "export")
    output.claim([*writers, "model.json"])
    pixel_range = settings.data().pipeline.pixel_range
    batches = _test_batches(source, pixel_range)
    on_cpu = settings.trainer_arguments() | {"accelerator": "cpu", "devices": 1, "precision": "32"}
    predictor = Predictor(checkpoint, settings, lone_fabric(on_cpu))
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
                    files[name] = _compare([model(batch) for batch in batches], expected)
                    del model  # It holds a copy of the weights.
            except Exception as error:  # The exporters raise dozens of types.
                cause = full_message(error)
                raise UserError(f"{checkpoint.path}: cannot export {name}: {cause}") from error
            if files[name]["agree"] < _MIN_AGREEMENT * files[name]["detections"]:
                cause = describe_agreement(files[name])
                raise UserError(f"{checkpoint.path}: {name} is not kept: only {cause}")
        for path in Path(scratch).iterdir():
            with path.open("rb") as checked, output.writing(path.name) as file:
                shutil.copyfileobj(checked, file)
    about = {"classes": predictor.classes, "pixel_range": pixel_range, "files": kept | files}
    output.write_json("model.json", {"checkpoint": checkpoint.path.name, **origin, **about})
    return files


def describe_agreement(agreement: Agreement) -> str:
    return (
        f"{agreement['agree']:,} of {agreement['detections']:,} detections match the checkpoint's, "
        f"within {_SCORE_TOLERANCE} in score and {_PIXEL_TOLERANCE:g} pixel"
    )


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


def _write_onnx(program: ExportedProgram, path: Path, classes: list[str]) -> _Model:
    import onnxruntime

    outputs, axes = list(BatchDetections._fields), {"images": {0: "batch", 1: "height", 2: "width"}}
    onnx = torch.onnx.export(program, output_names=outputs, dynamic_shapes=axes, verbose=False)
    assert onnx is not None
    onnx.model.metadata_props["classes"] = json.dumps(classes)
    onnx.save(path, external_data=False)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda images: session.run(outputs, {"images": images.numpy()})


# The program is saved first, because the ONNX exporter traces it again and can add shape guards.
_WRITERS = {"pt2": _write_program, "onnx": _write_onnx}


def _compare(results: list[Sequence[Any]], expected: list[BatchDetections]) -> Agreement:
    """Counts the checkpoint's detections that are among the results, in any order."""
    agree = []
    for result, batch in zip(results, expected, strict=True):
        boxes, scores, labels = (torch.as_tensor(part)[:, None] for part in result)
        same = (batch.boxes[:, :, None] - boxes).abs().amax(-1) <= _PIXEL_TOLERANCE
        same &= (batch.scores[..., None] - scores).abs() <= _SCORE_TOLERANCE
        agree += (same & (batch.labels[..., None] == labels)).any(-1)[batch.scores > 0].tolist()
    return {"agree": sum(agree), "detections": len(agree)}
