"""The video stream of Hu, Feng and Lee (2021): a ResNet per frame, attention and a ConvLSTM."""

import torch
from torch import Tensor, nn

from models.recipes import VideoInputConfig
from pipeline.errors import JoloError


def build_encoder(name: str, pretrained: bool) -> nn.Module:
    import timm  # takes seconds to import, and only this stream uses it

    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, global_pool="")
    except Exception as error:  # timm, the hub and its HTTP client raise unrelated types
        raise JoloError(
            f"cannot load the video encoder {name}: {error}. For a node without network access, "
            "first run `fetch` on a node with access and the same HF_HOME"
        ) from error


class ConvLstm(nn.Module):
    """Maps (clips, frames, channels, height, width) to the hidden state of every frame."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.from_input = nn.Conv2d(in_channels, 4 * out_channels, 3, padding=1)
        self.from_state = nn.Conv2d(out_channels, 4 * out_channels, 3, padding=1, bias=False)
        assert self.from_input.bias is not None
        nn.init.ones_(self.from_input.bias[out_channels : 2 * out_channels])  # the forget gate

    def forward(self, x: Tensor) -> Tensor:
        projections = self.from_input(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        state = cell = torch.zeros_like(projections[:, 0, : self.from_state.in_channels])
        states = []
        for projection in projections.unbind(1):
            gates = projection + self.from_state(state)
            input_gate, forget_gate, output_gate, candidate = gates.chunk(4, dim=1)
            cell = forget_gate.sigmoid() * cell + input_gate.sigmoid() * candidate.tanh()
            state = output_gate.sigmoid() * cell.tanh()
            states.append(state)
        return torch.stack(states, dim=1)


class VideoNetwork(nn.Module):
    """Maps (clips, frames, height, width, rgb) values in [0, 255] to (clips, classes) logits."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: VideoInputConfig, class_count: int, *, pretrained: bool) -> None:
        super().__init__()
        self.encoder = build_encoder(config.encoder, pretrained)
        self.register_buffer("mean", 255 * torch.tensor([0.485, 0.456, 0.406]))  # ImageNet's
        self.register_buffer("deviation", 255 * torch.tensor([0.229, 0.224, 0.225]))
        self.lstm = ConvLstm(int(self.encoder.num_features), config.hidden)  # type: ignore[arg-type]
        self.norm = nn.LayerNorm(config.hidden)
        self.head = nn.Linear(config.hidden, class_count)

    def compute_attention(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return per-frame features and attention: their channel sum, normalized to mean 1."""
        frames = ((x - self.mean) / self.deviation).flatten(0, 1).permute(0, 3, 1, 2)
        features = self.encoder(frames).unflatten(0, x.shape[:2])
        # The paper does not specify the normalization. A softmax would select one of two persons.
        saliency = features.sum(dim=2, keepdim=True) + 1e-3
        return features, saliency / saliency.mean(dim=(3, 4), keepdim=True)

    def forward(self, x: Tensor) -> Tensor:
        features, attention = self.compute_attention(x)
        return self.head(self.norm(self.lstm(features * attention).mean(dim=(1, 3, 4))))
