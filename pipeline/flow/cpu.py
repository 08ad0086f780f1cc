"""Batched TV-L1 on one CPU core. `tvl1.cu` implements the same algorithm: change both together.

Each SIMD lane solves one pair, so every access is aligned and image edges need no masks. An image
is a flat (rows, columns, LANES) array. `state` is a flat (1 + rows, columns, fields, LANES) array
whose first row is zero. Lanes never interact, so a pair's flow does not depend on its batch.
"""

import math
from functools import cache
from itertools import chain, pairwise, starmap

import numpy as np
from numpy import float32

from pipeline.flow.config import PATCH_SIZE, FlowConfig
from pipeline.flow.resample import compute_resize_weights
from pipeline.flow.simd import LANES, estimate_rsqrt, gather_vector, load_vector, store_vector
from pipeline.utils.jit import jit_fast, jit_inline

(
    U, V,  # flow
    UX, UY, VX, VY,  # dual variables, multiplied by the coupling
    GX, GY, RESIDUAL, INVERSE,  # the linearized data term
    PIXEL,  # the pixel stride of `state`
) = range(0, 11 * LANES, LANES)  # fmt: skip
_AREA = PATCH_SIZE * PATCH_SIZE


@jit_fast
def _allocate_aligned(length: int) -> np.ndarray:
    """Return float32 zeros, aligned to a cache line."""
    array = np.zeros(length + 16, float32)
    return array[(64 - np.intp(array.ctypes.data) % 64) // 4 :]


@jit_inline
def _resize_axis(
    source: np.ndarray, stride: int, target: np.ndarray, line_count: int, weights: np.ndarray
) -> None:
    """Filter (lines, source size) vectors, `stride` apart, into (target size, lines) vectors."""
    source_size, size = weights.shape
    for index in range(size):
        start = index * line_count * LANES
        for line in range(line_count):
            store_vector(target, start + line * LANES, float32(0))
        for tap in range(source_size):
            weight = weights[tap, index]
            for line in range(line_count if weight else 0):
                term = load_vector(source, (line * source_size + tap) * stride) * weight
                i = start + line * LANES
                store_vector(target, i, load_vector(target, i) + term)


@jit_fast
def _resize_image(
    source: np.ndarray, stride: int, target: np.ndarray, weights: np.ndarray, scratch: np.ndarray
) -> None:
    _resize_axis(source, stride, scratch, weights.shape[0], weights)
    _resize_axis(scratch, LANES, target, weights.shape[1], weights)


@jit_fast
def _warp_patch(
    state: np.ndarray, first: np.ndarray, second: np.ndarray, summed: np.ndarray, size: int
) -> None:
    """Sample the second patch along the flow; store its sum with and difference from `first`."""
    last, pitch = float32(size - 1), size * LANES
    for y in range(size):
        for x in range(size):
            i, j = ((y + 1) * size + x) * PIXEL, (y * size + x) * LANES
            target_x = load_vector(state, i + U) + float32(x)
            target_y = load_vector(state, i + V) + float32(y)
            src_x = min(max(target_x, float32(0)), last)
            src_y = min(max(target_y, float32(0)), last)
            left, top = math.floor(src_x), math.floor(src_y)
            corner = top * float32(size) + left
            upper, lower = gather_vector(second, 0, corner), gather_vector(second, pitch, corner)
            upper = upper + (src_x - left) * (gather_vector(second, LANES, corner) - upper)
            lower = lower + (src_x - left) * (gather_vector(second, pitch + LANES, corner) - lower)
            warped = upper + (src_y - top) * (lower - upper)
            store_vector(summed, j, warped + load_vector(first, j))
            store_vector(state, i + RESIDUAL, warped - load_vector(first, j))
            # A pixel warped outside the patch has no data term.
            inside = max(abs(target_x - src_x), abs(target_y - src_y)) <= float32(0.5)
            store_vector(state, i + INVERSE, inside)


@jit_fast
def _linearize_data_term(state: np.ndarray, summed: np.ndarray, size: int) -> None:
    """Linearize brightness constancy about the warped patch."""
    for y in range(size):
        above, below = size * LANES * (y > 0), size * LANES * (y < size - 1)
        for x in range(size):
            i, j = ((y + 1) * size + x) * PIXEL, (y * size + x) * LANES
            left, right = LANES * (x > 0), LANES * (x < size - 1)
            # Central differences of the two patches' mean, one-sided at the edges.
            inside = load_vector(state, i + INVERSE)
            gx = load_vector(summed, j + right) - load_vector(summed, j - left)
            gy = load_vector(summed, j + below) - load_vector(summed, j - above)
            gx = gx * inside * float32(0.25 if left == right else 0.5)
            gy = gy * inside * float32(0.25 if above == below else 0.5)
            predicted = gx * load_vector(state, i + U) + gy * load_vector(state, i + V)
            store_vector(state, i + GX, gx)
            store_vector(state, i + GY, gy)
            store_vector(state, i + RESIDUAL, load_vector(state, i + RESIDUAL) - predicted)
            store_vector(state, i + INVERSE, float32(-1) / (gx * gx + gy * gy + float32(1e-6)))


@jit_inline
def _update_flow(state: np.ndarray, start: int, pitch: int, limit: float32) -> None:
    """Update the flow in the row of `state` at offset `start`."""
    left_u = left_v = load_vector(state, 0)  # zero
    for i in range(start, start + pitch, PIXEL):
        gx, gy = load_vector(state, i + GX), load_vector(state, i + GY)
        u, v = load_vector(state, i + U), load_vector(state, i + V)
        error = load_vector(state, i + RESIDUAL) + gx * u + gy * v
        data_step = min(max(error * load_vector(state, i + INVERSE), -limit), limit)
        ux, vx = load_vector(state, i + UX), load_vector(state, i + VX)
        uy = load_vector(state, i + UY) - load_vector(state, i + UY - pitch)
        vy = load_vector(state, i + VY) - load_vector(state, i + VY - pitch)
        store_vector(state, i + U, u + ((ux - left_u) + uy) + data_step * gx)
        store_vector(state, i + V, v + ((vx - left_v) + vy) + data_step * gy)
        left_u, left_v = ux, vx


@jit_inline
def _update_duals(
    state: np.ndarray, start: int, pitch: int, below: int, bound: float32, rate: float32
) -> None:
    """Update the duals in the row at `start`. `below` is the offset of the next row, or 0."""
    u, v = load_vector(state, start + U), load_vector(state, start + V)
    for i in range(start, start + pitch, PIXEL):
        right = min(i + PIXEL, start + pitch - PIXEL)
        right_u, right_v = load_vector(state, right + U), load_vector(state, right + V)
        ux = load_vector(state, i + UX) + rate * (right_u - u)
        vx = load_vector(state, i + VX) + rate * (right_v - v)
        uy = load_vector(state, i + UY) + rate * (load_vector(state, i + below + U) - u)
        vy = load_vector(state, i + VY) + rate * (load_vector(state, i + below + V) - v)
        # Both components are projected together, so that a rotated patch gives the rotated flow.
        scale = min(bound * estimate_rsqrt(ux * ux + vx * vx + uy * uy + vy * vy), float32(1))
        store_vector(state, i + UX, ux * scale)
        store_vector(state, i + UY, uy * scale)
        store_vector(state, i + VX, vx * scale)
        store_vector(state, i + VY, vy * scale)
        u, v = right_u, right_v


@jit_fast
def _run_iterations(
    state: np.ndarray, size: int, count: int, limit: float32, coupling: float32, rate: float32
) -> None:
    """Run `count` iterations, two per sweep and one row apart, so the second hits the L1 cache."""
    row = size * PIXEL
    for iteration in range(0, count, 2):
        fused_count = min(2, count - iteration)
        for lead_row in range(size + fused_count):
            for y in range(lead_row, lead_row - fused_count, -1):
                if 0 <= y < size:
                    _update_flow(state, (y + 1) * row, row, limit)
                if 0 < y <= size:
                    _update_duals(state, y * row, row, row * (y < size), coupling, rate * coupling)


@jit_fast
def _init_level(state: np.ndarray, u: np.ndarray, v: np.ndarray, size: int, gain: float32) -> None:
    """Set the flow to `gain` times the images `u` and `v`, and clear the duals."""
    state[: size * PIXEL] = 0
    for pixel in range(size * size):
        i = (size + pixel) * PIXEL
        store_vector(state, i + U, load_vector(u, pixel * LANES) * gain)
        store_vector(state, i + V, load_vector(v, pixel * LANES) * gain)
        for field in (UX, UY, VX, VY):
            store_vector(state, i + field, float32(0))


@jit_fast
def _interleave_patches(patches: np.ndarray, indices: np.ndarray, image: np.ndarray) -> None:
    """Copy one patch into each lane of `image`. Unused lanes repeat the last patch."""
    rows = np.array([np.uintp(indices[min(lane, len(indices) - 1)]) for lane in range(LANES)])
    for pixel in range(_AREA):
        for lane in range(LANES):
            image[pixel * LANES + lane] = patches[rows[lane], pixel]


@jit_fast
def _solve(
    patches: np.ndarray,
    pairs: np.ndarray,
    levels: np.ndarray,
    weights: tuple[np.ndarray, ...],  # see `_compute_weights`
    limit: float32,
    coupling: float32,
    rate: float32,
) -> np.ndarray:
    output_size = weights[-1].shape[1]
    flow = np.empty((len(pairs), output_size * output_size, 2), float32)
    state = _allocate_aligned((PATCH_SIZE + _AREA) * PIXEL)
    # `_warp_patch` reads up to one row and one pixel past an image, with a weight of zero.
    images = [_allocate_aligned((_AREA + PATCH_SIZE + 1) * LANES) for _ in range(5)]
    full_first, full_second, level_first, level_second, scratch = images
    u, v = level_first, level_second  # between levels, these hold the resized flow
    for start in range(0, len(pairs), LANES):
        lane_count = min(LANES, len(pairs) - start)
        _interleave_patches(patches, pairs[start : start + lane_count, 0], full_first)
        _interleave_patches(patches, pairs[start : start + lane_count, 1], full_second)
        previous_size = 0
        for level in range(len(levels)):
            size, warp_count, iteration_count = levels[level]
            gain = float32(size / previous_size if previous_size else 0)
            _init_level(state, u, v, size, gain)
            first, second = full_first, full_second
            if size < PATCH_SIZE:
                first, second = level_first, level_second
                _resize_image(full_first, LANES, first, weights[2 * level], scratch)
                _resize_image(full_second, LANES, second, weights[2 * level], scratch)
            for _ in range(warp_count):
                _warp_patch(state, first, second, scratch, size)
                _linearize_data_term(state, scratch, size)
                _run_iterations(state, size, iteration_count, limit, coupling, rate)
            _resize_image(state[size * PIXEL + U :], PIXEL, u, weights[2 * level + 1], scratch)
            _resize_image(state[size * PIXEL + V :], PIXEL, v, weights[2 * level + 1], scratch)
            previous_size = size
        for lane in range(lane_count):
            for pixel in range(flow.shape[1]):
                index = np.uintp(pixel * LANES + lane)
                flow[start + lane, pixel, 0], flow[start + lane, pixel, 1] = u[index], v[index]
    return flow.reshape(len(pairs), output_size, output_size, 2)


@cache
def _compute_weights(flow_config: FlowConfig, output_size: int) -> tuple[np.ndarray, ...]:
    """Return two filters per level: patch to level, and level to the next level or the output."""
    sizes = [level.size for level in flow_config.levels]
    pool_size = PATCH_SIZE // output_size
    pooling = np.eye(output_size, dtype=float32).repeat(pool_size, axis=0) / float32(pool_size)
    inputs = [compute_resize_weights(PATCH_SIZE, size) for size in sizes]
    outputs = [*starmap(compute_resize_weights, pairwise(sizes)), pooling]
    return tuple(chain.from_iterable(zip(inputs, outputs, strict=True)))


def solve_patches(
    patches: np.ndarray, pairs: np.ndarray, size: int, flow_config: FlowConfig
) -> np.ndarray:
    """Return the flow of `pairs` of (n, 32, 32) float32 patches, as (pairs, size, size, xy)."""
    levels, weights = np.array(flow_config.levels, np.int64), _compute_weights(flow_config, size)
    steps = map(float32, flow_config.solver_coefficients)
    return _solve(patches.reshape(-1, _AREA), np.ascontiguousarray(pairs), levels, weights, *steps)
