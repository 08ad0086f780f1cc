import pytest
import torch

from models.appearance.quantization import Int8Linear, supports_int8

pytestmark = pytest.mark.skipif(not supports_int8(torch.device("cpu")), reason="needs an x86 CPU")


def test_the_result_is_near_float32_for_rows_of_any_scale_and_offset():
    generator = torch.Generator().manual_seed(0)
    weight, bias, x = (torch.randn(s, generator=generator) for s in ((48, 96), (48,), (2, 3, 96)))
    weight[0] *= 100
    x = x * torch.tensor([1e-2, 1, 1e3])[:, None] + torch.tensor([0, 0.5, 0])[:, None]
    layer = Int8Linear(weight, bias)
    errors = layer(x) - torch.nn.functional.linear(x, weight, bias)
    assert (errors.abs() < 0.005 * x.norm(dim=2, keepdim=True) * weight.norm(dim=1)).all()
    assert torch.allclose(layer(x[1, 1:2]), layer(x)[1, 1:2], atol=1e-3)


def test_extreme_inputs_and_weights_do_not_saturate():
    x = torch.tensor([[0.0] + [1.0] * 255])
    assert Int8Linear(torch.ones(16, 256), None)(x)[0].tolist() == pytest.approx([255] * 16)
