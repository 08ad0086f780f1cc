from unittest.mock import Mock

import pytest
import torch

from models.backbones import spectral
from models.backbones.layers import TemporalConv, apply_channels_last


def compute_output_and_gradients(function, conv, x):
    y = function(conv, x)
    weights = torch.randn(y.shape, generator=torch.Generator().manual_seed(1))
    return y, *torch.autograd.grad(y, [x, conv.weight, conv.bias], weights.to(y))


@pytest.mark.parametrize("frame_count", [1, 2, 5, 16, 75])
@pytest.mark.parametrize(("kernel", "stride"), [(9, 1), (9, 2), (5, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_output_and_gradients_match_conv2d(frame_count, kernel, stride, dtype):
    torch.manual_seed(0)
    conv = TemporalConv(6, 4, kernel=kernel, stride=stride).conv.to(dtype)
    x = torch.randn(2, frame_count, 3, 6, dtype=dtype, requires_grad=True)
    actual = compute_output_and_gradients(spectral.convolve_frames, conv, x)
    expected = compute_output_and_gradients(apply_channels_last, conv, x)
    torch.testing.assert_close(actual, expected, rtol=0, atol=2e-4)


def test_bfloat16_relative_error_is_below_one_percent():
    torch.manual_seed(0)
    conv = TemporalConv(256, 256, kernel=9).conv
    x = torch.randn(2, 16, 25, 256).relu().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        mixed = compute_output_and_gradients(spectral.convolve_frames, conv, x.bfloat16())
    reference = compute_output_and_gradients(apply_channels_last, conv, x)
    for actual, expected in zip(mixed, reference, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("batch_size", "expected_count"), [(1, 0), (4, 1)])
def test_inference_uses_the_dft_only_for_large_batches(batch_size, expected_count, monkeypatch):
    monkeypatch.setattr(spectral, "convolve_frames", spy := Mock(wraps=spectral.convolve_frames))
    layer, x = TemporalConv(256, 256, kernel=9).eval(), torch.randn(batch_size, 16, 25, 256)
    layer.fold_batch_norm()
    with torch.inference_mode():
        torch.testing.assert_close(layer(x), apply_channels_last(layer.conv, x), rtol=0, atol=1e-4)
    assert spy.call_count == expected_count


def test_is_cheaper_only_for_long_kernels_on_wide_layers_and_short_clips():
    wide = TemporalConv(256, 256, kernel=9).conv
    assert spectral.should_use_dft(wide, 16)
    assert not spectral.should_use_dft(wide, 3000)
    for width, options in [(64, {"kernel": 9}), (256, {}), (256, {"kernel": 9, "dilation": 2})]:
        assert not spectral.should_use_dft(TemporalConv(width, width, **options).conv, 64)
