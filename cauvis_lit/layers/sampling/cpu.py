"""The kernel for CPUs, compiled by Numba at its first use, in about a second.

One call handles one head of one image. No two threads write to the same memory, so the result is
the same on any number of threads.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import njit
from numpy import float32
from torch import Tensor

from cauvis_lit.layers.sampling.simd import add_scaled, dot, load, store

_Array = np.ndarray


def forward(values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    output = grid.new_zeros(*grid.shape[:3], values.shape[-1])
    _run(_kernels(values.shape[-1])[0], _by_head(values), sizes, grid, weights, output)
    return output.to(values.dtype)


def backward(
    grad: Tensor, values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = _by_head(values)
    grads = torch.zeros_like(table), torch.empty_like(grid), torch.empty_like(weights)
    _run(_kernels(values.shape[-1])[1], table, sizes, grid, weights, grad.float(), *grads)
    return torch.empty_like(values).copy_(grads[0].transpose(1, 2)), grads[1], grads[2]


def _by_head(values: Tensor) -> Tensor:
    """[B, H, N, D] in float32: a head's rows would otherwise compete for a few cache sets."""
    values = values.transpose(1, 2)
    return values.new_empty(values.shape, dtype=torch.float32).copy_(values)


def _run(kernel: Callable[..., None], table: Tensor, sizes: Tensor, *tensors: Tensor) -> None:
    levels, arrays = sizes.numpy(), [tensor.detach().numpy() for tensor in (table, *tensors)]

    def run_head(image: int, head: int) -> None:
        kernel(head, levels, *(array[image] for array in arrays))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(run_head, *zip(*np.ndindex(table.shape[:2]), strict=True)))


@njit(forceinline=True)
def _neighbours(coordinate: float32, size: int) -> tuple[tuple[int, float32, float32], ...]:
    """For the two cells around a coordinate: its index, its share, and that share's derivative.

    A cell outside the map has no share, and any valid index.
    """
    # The product is in float64, to round once as in `grid_sample`.
    position = float32((coordinate + float32(1)) * (size / 2) - 0.5)
    low = np.floor(position)
    cell, beyond = int(low) if abs(low) <= size else -2, position - low
    first, second = (cell >= 0) & (cell < size), (cell >= -1) & (cell < size - 1)
    return (
        (cell * first, float32(first) * (float32(1) - beyond), -float32(first)),
        ((cell + 1) * second, float32(second) * beyond, float32(second)),
    )


@functools.cache
def _kernels(dim: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """The forward and the backward kernel for heads of this width."""

    @njit(nogil=True)
    def forward(
        head: int, sizes: _Array, table: _Array, grid: _Array, weights: _Array, output: _Array
    ) -> None:
        queries, heads, levels, points = weights.shape
        for query in range(queries):
            total, start = load(output, query * heads + head, dim), head * table.shape[1]
            for level in range(levels):
                width, height = sizes[level, 0], sizes[level, 1]
                for point in range(points):
                    at = query, head, level, point
                    xs = _neighbours(grid[query, head, level, point, 0], width)
                    ys = _neighbours(grid[query, head, level, point, 1], height)
                    for corner in range(4):
                        (x, x_share, _), (y, y_share, _) = xs[corner % 2], ys[corner // 2]
                        value = load(table, start + y * width + x, dim)
                        total = add_scaled(total, weights[at] * y_share * x_share, value)
                start += width * height
            store(output, query * heads + head, total)

    @njit(nogil=True)
    def backward(
        head: int,
        sizes: _Array,
        table: _Array,
        grid: _Array,
        weights: _Array,
        grad: _Array,
        grad_table: _Array,
        grad_grid: _Array,
        grad_weights: _Array,
    ) -> None:
        queries, heads, levels, points = weights.shape
        for query in range(queries):
            outer, start = load(grad, query * heads + head, dim), head * table.shape[1]
            for level in range(levels):
                width, height = sizes[level, 0], sizes[level, 1]
                for point in range(points):
                    at = query, head, level, point
                    xs = _neighbours(grid[query, head, level, point, 0], width)
                    ys = _neighbours(grid[query, head, level, point, 1], height)
                    weight, by_weight, by_x, by_y = weights[at], float32(0), float32(0), float32(0)
                    for corner in range(4):
                        x, x_share, x_slope = xs[corner % 2]
                        y, y_share, y_slope = ys[corner // 2]
                        row, share = start + y * width + x, y_share * x_share
                        summed = add_scaled(load(grad_table, row, dim), weight * share, outer)
                        store(grad_table, row, summed)
                        product = dot(outer, load(table, row, dim))
                        by_weight += product * share
                        by_x += product * y_share * x_slope
                        by_y += product * x_share * y_slope
                    grad_weights[at] = by_weight
                    grad_grid[query, head, level, point, 0] = by_x * weight * float32(width / 2)
                    grad_grid[query, head, level, point, 1] = by_y * weight * float32(height / 2)
                start += width * height

    return forward, backward
