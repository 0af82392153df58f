import pytest
import timm
import torch
from safetensors.torch import save_file

from cauvis_lit.backbone.resnet import ResNet
from cauvis_lit.errors import UserError


def tiny(**arguments):
    return ResNet(
        **{"image_size": 64, "name": "test_resnet", "weights": "a.safetensors"} | arguments
    )


@pytest.fixture(autouse=True)
def theirs(_isolated):
    model = timm.create_model("test_resnet", zero_init_last=False)
    model(torch.randn(2, 3, 32, 32))  # Moves the norms' statistics.
    save_file(model.state_dict(), "a.safetensors")
    return model.eval()


def test_in_training_it_is_timms_resnet_in_inference(theirs):
    images, ours = torch.randn(2, 3, 40, 70), tiny(taps=[3, 4]).train()
    expected = theirs.forward_intermediates(images, indices=[3, 4], intermediates_only=True)
    torch.testing.assert_close(ours(images), expected)
    assert ours.channels == [item.shape[1] for item in expected]


def test_the_later_convolutions_train_and_checkpoints_keep_those_alone():
    ours = tiny(taps=[3])
    ours(torch.randn(1, 3, 32, 32))[0].sum().backward()
    trained = {name: p for name, p in ours.named_parameters() if p.requires_grad}
    assert {name.split(".")[1] for name in trained} == {"layer2", "layer3"}
    assert all(p.dim() == 4 and p.grad.any() for p in trained.values())
    assert ours.state_dict().keys() - ours.pretrained_keys == trained.keys()


def test_an_old_file_without_counters_has_the_same_hash(theirs):
    torch.save({k: v for k, v in theirs.state_dict().items() if v.dim()}, "a.pth")
    assert tiny(weights="a.pth").pretrained_hash == tiny().pretrained_hash


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"name": "test_vit"}, "timm has no ResNet test_vit"),
        ({"name": "test_resnet.nothing"}, "cannot use test_resnet.nothing"),
        ({"name": "resnet10t"}, "not the weights of resnet10t"),
        ({"taps": [3, 5]}, "from 1 to 4"),
    ],
)
def test_bad_settings_are_named(arguments, message):
    with pytest.raises(UserError, match=message):
        tiny(**arguments)
