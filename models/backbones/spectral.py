"""Long temporal convolutions computed in the frequency domain.

ST-GCN's and AGCN's nine-frame convolutions are compute-bound on a CPU, so only fewer
multiplications make them faster. Clips are short enough for the DFT to be one matrix product.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_MIN_COST_RATIO = 2  # direct / spectral multiplications; below it, memory traffic cancels the gain
_MIN_INFERENCE_SEQUENCE_COUNT = 100  # batch * joints, which repay transforming the kernels


def should_use_dft(conv: nn.Conv2d, frame_count: int) -> bool:
    output_length = math.ceil(frame_count / conv.stride[0])
    term_count = 1.5 * (frame_count + conv.kernel_size[0] // 2)
    spectral_cost = term_count * (conv.in_channels + frame_count + output_length)
    direct_cost = conv.kernel_size[0] * output_length * conv.in_channels
    return conv.dilation[0] == 1 and _MIN_COST_RATIO * spectral_cost < direct_cost


def suits_inference(x: Tensor) -> bool:
    """`x` is (batch, frames, joints, channels). In 16 bits, the DFT would add visible error."""
    if torch.compiler.is_compiling() or x.dtype != torch.float32:
        return False
    return x.shape[0] * x.shape[2] >= _MIN_INFERENCE_SEQUENCE_COUNT


def convolve_frames(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """Apply an undilated, centered `conv` to `x` of shape (batch, frames, joints, channels)."""
    batch_size, frame_count, joint_count, channel_count = x.shape
    matrices = _build_dft_matrices(frame_count, conv.kernel_size[0], conv.stride[0])
    input_dft, kernel_dft, inverse_dft = (matrix.to(x) for matrix in matrices)
    rows = x.transpose(1, 2).reshape(-1, frame_count, channel_count)
    spectra = torch.bmm(input_dft.expand(len(rows), -1, -1), rows)
    products = _multiply_spectra(spectra, conv.weight.to(x), kernel_dft)
    y = torch.bmm(inverse_dft.expand(len(rows), -1, -1), products)
    assert conv.bias is not None
    y += conv.bias.to(x)
    return y.unflatten(0, (batch_size, joint_count)).transpose(1, 2).contiguous()


def _multiply_spectra(spectra: Tensor, weight: Tensor, kernel_dft: Tensor) -> Tensor:
    """Map (rows, terms, in_channels) to (rows, terms, out_channels), with one filter per term."""
    row_count, term_count, in_channels = spectra.shape
    if spectra.dtype != torch.float32:
        filters = kernel_dft @ weight.permute(2, 3, 1, 0).flatten(1)
        return (spectra.transpose(0, 1) @ filters.view(term_count, in_channels, -1)).transpose(0, 1)
    # On AMD CPUs, float32 convolutions have twice the throughput of matrix products.
    filters = kernel_dft @ weight.permute(2, 3, 0, 1).flatten(1)
    image = spectra.view(1, row_count, 1, -1).permute(0, 3, 1, 2)
    products = functional.conv2d(image, filters.view(-1, in_channels, 1, 1), groups=term_count)
    return products.permute(0, 2, 3, 1).reshape(row_count, term_count, -1)


def _build_dft_matrices(frame_count: int, kernel_size: int, stride: int) -> tuple[Tensor, ...]:
    """Return real matrices X, W and Y such that the convolution is `Y @ ((X @ x) * (W @ w))`.

    Each frequency's complex product (a + ib)(c + id) takes three real terms: ac, bd and
    (a + b)(c + d). The DC bin, and the Nyquist bin of an even period, are real and take one.
    """
    period = frame_count + kernel_size // 2  # the circular wraparound then reads zero padding
    frequencies = torch.arange(period // 2 + 1, dtype=torch.float64)[:, None] * math.tau / period
    complex_bins = slice(1, (period + 1) // 2)

    def build_basis(positions: Tensor) -> Tensor:
        cos, sin = (frequencies * positions).cos(), (frequencies * positions).sin()
        return torch.cat([cos, sin[complex_bins], (cos + sin)[complex_bins]])

    positions = torch.arange(frame_count)
    phases = frequencies * positions[::stride]
    cos, sin = phases.cos(), phases.sin()
    cos[complex_bins] *= 2
    inverse = torch.cat([cos + 2 * sin, (2 * sin - cos)[complex_bins], -2 * sin[complex_bins]])
    kernel_positions = torch.arange(kernel_size) - kernel_size // 2
    return build_basis(-positions), build_basis(kernel_positions), (inverse / period).T
