"""The kernel for GPUs, in Triton. It reads values in their own type and sums in float32.

A row is one head of one query. A program takes a block of rows through all their samples.
"""

# Triton reads the annotations of a kernel's arguments, and its pointers have no Python type.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

OPTIONS = {"num_warps": 4, "maxnreg": 128}  # Without a limit, the assembler spills to use fewer.
_BLOCK_VALUES = 512  # Rows × channels of a block: four for each thread.
_FIXED_POINT = 2.0**36  # Of the largest gradient. It leaves 2²⁷ times as much room for the sum.


def forward(values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    output = values.new_empty(*grid.shape[:3], values.shape[-1])
    _launch(forward_kernel, values, grid, weights, sizes, output)
    return output


def backward(
    grad: Tensor, values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Atomic additions come in no fixed order, so a deterministic run adds integers."""
    exact = torch.are_deterministic_algorithms_enabled()
    unit = grad.abs().max().float().clamp(min=1e-20) / _FIXED_POINT if exact else None
    sums = torch.zeros_like(values, dtype=torch.int64 if exact else torch.float32)
    grads = torch.empty_like(grid), torch.empty_like(weights)
    _launch(backward_kernel, values, grid, weights, sizes, grad, unit, sums, *grads)
    return (sums if unit is None else sums * unit).to(values.dtype), *grads


def constants(dim: int, levels: int, points: int) -> dict[str, int]:
    """What a kernel is compiled for."""
    channels = triton.next_power_of_2(dim)
    rows = max(1, _BLOCK_VALUES // channels)
    return {"DIM": dim, "LEVELS": levels, "POINTS": points, "ROWS": rows, "CHANNELS": channels}


def _launch(kernel: Any, values: Tensor, grid: Tensor, *others: Tensor | None) -> None:
    batch, queries, heads, levels, points, _ = grid.shape
    fixed = constants(values.shape[-1], levels, points)
    programs = triton.cdiv(queries * heads, fixed["ROWS"]), batch
    with torch.cuda.device_of(values):  # Triton launches on the current device.
        kernel[programs](values, grid, *others, values.shape[1], queries, heads, **fixed, **OPTIONS)


@triton.jit
def _rows(cells, queries, heads, DIM: tl.constexpr, ROWS: tl.constexpr):
    """This program's rows, which of them exist, its image's place, and each row's head."""
    image, row = tl.program_id(1).to(tl.int64), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    row, count = row[:, None], queries * heads
    return image * count + row, row < count, image * cells * heads * DIM, row % heads


@triton.jit
def _position(coordinate, size):
    """The cell before a coordinate, and how far past that cell's centre the coordinate lies."""
    position = tl.fma(coordinate + 1, size * 0.5, -0.5)  # It rounds once, as `grid_sample` does.
    low = tl.floor(position)
    return tl.where(tl.abs(low) <= size, low, -2.0).to(tl.int32), position - low


@triton.jit
def forward_kernel(
    values,
    grid,
    weights,
    sizes,
    output,
    cells,
    queries,
    heads,
    DIM: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    row, exists, image, head = _rows(cells, queries, heads, DIM, ROWS)
    channel = tl.arange(0, CHANNELS)[None, :]
    used = exists & (channel < DIM)
    total, start = tl.zeros((ROWS, CHANNELS), tl.float32), 0
    for level in range(LEVELS):
        width, height = tl.load(sizes + 2 * level), tl.load(sizes + 2 * level + 1)
        for point in range(POINTS):
            sample = (row * LEVELS + level) * POINTS + point
            left, right_share = _position(tl.load(grid + 2 * sample, exists, 0.0), width)
            top, lower_share = _position(tl.load(grid + 2 * sample + 1, exists, 0.0), height)
            weight = tl.load(weights + sample, exists, 0.0)
            for corner in tl.static_range(4):
                x, y = left + corner % 2, top + corner // 2
                inside = used & (x >= 0) & (x < width) & (y >= 0) & (y < height)
                place = ((start + y * width + x) * heads + head) * DIM + channel
                x_share = right_share if corner % 2 else 1 - right_share
                y_share = lower_share if corner // 2 else 1 - lower_share
                value = tl.load(values + image + place, inside, 0.0).to(tl.float32)
                total += weight * y_share * x_share * value
        start += width * height
    tl.store(output + row * DIM + channel, total, used)


@triton.jit
def backward_kernel(
    values,
    grid,
    weights,
    sizes,
    grad,
    unit,
    grad_values,
    grad_grid,
    grad_weights,
    cells,
    queries,
    heads,
    DIM: tl.constexpr,
    LEVELS: tl.constexpr,
    POINTS: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    row, exists, image, head = _rows(cells, queries, heads, DIM, ROWS)
    channel = tl.arange(0, CHANNELS)[None, :]
    used = exists & (channel < DIM)
    outer, start = tl.load(grad + row * DIM + channel, used, 0.0).to(tl.float32), 0
    added = outer
    if unit is not None:
        added = outer / tl.load(unit)
    for level in range(LEVELS):
        width, height = tl.load(sizes + 2 * level), tl.load(sizes + 2 * level + 1)
        for point in range(POINTS):
            sample = (row * LEVELS + level) * POINTS + point
            left, right_share = _position(tl.load(grid + 2 * sample, exists, 0.0), width)
            top, lower_share = _position(tl.load(grid + 2 * sample + 1, exists, 0.0), height)
            weight = tl.load(weights + sample, exists, 0.0)
            mixed = tl.zeros((ROWS, CHANNELS), tl.float32)
            x_slope, y_slope = mixed, mixed
            for corner in tl.static_range(4):
                x, y = left + corner % 2, top + corner // 2
                inside = used & (x >= 0) & (x < width) & (y >= 0) & (y < height)
                place = ((start + y * width + x) * heads + head) * DIM + channel
                x_share = right_share if corner % 2 else 1 - right_share
                y_share = lower_share if corner // 2 else 1 - lower_share
                value = tl.load(values + image + place, inside, 0.0).to(tl.float32)
                mixed += y_share * x_share * value
                x_slope += (y_share if corner % 2 else -y_share) * value
                y_slope += (x_share if corner // 2 else -x_share) * value
                part = (weight * y_share * x_share * added).to(grad_values.dtype.element_ty)
                tl.atomic_add(grad_values + image + place, part, inside, sem="relaxed")
            by_x = tl.sum(outer * x_slope, 1, keep_dims=True) * weight * (width * 0.5)
            by_y = tl.sum(outer * y_slope, 1, keep_dims=True) * weight * (height * 0.5)
            tl.store(grad_grid + 2 * sample, by_x, exists)
            tl.store(grad_grid + 2 * sample + 1, by_y, exists)
            tl.store(grad_weights + sample, tl.sum(outer * mixed, 1, keep_dims=True), exists)
        start += width * height
