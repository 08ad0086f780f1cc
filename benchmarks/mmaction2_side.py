"""Runs in mmaction2's environment: times one backbone, and saves its weights and its logits."""

import json
import sys
from unittest.mock import MagicMock

import torch

from benchmarks.steps import create_ntu_batch, measure_step_rates

# Its wheel lacks the first module, and importing decord would break PyTorch's matrix products.
sys.modules["mmaction.models.localizers.drn.drn"] = sys.modules["decord"] = MagicMock()
# These models import names that Transformers 5 has removed.
sys.modules["mmaction.models.multimodal"] = MagicMock(__all__=[])


def main(name: str, path: str) -> None:
    from mmaction.models import AAGCN, STGCN, GCNHead

    def get_graph_config(mode: str) -> dict[str, str]:
        return {"layout": "nturgb+d", "mode": mode}

    backbone = {
        "stgcn": lambda: STGCN(get_graph_config("stgcn_spatial")),
        "agcn": lambda: AAGCN(get_graph_config("spatial"), gcn_attention=False),
        "stgcnpp": lambda: STGCN(
            get_graph_config("spatial"), gcn_adaptive="init", gcn_with_res=True, tcn_type="mstcn"
        ),
    }[name]()
    network = torch.nn.Sequential()
    network.add_module("backbone", backbone)
    network.add_module("cls_head", GCNHead(60, 256))
    print(json.dumps(measure_step_rates(network, torch.nn.Module.eval)))

    with torch.no_grad():  # so that no mask or norm is left at a value that would hide an error
        for parameter in network.parameters():
            parameter += 0.02 * torch.randn_like(parameter)
        for _ in range(10):
            network(create_ntu_batch(4)[:, :, :16])
        logits = network.eval()(create_ntu_batch(4))
    torch.save({"state_dict": network.state_dict(), "logits": logits}, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
