import torch
from safetensors.torch import save_file

from cauvis_lit.backbone import FrozenViT
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.options import Speed
from tests.helpers import TINY


def test_the_updates_start_at_zero_and_alone_train_and_are_saved():
    arguments = {"image_size": 32, "name": "test_vit", "taps": [1]}
    save_file(FrozenViT(**arguments, pretrained=False).vit.state_dict(), "vit.safetensors")
    plain, tuned = (FrozenViT(**arguments, weights="vit.safetensors", low_rank=r) for r in (0, 2))
    images = torch.randn(1, 3, 32, 32)
    found = tuned(images)
    assert torch.equal(plain(images)[0], found[0])
    found[0].square().sum().backward()
    trained = {name for name, weight in tuned.named_parameters() if weight.grad is not None}
    assert trained == tuned.state_dict().keys() - tuned.pretrained_keys
    assert len(trained) == 2 * 4 * 2  # Blocks up to the last tap, their linear layers, factors.


def test_in_bf16_the_updates_stay_float32_and_the_frozen_weights_do_not():
    detector = Settings([str(TINY)], ["--model.backbone.low_rank=2"]).module().detector
    Speed().apply(detector, "bf16-mixed")
    layer = detector.backbone.vit.blocks[0].mlp.fc1
    assert (layer.weight.dtype, layer.up.weight.dtype) == (torch.bfloat16, torch.float32)
