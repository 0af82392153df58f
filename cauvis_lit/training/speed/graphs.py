"""Replays the static parts of a training pass as CUDA graphs.

Between the parts, the host draws the denoising queries and matches the boxes. A call whose shapes
differ from the captured ones, as in an epoch's short last step, runs without a graph.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cauvis_lit.data import DetectionData
from cauvis_lit.errors import UserError, full_message
from cauvis_lit.training.module import DetectionModule
from cauvis_lit.training.speed.trial import autocast, loss_of, random_images, with_random_boxes
from cauvis_lit.utils.private_apis import foreach_mul, tree_flatten, tree_unflatten


@contextmanager
def cuda_graphs(
    module: DetectionModule,
    data: DetectionData,
    count: int,
    device: torch.device,
    dtype: torch.dtype,
) -> Iterator[None]:
    """In this context, passes of `count` images are replayed. The module must stay on the device.

    Enter this before DDP wraps the module and before a loader starts: their threads call CUDA,
    which a capture forbids.
    """
    if device.type == "cuda":
        torch.cuda.set_device(device)  # A graph is captured on the current device.
    detector = module.to(device).detector
    batch = with_random_boxes(data, random_images(data, count, data.crop_size))
    methods = [(detector.backbone, "forward"), (detector.neck, "forward")]
    methods += [(detector.head, name) for name in detector.head.static_methods]
    parts = [_Part(owner, getattr(owner, name), dtype) for owner, name in methods]
    gc.collect()  # Freeing an earlier graph in the middle of a capture would invalidate it.
    with ExitStack() as stack:
        stack.callback(gc.collect)  # The graphs are in reference cycles.
        for (owner, name), part in zip(methods, parts, strict=True):
            setattr(owner, name, part.call)
            stack.callback(delattr, owner, name)
        loss_of(module, batch, dtype)  # Each part records its arguments.
        try:
            # Graphs that always run in this order can share their memory.
            replays: Any = torch.cuda.make_graphed_callables(
                tuple(part.traced for part in parts),
                tuple(part.inputs for part in parts),
                allow_unused_input=True,
            )
        except RuntimeError as error:
            raise UserError(
                f"speed.cuda_graphs: turn it off, as the capture failed: {full_message(error)}"
            ) from error
        for part, replay in zip(parts, replays, strict=True):
            part.replay = replay
            stack.callback(setattr, part, "replay", None)
        del replays, replay
        stack.enter_context(detector.register_forward_pre_hook(_copy_gradients))
        yield


def _copy_gradients(detector: nn.Module, _: object) -> None:
    """Autograd keeps a graph's own buffer as a weight's gradient, and a replay overwrites it."""
    if weights := [weight for weight in detector.parameters() if weight.grad is not None]:
        copies = foreach_mul([weight.grad for weight in weights], 1)  # type: ignore[misc]
        for weight, copy in zip(weights, copies, strict=True):
            weight.grad = copy


class _Part(nn.Module):
    """A module's method as a function of its tensor arguments and its trainable weights."""

    def __init__(self, owner: nn.Module, method: Callable[..., Any], dtype: torch.dtype) -> None:
        super().__init__()
        self.owner, self.method, self.dtype = owner, method, dtype
        self.weights = {name: p for name, p in self.named_parameters() if p.requires_grad}
        self.replay: Callable[..., Any] | None = None

    def forward(self, *arguments: Any) -> Any:
        return self.method(*arguments)

    def call(self, *arguments: Any) -> Any:
        leaves, structure = tree_flatten(arguments)
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        signature = structure, [_describe(leaf) for leaf in leaves]
        if self.replay is None:
            # A constant such as a position encoding stays in place, so a replay need not copy it.
            samples = [
                t.detach().clone().requires_grad_() if t.requires_grad else t for t in tensors
            ]
            # Capturing the weights themselves would tie their gradients to the capture's stream.
            aliases = [weight.detach().requires_grad_() for weight in self.weights.values()]
            self.signature, self.inputs = signature, (*samples, *aliases)
        elif self.owner.training and torch.is_grad_enabled() and signature == self.signature:
            return self.replay(*tensors, *self.weights.values())
        return self.method(*arguments)

    def traced(self, *tensors: Tensor) -> Any:
        (structure, described), rest = self.signature, iter(tensors)
        leaves = [next(rest) if is_tensor else value for is_tensor, value in described]
        arguments = tree_unflatten(leaves, structure)
        weights = dict(zip(self.weights, rest, strict=True))
        with autocast(tensors[0].device, self.dtype):  # Only here: the backward pass has none.
            return torch.func.functional_call(self, weights, arguments)


def _describe(leaf: Any) -> tuple[bool, Any]:
    if isinstance(leaf, Tensor):
        return True, (leaf.shape, leaf.dtype, leaf.requires_grad)
    return False, leaf
