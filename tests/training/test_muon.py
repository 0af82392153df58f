import pytest
import torch

from cauvis_lit.training import muon
from cauvis_lit.training.settings import Settings
from tests.helpers import TINY


@pytest.mark.parametrize("bf16", [False, True])
def test_the_steps_are_those_of_pytorchs_two_optimisers(bf16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bf16)
    start = [torch.randn(shape) for shape in [(32, 48), (32, 48), (64, 32), (7,)]]
    ours, theirs = ([t.clone().requires_grad_() for t in start] for _ in range(2))
    rates = {"lr": 0.01, "weight_decay": 0.1}
    optimizers = [
        muon.MuonAdamW([{"params": ours[:3], "muon": True}, {"params": ours[3:]}], **rates),
        torch.optim.Muon(theirs[:3], adjust_lr_fn="match_rms_adamw", **rates),
        torch.optim.AdamW(theirs[3:], **rates),
    ]
    for _ in range(4):
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, first in zip(ours, theirs, start, strict=True):
        assert (mine - other).norm() < 0.03 * (other - first).norm()


def test_a_matrix_with_a_gradient_of_zero_stays():
    assert not muon.orthogonalise(torch.zeros(1, 32, 32)).any()


def test_a_step_that_overflows_under_a_scaler_is_skipped():
    weight, scaler = torch.ones(32, 32, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = muon.MuonAdamW([{"params": [weight], "muon": True}], fused=True)
    scaler.scale(weight.sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert (weight == 1).all()


def test_every_weight_has_one_optimiser_and_many_classes_change_nothing():
    classes = f"--data.classes={[f'c{n}' for n in range(40)]}"
    module = Settings([str(TINY)], ["--model.muon=true", classes]).module()
    names = {p: name for name, p in module.named_parameters() if p.requires_grad}
    *plain, hidden = (
        [names[p] for p in group["params"]] for group in module.configure_optimizers().param_groups
    )
    assert sorted([*plain[0], *plain[1], *hidden]) == sorted(names.values())
    assert "detector.head.decoder.0.among.qkv.weight" in hidden
    assert not [name for name in hidden if "classifier" in name or "backbone" in name]
