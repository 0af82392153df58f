"""The kernel for CPUs, compiled by Numba at its first use, in a second or two.

One call handles one head of one image. No two threads write to the same memory, so the result is
the same on any number of threads.
"""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numba import njit
from numpy import float32, int32, uint64
from torch import Tensor

from cauvis_lit.layers.sampling.simd import add_scaled, dot, load, store

_Array = np.ndarray
_BLOCK = 32  # Queries whose samples are located at once, in vector code.


def forward(values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    output = grid.new_zeros(*grid.shape[:3], values.shape[-1])
    _run(_kernels(values.shape[-1])[0], sizes, _by_head(values), grid, weights, output)
    return output.to(values.dtype)


def backward(
    grad: Tensor, values: Tensor, grid: Tensor, weights: Tensor, sizes: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    table = _by_head(values)
    grads = torch.zeros_like(table), torch.empty_like(grid), torch.empty_like(weights)
    _run(_kernels(values.shape[-1])[1], sizes, table, grid, weights, grad.float(), *grads)
    grad_values = table.view_as(values).copy_(grads[0].transpose(1, 2))  # Its memory is free now.
    return grad_values.to(values.dtype), grads[1], grads[2]


def _by_head(values: Tensor) -> Tensor:
    """[B, H, N, D] in float32: a head's rows would otherwise compete for a few cache sets."""
    values = values.transpose(1, 2)
    return values.new_empty(values.shape, dtype=torch.float32).copy_(values)


def _run(kernel: Callable[..., None], sizes: Tensor, *tensors: Tensor) -> None:
    arrays = [tensor.detach().numpy() for tensor in tensors]
    images, _, heads, _, points = tensors[2].shape
    # The size of the level, for each coordinate of a block's samples.
    extents = sizes.repeat(_BLOCK, points).flatten().numpy()

    def run_head(image: int, head: int) -> None:
        kernel(head, sizes.numpy(), extents, *(array[image] for array in arrays))

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(run_head, *zip(*np.ndindex(images, heads), strict=True)))


@njit
def _locate(grid: _Array, head: int, extents: _Array, cells: _Array, shares: _Array) -> None:
    """Find the cell before each coordinate of a block and the one after it, and their shares.

    Both results are [2, coordinates], with x and y in turn. A cell outside its level is -1.
    """
    rows = grid.reshape(len(grid), grid.shape[1], -1)
    count = rows.shape[2]
    for query in range(len(rows)):
        for n in range(count):
            shares[0, uint64(query * count + n)] = rows[query, head, n]
    for n in range(len(rows) * count):
        # The product is in float64, to round once as in `grid_sample`.
        position = float32((shares[0, n] + float32(1)) * (extents[n] * 0.5) - 0.5)
        low, size, one = np.floor(position), float32(extents[n]), float32(1)
        cells[0, n] = int32(low if (low >= 0) & (low < size) else -one)
        cells[1, n] = int32(low + one if (low >= -one) & (low < size - one) else -one)
        shares[0, n], shares[1, n] = one - (position - low), position - low


@functools.cache
def _kernels(dim: int) -> tuple[Callable[..., None], Callable[..., None]]:
    """The forward and the backward kernel for heads of this width."""

    @njit(nogil=True)
    def forward(
        head: int,
        sizes: _Array,
        extents: _Array,
        table: _Array,
        grid: _Array,
        weights: _Array,
        output: _Array,
    ) -> None:
        queries, heads, levels, points = weights.shape
        cells, shares = np.empty((2, len(extents)), int32), np.empty((2, len(extents)), float32)
        for query in range(queries):
            if query % _BLOCK == 0:
                _locate(grid[query : query + _BLOCK], head, extents, cells, shares)
            total, start = load(output, query * heads + head, dim), head * table.shape[1]
            for level in range(levels):
                width, height = sizes[level, 0], sizes[level, 1]
                for point in range(points):
                    n = 2 * ((query % _BLOCK * levels + level) * points + point)
                    weight = weights[query, head, level, point]
                    for corner in range(4):
                        x, y = (corner % 2, uint64(n)), (corner // 2, uint64(n + 1))
                        share, inside = weight * shares[y] * shares[x], cells[x] | cells[y] >= 0
                        if inside or np.isnan(share):  # A NaN has to show in the result.
                            row = start + inside * (cells[y] * width + cells[x])
                            total = add_scaled(total, share, load(table, row, dim))
                start += width * height
            store(output, query * heads + head, total)

    @njit(nogil=True)
    def backward(
        head: int,
        sizes: _Array,
        extents: _Array,
        table: _Array,
        grid: _Array,
        weights: _Array,
        grad: _Array,
        grad_table: _Array,
        grad_grid: _Array,
        grad_weights: _Array,
    ) -> None:
        queries, heads, levels, points = weights.shape
        cells, shares = np.empty((2, len(extents)), int32), np.empty((2, len(extents)), float32)
        for query in range(queries):
            if query % _BLOCK == 0:
                _locate(grid[query : query + _BLOCK], head, extents, cells, shares)
            upstream, start = load(grad, query * heads + head, dim), head * table.shape[1]
            for level in range(levels):
                width, height = sizes[level, 0], sizes[level, 1]
                for point in range(points):
                    n = 2 * ((query % _BLOCK * levels + level) * points + point)
                    weight = weights[query, head, level, point]
                    d_weight = d_x = d_y = float32(0)
                    for corner in range(4):
                        x, y = (corner % 2, uint64(n)), (corner // 2, uint64(n + 1))
                        if cells[x] | cells[y] < 0:
                            continue
                        row, share = start + cells[y] * width + cells[x], shares[y] * shares[x]
                        summed = add_scaled(load(grad_table, row, dim), weight * share, upstream)
                        store(grad_table, row, summed)
                        product = dot(upstream, load(table, row, dim))
                        d_weight += product * share
                        d_x += (product if x[0] else -product) * shares[y]
                        d_y += (product if y[0] else -product) * shares[x]
                    grad_weights[query, head, level, point] = d_weight
                    grad_grid[query, head, level, point, 0] = d_x * weight * float32(width / 2)
                    grad_grid[query, head, level, point, 1] = d_y * weight * float32(height / 2)
                start += width * height

    return forward, backward
