"""A backbone's pretrained weights: where they come from, and the hash that identifies them."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import huggingface_hub
import timm
import torch
from safetensors.torch import load_file
from torch import Tensor

from cauvis_lit.errors import UserError, full_message

_HUB_FILE = "model.safetensors"


def find_weights(name: str, file: str | None = None) -> Path:
    """The user's file, or else the hub's: from its cache, or downloaded."""
    return Path(file).expanduser() if file else cached_weights(name) or download_weights(name)


def cached_weights(name: str) -> Path | None:
    """The file of timm's model `name`, if the hub's cache has it."""
    found = huggingface_hub.try_to_load_from_cache(_repository(name), _HUB_FILE)
    return Path(found) if isinstance(found, str) else None


def download_weights(name: str) -> Path:
    repository = _repository(name)
    try:
        return Path(huggingface_hub.hf_hub_download(repository, _HUB_FILE))
    except Exception as error:  # The hub passes on the errors of whichever HTTP client it has.
        raise UserError(
            f"cannot download {repository}: {full_message(error)}\n"
            f"Fetch https://huggingface.co/{repository}/resolve/main/{_HUB_FILE} on another "
            "machine, and pass it as --model.backbone.weights FILE."
        ) from error


def read_weights(path: Path) -> dict[str, Tensor]:
    """The tensors of a safetensors file or of a PyTorch state dict."""
    if not path.is_file():
        raise UserError(f"{path}: no such file (model.backbone.weights)")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {name: tensor.detach() for name, tensor in state.items()}
    except Exception as error:  # A damaged file can raise nearly anything.
        raise UserError(f"{path}: not a file of weights, or a damaged one") from error


def hash_weights(state: Mapping[str, Tensor]) -> str:
    """SHA-256 over the tensors' float32 values, in order of name: the same for any file format."""

    def digest(name: str) -> bytes:
        return hashlib.sha256(state[name].float().contiguous().numpy().data).digest()

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return hashlib.sha256(b"".join(pool.map(digest, sorted(state)))).hexdigest()


def _repository(name: str) -> str:
    config = timm.models.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id:
        raise UserError(f"model.backbone.name: timm has no pretrained weights for {name}")
    return config.hf_hub_id
