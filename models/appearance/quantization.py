"""Linear layers in 8-bit integers, for x86 CPUs."""

import torch
from torch import Tensor

# Without VNNI, oneDNN adds two products in 16 bits, which 2 * 255 * 63 does not overflow.
_MAX_ACTIVATION, _MAX_WEIGHT = 255, 63


def supports_int8(device: torch.device) -> bool:
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return device.type == "cpu" and is_x86 and torch.backends.mkldnn.is_available()


class Int8Linear:
    """Has a scale per output feature and per input row, so a row's result ignores its batch."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self._scales = weight.abs().amax(dim=1).clamp(min=1e-12) / _MAX_WEIGHT
        integers = (weight / self._scales[:, None]).round_().to(torch.int8)
        self._packed_weight = torch.ops.onednn.qlinear_prepack(integers, None)
        self._zero_points = torch.zeros(len(weight), dtype=torch.int64)
        self._weight_sums = integers.sum(dim=1, dtype=torch.int32) * self._scales
        self._bias = torch.zeros(len(weight)) if bias is None else bias

    def __call__(self, x: Tensor) -> Tensor:
        minima, maxima = x.amin(dim=-1, keepdim=True), x.amax(dim=-1, keepdim=True)
        scales = (maxima - minima).clamp(min=1e-12) / _MAX_ACTIVATION
        integers = (x - minima).div_(scales).round_().to(torch.uint8).contiguous()
        weight = self._packed_weight, self._scales, self._zero_points
        products = torch.ops.onednn.qlinear_pointwise(
            integers, 1.0, 0, *weight, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return products.mul_(scales).add_(self._bias).addcmul_(minima, self._weight_sums)
