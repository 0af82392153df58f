"""The paper's treatment of the attention scores: shrink their singular values.

With S = U Σ Vᵀ, scaling each σ by a gain is S · V diag(gains) Vᵀ. That factor is a function of the
small matrix SᵀS = V Σ² Vᵀ, and unlike U and V it has a derivative where singular values repeat.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

_ZERO = 1e-12  # Of an eigenvalue, where their mean is 1.
_LEAST_GAP = 1e-3
_MOST_STEPS = 128
_SHIFT = 1e-5
_SETTLED = 1e-4  # Of an iteration's error, which the last step then squares.


class SVD:
    """A rule for the singular values."""

    def __call__(self, scores: Tensor) -> Tensor:
        """Scores [B, N, P] give new ones, in float32 at least. Each image is on its own."""
        if scores.shape[-2] < scores.shape[-1]:
            return self(scores.mT).mT
        # SᵀS squares the condition number, so float64 is better. But TensorRT does not have it.
        exporting = torch.compiler.is_exporting()
        s = scores.float() if exporting else scores.double()
        with torch.autocast(s.device.type, enabled=False):
            gram = s.mT @ s
            gram = gram * gram.shape[-1] / (_trace(gram) + 1e-30)
            factor = self.iterate(gram.detach()) if exporting else self.solve(gram)
            return (s @ factor).to(torch.promote_types(scores.dtype, torch.float32))

    def gains(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """For rising eigenvalues [B, P, 1], their gains, and Δgain / Δvalue of pairs [B, P, P]."""
        raise NotImplementedError

    def iterate(self, gram: Tensor) -> Tensor:
        """The factor from matrix products alone, as ONNX has no decompositions."""
        raise NotImplementedError

    def solve(self, gram: Tensor) -> Tensor:
        """The factor, with its gradient, from the eigenvectors."""
        # `eigh` would raise at a NaN, which reaches the loss through the scores anyway.
        values, vectors = torch.linalg.eigh(gram.detach().nan_to_num(0, 0, 0))
        gains, slopes = self.gains(values[..., None])
        # This is zero, but has the factor's derivative (the Daleckii–Krein formula).
        change = slopes * (vectors.mT @ (gram - gram.detach()) @ vectors)
        return vectors @ (gains * _eye(gram) + change) @ vectors.mT


@dataclass
class TopK(SVD):
    """Keeps the k largest singular values, and any that equal the last of them."""

    k: int

    def gains(self, values: Tensor) -> tuple[Tensor, Tensor]:
        last = values[..., -self.k :, :][..., :1, :]
        kept = (values >= last - _ZERO).double()
        # The result jumps where two values cross at the cut, so the slope is capped close to that.
        gaps = (values - values.mT).abs().clamp(min=_LEAST_GAP * last.abs() + _ZERO)
        return kept, (kept - kept.mT).abs() / gaps

    def iterate(self, gram: Tensor) -> Tensor:
        """X² and 2X − X² drive eigenvalues to 0 and 1: take the one whose trace is nearer to k."""
        size = gram.shape[-1]
        k = min(self.k, size)

        def step(x: Tensor) -> tuple[Tensor, Tensor]:
            excess, change = _trace(x) - k, x - x @ x
            spread = _trace(change)
            return torch.where(excess * spread > 0, x - change, x + change), excess.abs() + spread

        # The shift keeps rounding from making an eigenvalue negative, which would grow without end.
        return _converge(step, (gram + _SHIFT * size * _eye(gram)) / (size + 1))


@dataclass
class SoftThreshold(SVD):
    """Subtracts this share of the singular values' root mean square from each, down to 0."""

    threshold: float

    def gains(self, values: Tensor) -> tuple[Tensor, Tensor]:
        raised, gaps = values.clamp(min=self.threshold**2), values - values.mT
        above = torch.where(gaps == 0, raised == values, (raised - raised.mT) / gaps)
        s = raised.sqrt()
        return 1 - self.threshold / s, above * self.threshold / (s * s.mT * (s + s.mT))

    def iterate(self, gram: Tensor) -> Tensor:
        """1 − τ / √max(G, τ²), where max(G, τ²) = G + (|E| − E) / 2 for E = G − τ²."""
        eye, bound = _eye(gram), gram.shape[-1] + 1
        excess = gram - self.threshold**2 * eye
        raised = gram + (_over_root(excess / bound, excess / bound) @ excess - excess) / 2
        return eye - self.threshold / bound**0.5 * _over_root(eye.expand_as(gram), raised / bound)


def _over_root(a: Tensor, b: Tensor) -> Tensor:
    """A / √(AB) by Newton–Schulz steps, where AB's eigenvalues are from 0 to 1."""

    def step(pair: Tensor) -> tuple[Tensor, Tensor]:
        a, b = pair.unbind()
        error = _eye(a) - a @ b
        return pair + torch.stack([error @ a, b @ error]) / 2, _trace(error)

    return _converge(step, torch.stack([a, b]))[0]


def _converge(step: Callable[[Tensor], tuple[Tensor, Tensor]], start: Tensor) -> Tensor:
    """Repeat a step until the errors that it reports vanish, as one loop in an exported graph."""
    limit = start.new_full((), _MOST_STEPS)

    def body(count: Tensor, _: Tensor, x: Tensor) -> tuple[Tensor, ...]:
        x, errors = step(x)
        return count + 1, errors.abs().max(), x

    def unfinished(count: Tensor, error: Tensor, _: Tensor) -> Tensor:
        return (count < limit) & (error > _SETTLED)

    return torch.while_loop(unfinished, body, (start.new_zeros(()), start.new_ones(()), start))[2]


def _eye(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _trace(x: Tensor) -> Tensor:
    return (x * _eye(x)).sum((-2, -1), keepdim=True)
