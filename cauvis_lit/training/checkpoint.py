"""The checkpoint file. docs/checkpoints.md describes its format."""

import io
import pickle
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cauvis_lit.data.pixel_range import SIXTEEN_BITS
from cauvis_lit.detector import Detector
from cauvis_lit.errors import UserError
from cauvis_lit.utils.files import replacing
from cauvis_lit.utils.yaml_files import check_size

FORMAT_VERSION = 1


@dataclass
class Checkpoint:
    path: Path
    settings: dict[str, Any]  # `model` and `data`; the latter has the class names.
    state_dict: dict[str, Tensor]
    pretrained_hash: str | None  # Of the weights that supply what `state_dict` leaves out.
    global_step: int = 0
    training: dict[str, Any] | None = None  # All else that a run needs to go on.
    images: dict[str, Tensor] | None = None  # Hashes of its data; see `SeenImages`.

    @classmethod
    def of(cls, detector: Detector, settings: Mapping[str, Any], path: Path) -> "Checkpoint":
        borrowed = {f"backbone.{name}" for name in detector.backbone.borrowed}
        state = {k: v.cpu() for k, v in detector.state_dict().items() if k not in borrowed}
        kept = {group: settings[group] for group in ("model", "data")}
        return cls(path, kept, state, detector.backbone.pretrained_hash)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        content = load_tensors(path, "If it is MMDetection's, convert it with import-mmdet.")
        if not isinstance(content, dict) or "format_version" not in content:
            raise UserError(
                f"{path}: not a cauvis-lit checkpoint. "
                "If it is MMDetection's, convert it with import-mmdet."
            )
        if (version := content["format_version"]) != FORMAT_VERSION:
            raise UserError(
                f"{path}: its format is version {version}, and this release reads version "
                f"{FORMAT_VERSION}; upgrade cauvis-lit"
            )
        match content:
            case {
                "settings": {"model": dict(model), "data": dict(data)},
                "state_dict": dict(state),
                "pretrained_hash": str() | None as pretrained_hash,
                "global_step": int(step),
                "training": dict() | None as training,
            } if all(isinstance(tensor, Tensor) for tensor in state.values()):
                # Before this setting existed, 16 bits were scaled from their full range.
                settings = {"model": model, "data": {"pixel_range": list(SIXTEEN_BITS)} | data}
                check_size(settings, path)
                images = content.get("images")
                return cls(path, settings, state, pretrained_hash, step, training, images)
        raise UserError(f"{path}: a damaged checkpoint: some of its entries are missing or wrong")

    def write(self) -> None:
        with replacing(self.path) as file:
            file.write(self.as_bytes())

    def as_bytes(self) -> memoryview:
        """Files are written from memory, as PyTorch's error for a full disk names no cause."""
        content = {key: value for key, value in vars(self).items() if key != "path"}
        torch.save({"format_version": FORMAT_VERSION, **content}, buffer := io.BytesIO())
        return buffer.getbuffer()

    def load_into(self, detector: Detector) -> None:
        backbone, own = detector.backbone, detector.state_dict()
        if self.pretrained_hash not in (None, backbone.pretrained_hash):
            raise UserError(
                f"{self.path}: it was trained on other pretrained weights than these (hash "
                f"{self.pretrained_hash}); name their file with --model.backbone.weights"
            )
        borrowed = {f"backbone.{name}" for name in backbone.borrowed}
        if problem := misfit(self.state_dict, own, borrowed):
            raise UserError(
                f"{self.path}: does not fit the model that the settings give: {problem}"
            )
        detector.load_state_dict(self.state_dict, strict=False)
        backbone.borrowed = frozenset(
            name for name in backbone.borrowed if f"backbone.{name}" not in self.state_dict
        )


def load_tensors(path: Path, advice: str = "") -> Any:
    """A PyTorch file's content. No code in it is run."""
    try:
        with path.open("rb") as file:
            # PyTorch writes checksums, but does not compare them.
            if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
                raise zipfile.BadZipFile
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged file can raise nearly anything.
        if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
            cause = str(error.strerror)
        elif isinstance(error, pickle.UnpicklingError) and "GLOBAL" in str(error):
            cause = f"it holds Python objects, which are never loaded. {advice}".strip()
        elif isinstance(error, zipfile.BadZipFile):
            cause = "a damaged checkpoint: its content does not match its checksums"
        else:
            cause = "not a checkpoint, or a damaged or cut-off one"
        raise UserError(f"{path}: {cause}") from error


def misfit(
    given: Mapping[str, Tensor], wanted: Mapping[str, Tensor], optional: set[str]
) -> str | None:
    """The first reason why `given` cannot be loaded in place of `wanted`."""
    for name, tensor in wanted.items():
        if name in given and given[name].shape != tensor.shape:
            return f"{name} is {list(given[name].shape)}, not {list(tensor.shape)}"
        if name not in given and name not in optional:
            return f"it lacks {name}"
    return next((f"the model has no {name}" for name in given if name not in wanted), None)
