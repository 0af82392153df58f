"""Reading a transformers detector from the hub or a folder, without running any code from it."""

import io
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from cauvis_lit.errors import UserError, full_message, require_extra
from cauvis_lit.sizes import Size, width_and_height

STATE_KEY = "head.architecture"
"""The entry of a state dict that holds `Architecture.as_tensor`."""

# The supported values of `model_type`, and their image processors.
_PROCESSORS = {
    "d_fine": "RTDetrImageProcessor",
    "detr": "DetrImageProcessor",
    "rf_detr": "RfDetrImageProcessor",
    "rt_detr": "RTDetrImageProcessor",
    "rt_detr_v2": "RTDetrImageProcessor",
}
# Through these keys of a config, transformers would fetch code or kernels, or import a package.
_NAMES_CODE = re.compile(r"auto_map|_implementation|(quantization|kernel|fusion)_config")


@dataclass(frozen=True)
class Architecture:
    """All of a model but its weights. Checkpoints hold it, so that they open without the hub.

    Args:
        name: The model's id on the hub, or its folder.
        config: The content of `config.json`.
        preprocessor: The content of `preprocessor_config.json`.
        columns: Only for a baseline, which keeps the model's own classes. For each of the data's
            classes, its index among those, or -1.
    """

    name: str
    config: dict[str, Any]
    preprocessor: dict[str, Any]
    columns: list[int] | None = None

    def __post_init__(self) -> None:
        require_extra("pretrained", "transformers")
        if (kind := self.config.get("model_type")) not in _PROCESSORS:
            raise UserError(
                f"model.name: {self.name} is of type {kind}; the supported detectors are "
                f"{', '.join(_PROCESSORS)}"
            )

    @classmethod
    def read(cls, name: str) -> "Architecture":
        with _explained(name):
            files = (_find_file(name, f"{part}.json") for part in ("config", "preprocessor_config"))
            config, preprocessor = (_parse(file.read_bytes()) for file in files)
            return cls(name, config, preprocessor)

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "Architecture":
        with _explained("the checkpoint's model"):
            return cls(**_parse(tensor.numpy().tobytes()))

    def as_tensor(self) -> Tensor:
        content = {field: getattr(self, field) for field in self.__dataclass_fields__}
        return torch.frombuffer(bytearray(json.dumps(content).encode()), dtype=torch.uint8)

    @property
    def classes(self) -> list[str]:
        return [str(name) for _, name in sorted(self._model_config().id2label.items())]

    def input_size(self, image_size: Size | None) -> tuple[Size, int | None]:
        """`data.image_size` and `data.longest_side`: the model's own, or scaled to a given size."""
        size = self._processor.size
        side = size.shortest_edge if image_size is None else image_size
        if size.shortest_edge and isinstance(side, int):
            return side, round(side * (size.longest_edge or 1333) / size.shortest_edge)
        if image_size is not None:
            self._check_size(image_size)
            return image_size, None
        if not (size.width and size.height):
            raise UserError(f"data.image_size: set it, since {self.name} has the size {dict(size)}")
        return size.width if size.width == size.height else (size.width, size.height), None

    def normalization(self) -> tuple[Tensor, Tensor]:
        """The mean and the standard deviation [3, 1, 1], for pixels from 0 to 255."""
        own = self._processor
        scale = own.rescale_factor if own.do_rescale else 1
        mean, std = (own.image_mean, own.image_std) if own.do_normalize else (0.0, 1.0)
        return tuple(torch.tensor(x).expand(3)[:, None, None] / scale for x in (mean, std))  # type: ignore[return-value]

    def build(self, classes: int) -> Any:
        """The model with random weights."""
        from transformers import AutoModelForObjectDetection

        config = self._model_config()
        if self.columns is None:
            config.num_labels = classes
        config.anchor_image_size = config.eval_size = None  # They would fix the input's size.
        config.initializer_bias_prior_prob = 0.01  # Or new classes would outscore the known ones.
        with _explained(self.name):
            return AutoModelForObjectDetection.from_config(
                config, dtype=torch.float32, trust_remote_code=False
            )

    def read_weights(self) -> Mapping[str, Tensor]:
        """The pretrained weights, under the names that this release of transformers gives them."""
        from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING

        config = self._model_config()
        with _explained(self.name), _quiet():
            model, report = MODEL_FOR_OBJECT_DETECTION_MAPPING[type(config)].from_pretrained(
                None,
                config=config,
                state_dict=load_file(_find_file(self.name, "model.safetensors")),
                dtype=torch.float32,
                use_kernels=False,  # By default it runs kernels from the hub.
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:
            raise UserError(f"model.name: the weights of {self.name} lack {min(missing)}")
        return model.state_dict()

    def _check_size(self, image_size: Size) -> None:
        """The feature maps must line up, and have a cell for each query to start from."""
        if (config := self._model_config()).model_type == "detr":
            return
        backbone = config.backbone_config
        strides = getattr(config, "feat_strides", None) or [backbone.patch_size]
        multiple = max(strides) * getattr(backbone, "num_windows", 1)
        sides = np.array(width_and_height(image_size))
        if any(sides % multiple) or sum((sides // s).prod() for s in strides) < config.num_queries:
            raise UserError(
                f"data.image_size: {self.name} cannot take {image_size}. It needs a multiple of "
                f"{multiple} that is large enough for its {config.num_queries} queries."
            )

    def _model_config(self) -> Any:
        from transformers import CONFIG_MAPPING

        with _explained(self.name):  # It gets a copy, since it changes what it is given.
            return CONFIG_MAPPING[self.config["model_type"]](**_parse(json.dumps(self.config)))

    @cached_property
    def _processor(self) -> Any:
        import transformers

        with _explained(self.name):
            kind = getattr(transformers, _PROCESSORS[self.config["model_type"]])
            return kind.from_dict(self.preprocessor)


def _find_file(name: str, file: str) -> Path:
    """A folder's file, or else the hub's: from its cache, or downloaded."""
    if (folder := Path(name).expanduser()).is_dir():
        if not (folder / file).is_file():
            raise UserError(f"model.name: {folder} has no {file}; save_pretrained writes it")
        return folder / file
    try:
        cached = huggingface_hub.try_to_load_from_cache(name, file)
        return Path(
            cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, file)
        )
    except Exception as error:  # The hub passes on the errors of whichever HTTP client it has.
        cause = " ".join(full_message(error).split())
        raise UserError(
            f"model.name: {name} is not a folder, and the hub gives no {file} for it: {cause}"
        ) from error


def _parse(text: str | bytes) -> dict[str, Any]:
    def without_code(entries: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entries.items() if not _NAMES_CODE.search(key)}

    return json.loads(text, object_hook=without_code)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hide the progress bar and the table of unused weights, which every rank would print."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.set_verbosity(level)


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"model.name: cannot load {name}: {full_message(error)}") from error
