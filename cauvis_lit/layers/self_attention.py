"""Self-attention over many tokens, with its float32 products in oneDNN like those of `linear`.

PyTorch's own kernel takes its products from MKL, and more than twice as long on AMD processors.
Like that kernel, this holds no attention weights: the backward pass computes them again.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cauvis_lit.layers.attention import dot_product_attention
from cauvis_lit.layers.linear import suits_onednn
from cauvis_lit.utils.private_apis import onednn_linear

_SCORES = 2**22  # This many attention scores fit in a processor's cache.


def self_attention(qkv: Tensor) -> Tensor:
    """Queries, keys and values [B, N, 3, H, D] give [B, N, H, D]."""
    head = qkv[0, :, 0, 0]
    if suits_onednn(head, head):
        return _forward(qkv)[0]
    q, k, v = (t.transpose(1, 2) for t in qkv.unbind(2))
    return dot_product_attention(q, k, v).transpose(1, 2)


def _heads(qkv: Tensor) -> Iterator[tuple[int, int, slice, Tensor, Tensor, Tensor]]:
    """For each image, head and block of queries: q, k and v, with q scaled for powers of 2."""
    batch, tokens, _, heads, dim = qkv.shape
    rows = math.ceil(tokens / math.ceil(tokens**2 / _SCORES))
    for image, head in np.ndindex(batch, heads):
        q, k, v = qkv[image, :, :, head].unbind(1)
        q, k, v = q * (math.log2(math.e) / dim**0.5), k.contiguous(), v.contiguous()
        for start in range(0, tokens, rows):
            block = slice(start, start + rows)
            yield image, head, block, q[block], k, v


@torch.library.custom_op("cauvis_lit::attention", mutates_args=())
def _forward(qkv: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and for each query the log₂ of its softmax's denominator, as [B, H, N]."""
    output, log_sums = _allocate(qkv)
    for image, head, block, q, k, v in _heads(qkv):
        scores = onednn_linear(q, k)
        largest = scores.amax(1, keepdim=True)
        sums = scores.sub_(largest).exp2_().sum(1, keepdim=True)
        torch.div(onednn_linear(scores, v.T), sums, out=output[image, block, head])
        log_sums[image, head, block] = sums.log2_().add_(largest)[:, 0]
    return output, log_sums


@torch.library.custom_op("cauvis_lit::attention_backward", mutates_args=())
def _backward(grad: Tensor, qkv: Tensor, output: Tensor, log_sums: Tensor) -> Tensor:
    grad_qkv = qkv.new_zeros(qkv.shape)
    means = torch.linalg.vecdot(grad, output).mT.contiguous()
    for image, head, block, q, k, v in _heads(qkv):
        grad_q, grad_k, grad_v = grad_qkv[image, :, :, head].unbind(1)
        outer = grad[image, block, head].contiguous()
        # With a row for each key, what is subtracted for each query is the product's bias.
        weights = onednn_linear(k, q, -log_sums[image, head, block]).exp2_()
        grad_v += onednn_linear(weights, outer.T)
        grad_scores = onednn_linear(v, outer, -means[image, head, block]).mul_(weights)
        grad_k.add_(onednn_linear(grad_scores, q.T), alpha=math.log(2))
        grad_q[block].add_(onednn_linear(k.T, grad_scores.T).T, alpha=k.shape[1] ** -0.5)
    return grad_qkv


def _allocate(qkv: Tensor) -> tuple[Tensor, Tensor]:
    batch, tokens, _, heads, dim = qkv.shape
    return qkv.new_empty(batch, tokens, heads, dim), qkv.new_empty(batch, heads, tokens)


def _save(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, *output)


_forward.register_autograd(
    lambda ctx, grad, _: _backward(grad, *ctx.saved_tensors), setup_context=_save
)
_forward.register_fake(_allocate)
_backward.register_fake(lambda _, qkv, *__: qkv.new_empty(qkv.shape))
