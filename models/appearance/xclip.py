"""X-CLIP's vision encoder (Ni et al. 2022), on a checkpoint in the Transformers format.

Transformers' own class takes seconds to import, and accepts only the frame count of its training.
"""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from models.appearance.quantization import Int8Linear
from pipeline.errors import JoloError

_PREFIX = "vision_model."
_PATCH_EMBEDDING = "embeddings.patch_embedding"
_ACTIVATIONS = {"quick_gelu": lambda x: x * (1.702 * x).sigmoid_(), "gelu": functional.gelu}


class XClipVisionEncoder:
    """Maps (clips, frames, rgb, height, width) to each frame's (clips, frames, features)."""

    def __init__(self, directory: Path, device: torch.device, *, int8: bool = False) -> None:
        config = json.loads((directory / "config.json").read_bytes())["vision_config"]
        self.frame_count, self.feature_count = config["num_frames"], config["hidden_size"]
        self._image_size, self._patch_size = config["image_size"], config["patch_size"]
        self._layer_count = config["num_hidden_layers"]
        self._head_count, self._epsilon = config["num_attention_heads"], config["layer_norm_eps"]
        self._activate = _ACTIVATIONS[config["hidden_act"]]
        with safe_open(directory / "model.safetensors", "pt") as file:
            self._weights = {
                key.removeprefix(_PREFIX): file.get_tensor(key).to(device, torch.float32)
                for key in file.keys()  # noqa: SIM118
                if key.startswith(_PREFIX)
            }
        self._int8 = int8
        self._int8_layers: dict[str, Int8Linear] = {}  # quantized on first use
        try:  # no frames, so this checks the weights without reading them
            self(torch.empty(0, 1, 3, 1, 1, device=device))
        except KeyError as error:
            raise JoloError(f"{directory}: lacks the weight {_PREFIX}{error.args[0]}") from error

    def __call__(self, clips: Tensor) -> Tensor:
        weights, clip_shape = self._weights, clips.shape[:2]
        images = functional.interpolate(clips.flatten(0, 1), self._image_size, mode="bilinear")
        grid = (self._image_size // self._patch_size, self._patch_size)
        patches = images.unflatten(3, grid).unflatten(2, grid).permute(0, 2, 4, 1, 3, 5)
        patches = self._apply_linear(patches.flatten(3).flatten(1, 2), _PATCH_EMBEDDING)
        x = torch.cat(
            [weights["embeddings.class_embedding"].expand(len(images), 1, -1), patches], 1
        )
        x = self._apply_layer_norm(
            x + weights["embeddings.position_embedding.weight"], "pre_layernorm"
        )
        for index in range(self._layer_count):
            layer = f"encoder.layers.{index}"
            # A clip's frames exchange one message token each, which then joins the frame's tokens.
            messages = self._apply_linear(x[:, 0], f"{layer}.message_fc").unflatten(0, clip_shape)
            messages = self._apply_attention(
                messages, f"{layer}.message_ln", f"{layer}.message_attn"
            )
            x = torch.cat([x, messages.flatten(0, 1)[:, None]], 1)
            # The message token is then dropped. The last layer's output is the class token alone.
            outputs = slice(1 if index == self._layer_count - 1 else -1)
            x = self._apply_attention(x, f"{layer}.layer_norm1", f"{layer}.self_attn", outputs)
            hidden = self._apply_linear(
                self._apply_layer_norm(x, f"{layer}.layer_norm2"), f"{layer}.mlp.fc1"
            )
            x = x + self._apply_linear(self._activate(hidden), f"{layer}.mlp.fc2")
        return self._apply_layer_norm(x[:, 0], "post_layernorm").unflatten(0, clip_shape)

    def _apply_linear(self, x: Tensor, name: str) -> Tensor:
        weight = self._weights[f"{name}.weight"].flatten(1)
        bias = None if name == _PATCH_EMBEDDING else self._weights[f"{name}.bias"]
        if not (self._int8 and x.numel()):
            return functional.linear(x, weight, bias)
        if name not in self._int8_layers:
            self._int8_layers[name] = Int8Linear(weight, bias)
        return self._int8_layers[name](x)

    def _apply_layer_norm(self, x: Tensor, name: str) -> Tensor:
        weight, bias = self._weights[f"{name}.weight"], self._weights[f"{name}.bias"]
        return functional.layer_norm(x, x.shape[-1:], weight, bias, self._epsilon)

    def _apply_attention(
        self, x: Tensor, norm_name: str, name: str, outputs: slice = slice(None)
    ) -> Tensor:
        """Apply pre-norm residual self-attention to (batch, tokens, features), for `outputs`."""
        normalized = self._apply_layer_norm(x, norm_name)
        queries, keys, values = (
            self._apply_linear(tokens, f"{name}.{role}_proj")
            .unflatten(2, (self._head_count, -1))
            .transpose(1, 2)
            for role, tokens in {
                "q": normalized[:, outputs],
                "k": normalized,
                "v": normalized,
            }.items()
        )
        output = functional.scaled_dot_product_attention(queries, keys, values)
        output = self._apply_linear(output.transpose(1, 2).flatten(2), f"{name}.out_proj")
        return x[:, outputs] + output
