"""The Fourier branch's filters: the code's along the tokens, the paper's over the grid."""

import math
from collections.abc import Callable

import torch
from torch import Tensor


def high_pass(x: Tensor) -> Tensor:
    """Keep the highest fifth of the frequencies along the tokens of x [..., N, C].

    The tokens are padded to n, a power of two. The published mask keeps the bins from n/2 − w up
    to but without n/2 + w, then takes the real part: bin n/2 − w lacks its mirror, and is halved.
    """
    count = x.shape[-2]
    n, gain = _high_pass_gains(count, x.device)
    return torch.fft.irfft(torch.fft.rfft(x.mT, n) * gain, n)[..., :count].mT


def high_pass_product(count: int, device: torch.device) -> Callable[[Tensor], Tensor]:
    """`high_pass` for this many tokens as a product with a matrix, since TensorRT has no DFT."""
    n, gain = _high_pass_gains(count, device)
    tokens, bins = torch.arange(count, device=device), torch.arange(len(gain), device=device)
    cosines = ((tokens[:, None] * bins % n) * (2 * math.pi / n)).cos()
    kernel = (cosines * gain * torch.where(bins == n // 2, 1 / n, 2 / n)).sum(1)
    matrix = kernel[(tokens[:, None] - tokens).abs()]
    return torch.autocast(device.type, enabled=False)(lambda x: matrix @ x)


def _high_pass_gains(count: int, device: torch.device) -> tuple[int, Tensor]:
    """The padded length, and the gain of each bin of its real transform."""
    n = max(2, 1 << (count - 1).bit_length())
    w = int(0.2 * n) // 2
    return n, (torch.arange(n // 2 + 1, device=device) - (n // 2 - w - 0.5)).clamp(0, min(w, 1))


def grid_filter(
    kind: str, cutoff: float, grid: tuple[int, int], device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Masks each channel's 2D spectrum: float32 tokens [..., N, C] in, the same shape out.

    For `high_2d` and `low_2d`, the cutoff is a radius, as a share of the Nyquist frequency. For
    `amplitude_2d` it is a share of the channel's largest amplitude besides that of its mean.
    """
    h, w = grid
    ys, xs = torch.arange(h, device=device), torch.arange(w, device=device)
    (cos_y, sin_y), (cos_x, sin_x) = _waves(ys), _waves(xs)
    forth, back = cos_x + sin_x, cos_x - sin_x
    # In whole numbers, so that every runtime puts a frequency on the same side of the cutoff.
    fy, fx = ys.minimum(h - ys)[:, None] * w, xs.minimum(w - xs) * h
    radius = (fy * fy + fx * fx).reshape(-1, 1)
    low = radius <= int((cutoff * h * w / 2) ** 2 + 1e-6)
    mirror = (((h - ys) % h)[:, None] * w + (w - xs) % w).flatten()

    def hartley(x: Tensor) -> Tensor:
        """The Fourier transform's real minus its imaginary part. It is its own inverse."""
        x = x.unflatten(-2, grid)
        y = cos_y @ (forth @ x).flatten(-2) + sin_y @ (back @ x).flatten(-2)
        return y.reshape(x.shape).flatten(-3, -2)

    def apply(x: Tensor) -> Tensor:
        with torch.autocast(device.type, enabled=False):  # bf16 would lose detail to the mean.
            spectrum, mask = hartley(x), low if kind == "low_2d" else ~low
            if kind == "amplitude_2d":
                power = spectrum.detach().square()
                power = power + power.index_select(-2, mirror)
                mask = power >= cutoff**2 * (power * (radius > 0)).amax(-2, keepdim=True)
            return hartley(spectrum * mask)

    return apply


def _waves(steps: Tensor) -> tuple[Tensor, Tensor]:
    """The real matrices of the orthonormal Fourier transform. ONNX has no complex numbers."""
    n = len(steps)
    angles = (steps[:, None] * steps % n) * (2 * math.pi / n)
    return angles.cos() / n**0.5, angles.sin() / n**0.5
