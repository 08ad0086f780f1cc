"""`jolo` with an additional backbone: python examples/custom_backbone.py train --backbone gru"""

from torch import Tensor, nn

import cli
from models import Backbone, BackboneConfig, register_backbone


@register_backbone("gru")
class GruBackbone(Backbone):
    def __init__(self, config: BackboneConfig) -> None:
        super().__init__()
        self.gru = nn.GRU(len(config.layout.joints) * config.in_channels, 128, batch_first=True)
        self.head = nn.Linear(128, config.class_count)

    def forward(self, x: Tensor) -> Tensor:  # (clips, persons, frames, joints, channels)
        states, _ = self.gru(x[:, 0].flatten(2))  # the main person
        return self.head(states.mean(dim=1))


if __name__ == "__main__":
    cli.main()
