"""Attention heat maps of the video stream."""

import numpy as np
import torch
from PIL import Image

from models.appearance.video_network import VideoNetwork
from models.data.loader import BatchLoader, ClipDataset
from models.evaluation.mistakes import encode_data_uri
from models.run import Run

_MAX_CLIP_COUNT, _FRAME_COUNT, _IMAGE_SIZE = 8, 4, 128


def render_attention_images(run: Run, clips: ClipDataset) -> list[dict[str, str]]:
    """Render clips of distinct classes, each as a row of frames in a data URI."""
    network = run.load_network("rgb").body
    assert isinstance(network, VideoNetwork)
    first_indices = np.unique(clips.labels, return_index=True)[1]
    indices = first_indices[:: len(first_indices) // _MAX_CLIP_COUNT + 1]
    batches, images = BatchLoader(clips, torch.device("cpu")).generate_batches(indices, 1), []
    for index, ([frames], [label]) in zip(indices, batches, strict=True):
        frames = frames[np.linspace(0, len(frames) - 1, _FRAME_COUNT).round().astype(int)]
        attention = network.compute_attention(frames[None].float())[1][0, :, 0].numpy()
        montage = np.hstack(list(map(_overlay_attention, frames.numpy(), attention)))
        class_name = run.model_config.classes[label]
        images.append(
            {"clip": clips.ids[index], "label": class_name, "uri": encode_data_uri(montage)}
        )
    return images


def _overlay_attention(frame: np.ndarray, attention: np.ndarray) -> np.ndarray:
    def resize_image(array: np.ndarray) -> np.ndarray:
        size = (_IMAGE_SIZE, _IMAGE_SIZE)
        return np.asarray(Image.fromarray(array).resize(size, Image.Resampling.BILINEAR))

    heat_map = resize_image((attention - attention.min()) / (np.ptp(attention) + 1e-9))
    color = 255 * np.stack([heat_map, heat_map**3, (1 - heat_map) ** 2], axis=-1)
    return (0.55 * resize_image(frame) + 0.45 * color).astype(np.uint8)
