"""The LightningModule."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import ParallelStrategy
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from cauvis_lit.backbone import Backbone, Neck
from cauvis_lit.detector import Detector
from cauvis_lit.distributed.collectives import count_ranks, sum_over_ranks
from cauvis_lit.errors import UserError, require_fraction, require_not_negative, require_positive
from cauvis_lit.heads import Head
from cauvis_lit.loss import SetLoss
from cauvis_lit.loss.criterion import TERMS
from cauvis_lit.structures import BatchDetections, ImageBatch, Step, Targets
from cauvis_lit.training.muon import MuonAdamW, hidden_matrices
from cauvis_lit.training.schedule import Schedule


class DetectionModule(lightning.LightningModule):
    """The detector with its loss and its recipe.

    It accumulates gradients itself, since the loss is divided by the boxes of a whole step.

    Args:
        classes: The number of classes.
        image_size: The side of the input.
        backbone: From images to maps.
        neck: From maps to levels.
        head: From levels to predictions.
        loss: The weights of the loss and of the matching costs.
        lr: The learning rate.
        backbone_lr_scale: The share of that rate for what trains in the backbone.
        weight_decay: The decoupled decay, for every weight.
        clip_norm: The gradient is scaled down to this norm.
        lr_drop_epochs: If set, the rate falls to a tenth after each of these numbers of epochs, and
            neither that nor the warm-up follows the run's length.
        average_decay: Above 0, a moving average of the weights is scored and saved; it keeps this
            share of itself in each step.
        warmup_steps: Over this many first steps the rate rises from 0; at most a tenth of the run.
        muon: Whether Muon, and not AdamW, moves the hidden linear layers of the neck and the head.
        lr_drop_fraction: After this fraction of the run's steps, the rate falls to a tenth.
        nms_iou: A detection is removed if its IoU with a stronger one of its class is above this;
            1 removes none. By default 0.6 with `loss.focal.iou_power` or `head.cell_matches`,
            whose recipe finds objects twice, and otherwise 1.
    """

    def __init__(
        self,
        classes: int,
        image_size: int,
        backbone: Callable[[int], Backbone],
        neck: Callable[[Sequence[int]], Neck],
        head: Callable[[Sequence[int], int], Head],
        loss: SetLoss = SetLoss(),  # noqa: B008
        lr: float = 1e-4,
        backbone_lr_scale: float = 0.1,
        weight_decay: float = 1e-4,
        clip_norm: float = 0.1,
        lr_drop_epochs: Sequence[int] | None = None,
        average_decay: float = 0.0,
        warmup_steps: int = 0,
        muon: bool = False,
        lr_drop_fraction: float = 11 / 12,
        nms_iou: float | None = None,
    ) -> None:
        super().__init__()
        require_positive("model", lr=lr, clip_norm=clip_norm)
        require_not_negative(
            "model", backbone_lr_scale=backbone_lr_scale, weight_decay=weight_decay
        )
        self.schedule = Schedule(warmup_steps, lr_drop_fraction, lr_drop_epochs)
        require_fraction("model", average_decay=average_decay)
        if nms_iou is not None and not 0 < nms_iou <= 1:
            raise UserError(f"model.nms_iou: {nms_iou} is not above 0 and up to 1; 1 turns NMS off")
        maps = backbone(image_size)
        levels = neck(maps.channels)
        decoder = head(levels.channels, classes)
        if nms_iou is None:
            nms_iou = 0.6 if loss.focal.iou_power or getattr(decoder, "cell_matches", 0) else 1.0
        self.detector = Detector(maps, levels, decoder, nms_iou)
        self.loss, self.lr, self.backbone_lr_scale = loss, lr, backbone_lr_scale
        self.weight_decay, self.clip_norm = weight_decay, clip_norm
        self.average_decay, self.muon = average_decay, muon
        self.automatic_optimization = False
        # Every rank loads the frozen weights for itself; they need not cross the network.
        constant = [name for name, p in self.named_parameters() if not p.requires_grad]
        constant += [name for name, _ in self.named_buffers()]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(self, constant)

    def forward(
        self,
        images: Tensor,
        targets: Targets,
        positives: dict[str, Tensor],
        extents: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """The loss terms of one forward pass; see `SetLoss`."""
        predictions = self.detector(images, targets, extents)
        with torch.autocast(self.device.type, enabled=False):
            return self.loss(predictions, targets, positives)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        backbone = [p for p in self.detector.backbone.parameters() if p.requires_grad]
        parts = nn.ModuleList([self.detector.neck, self.detector.head])
        hidden = {id(weight): weight for weight in hidden_matrices(parts) if self.muon}
        rest = [p for p in parts.parameters() if id(p) not in hidden]
        groups: list[dict[str, Any]] = [
            {"params": rest, "lr_scale": 1.0},
            {"params": backbone, "lr_scale": self.backbone_lr_scale},
        ]
        if self.muon:
            groups.append({"params": list(hidden.values()), "lr_scale": 1.0, "muon": True})
        return MuonAdamW(groups, self.lr, weight_decay=self.weight_decay, fused=True)

    def training_step(self, step: Step, _: int) -> dict[str, Tensor] | None:
        if not step.batches:
            return None  # See `DetectionData.scoring_due`.
        optimizer = self.optimizers()
        assert isinstance(optimizer, torch.optim.Optimizer)
        return self.take_step(step, self, optimizer)

    def take_step(
        self, step: Step, model: nn.Module, optimizer: torch.optim.Optimizer
    ) -> dict[str, Tensor]:
        """One optimiser step, and its figures over all devices.

        `model` is this module; under Fabric, as `fabric.setup` wrapped it.
        """
        positives = self._count_positives(step)
        share = 0.0 if step.idle else 1.0
        sums = []
        for batch in step.batches:
            torch.manual_seed(batch.seed)
            with nullcontext() if batch is step.batches[-1] else self._no_sync(model):
                images, extents = move_data_to_device((batch.images, batch.extents), self.device)
                losses = model(images, batch.targets, positives, extents)
                terms = torch.stack([stages.sum(0) for stages in losses.values()]) * share
                with torch.autocast(self.device.type, enabled=False):
                    # DDP takes the mean of the ranks' gradients, but these are parts of one sum.
                    self.manual_backward(terms.sum() * count_ranks())
            sums.append(terms.detach())

        for group in optimizer.param_groups:
            group["steps"] = taken = group.get("steps", 0) + 1  # Saved with the optimiser.
            drop, warmup = self.schedule.factors(taken, step.epoch, step.total_steps)
            group["lr"] = self.lr * drop * group["lr_scale"] * warmup
        trained = [p for group in optimizer.param_groups for p in group["params"]]
        extras = self._unscale(optimizer)
        norm = nn.utils.clip_grad_norm_(trained, self.clip_norm)
        optimizer.step()
        optimizer.zero_grad()
        for adapter in self.detector.adapters():
            adapter.after_step()

        terms = sum_over_ranks(torch.stack(sums).sum(0))
        names = [f"{name}_{term}" for name in losses for term in TERMS]
        figures = dict(zip(names, terms.flatten(), strict=True))
        return {"loss": terms.sum(), **figures, "gradient_norm": norm, **extras}

    def validation_step(self, batch: ImageBatch, *_: int) -> BatchDetections:  # type: ignore[override]
        return self.detector.detect(*batch.inputs)

    def transfer_batch_to_device(self, batch: Any, device: torch.device, loader: int) -> Any:
        if isinstance(batch, Step):
            return batch  # Its batches go one at a time.
        return super().transfer_batch_to_device(batch, device, loader)

    def _count_positives(self, step: Step) -> dict[str, Tensor]:
        """What each set's loss is divided by: its matched queries in the step, on all ranks."""
        counts = Counter[str]()
        for batch in step.batches:
            counts.update(self.detector.head.count_positives(batch.targets))
        mine = torch.tensor([0 if step.idle else count for count in counts.values()])
        totals = sum_over_ranks(mine.to(self.device, non_blocking=True))
        return dict(zip(counts, totals, strict=True))

    def _unscale(self, optimizer: Any) -> dict[str, Tensor]:
        """In float16, take the loss scale out of the gradients, and return it for the log.

        If they have overflowed, the scaler skips the optimiser's step and halves the scale.
        """
        plugin = self.fabric.strategy.precision if self.fabric else self.trainer.precision_plugin
        if (scaler := getattr(plugin, "scaler", None)) is None:
            return {}
        scaler.unscale_(optimizer.optimizer)
        return {"loss_scale": scaler.scale(torch.ones((), device=self.device))}

    def _no_sync(self, model: Any) -> AbstractContextManager[Any]:
        if self.fabric is not None:
            return self.fabric.no_backward_sync(model)
        strategy = self.trainer.strategy
        parallel = isinstance(strategy, ParallelStrategy)
        return strategy.block_backward_sync() if parallel else nullcontext()  # type: ignore[attr-defined]
