import gc
from contextlib import nullcontext

import pytest
import torch
from lightning import Fabric

from cauvis_lit.distributed.precision import DTYPES
from cauvis_lit.doctor.comparisons import option
from cauvis_lit.errors import UserError
from cauvis_lit.structures import Step, TrainingBatch
from cauvis_lit.training.settings import Settings
from cauvis_lit.training.speed.graphs import cuda_graphs
from tests.helpers import TINY, random_targets
from tests.training import fake_graphs

CPU = torch.device("cpu")


@pytest.fixture
def faked(monkeypatch):
    fake_graphs.install(monkeypatch)


def train(graphs, precision, flags):
    """Two steps of two passes, and then one with more boxes and one with fewer images."""
    settings = Settings([str(TINY)], ["--model.head.denoiser.pairs=32", *flags])
    module, data, dtype = settings.module(), settings.data(), DTYPES[precision]
    steps = [[(1, 2), (3, 0)], [(5, 5), (0, 0)], [(40, 1)], [(2,)]]
    steps = [
        [
            TrainingBatch(torch.randint(256, (len(n), 3, 48, 48)).byte(), random_targets(*n), n[0])
            for n in step
        ]
        for step in steps
    ]
    fabric = Fabric(accelerator="cpu", precision=precision)
    fabric.strategy.precision.forward_context = lambda: torch.autocast(
        "cpu", enabled=dtype != torch.float32, cache_enabled=False
    )
    with cuda_graphs(module, data, 2, CPU, dtype) if graphs else nullcontext():
        model, optimizer = fabric.setup(module, module.configure_optimizers())
        losses = [module.take_step(Step(step, 0), model, optimizer)["loss"] for step in steps]
        with fabric.autocast():
            found = module.detector.eval().detect(steps[0][0].images, torch.ones(2, 2))
    assert not any(type(item) is fake_graphs.Graph for item in gc.get_objects())
    assert "forward" not in vars(module.detector.backbone)
    return losses, found.scores, module.state_dict()


@pytest.mark.parametrize(
    ("precision", "flags"),
    [
        ("32-true", []),
        ("bf16-mixed", ["--model.backbone.low_rank=2", "--model.head.cell_matches=2"]),
        ("32-true", ["--model.backbone.adapter=null"]),
    ],
)
def test_replayed_steps_are_the_eager_ones(faked, precision, flags):
    torch.testing.assert_close(
        train(True, precision, flags), train(False, precision, flags), rtol=1e-3, atol=2e-4
    )
    backward = 3 if "--model.backbone.adapter=null" in flags else 4
    # The crowded pass replays all but its decoder, and the short one nothing.
    assert fake_graphs.Graph.replays == 5 * (4 + backward) - 2


def test_a_part_that_waits_for_the_device_is_refused_by_name(faked, module):
    forward = module.detector.neck.norms[0].forward
    module.detector.neck.norms[0].forward = lambda x: forward(x) * x.max().item()
    graphs = cuda_graphs(module, Settings([str(TINY)]).data(), 1, CPU, torch.float32)
    with pytest.raises(UserError, match="cuda_graphs: turn it off"), graphs:
        pass


@pytest.mark.gpu
@pytest.mark.parametrize("precision", DTYPES)
def test_on_a_gpu(precision):
    assert option("cuda_graphs", torch.device("cuda", 0), precision)["error"] < 0.1
