"""Drawing skeletons, patch boxes, flow and captions on frames."""

from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pipeline.poses.layouts import Layout

_TRACK_COLORS = ("#2ee66b", "#ffb020", "#40b4ff", "#ff6ec7", "#f5f55a", "#b48cff")


@cache
def _load_font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    try:
        return ImageFont.truetype("DejaVuSans.ttf", size)  # Pillow's default lacks accented glyphs
    except OSError:
        return ImageFont.load_default(size)


def colorize_flow(flow: np.ndarray, max_magnitude: float) -> Image.Image:
    """Hue is direction (red right, green down-left, blue up-left), and white is no motion."""
    hue = np.arctan2(flow[..., 1], flow[..., 0]) / (2 * np.pi) % 1
    saturation = (np.hypot(flow[..., 0], flow[..., 1]) / max_magnitude).clip(0, 1)
    planes = [(255 * plane).astype(np.uint8) for plane in (hue, saturation, np.ones_like(hue))]
    return Image.merge("HSV", [Image.fromarray(plane) for plane in planes]).convert("RGB")


class Canvas:
    """A frame, resized by `scale`. Methods take coordinates in unscaled frame pixels."""

    def __init__(self, pixels: np.ndarray, scale: float = 1) -> None:
        image = Image.fromarray(np.ascontiguousarray(pixels))
        size = (round(image.width * scale), round(image.height * scale))
        self.image = image.resize(size, Image.Resampling.BILINEAR)
        self._draw, self._scale = ImageDraw.Draw(self.image), scale
        self._line_width = max(round(min(size) / 270), 1)
        self._font_size = max(min(size) // 24, 10)

    def _to_pixel(self, position: np.ndarray) -> tuple[int, int]:
        x, y = ((position + 0.5) * self._scale - 0.5).clip(-1e4, 3e4).round()
        return int(x), int(y)

    def draw_skeleton(
        self, pose: np.ndarray, layout: Layout, track_id: int, caption: str = ""
    ) -> None:
        color, visible = _TRACK_COLORS[track_id % len(_TRACK_COLORS)], ~np.isnan(pose[:, 0])
        for joint, parent in layout.bones:
            if visible[joint] and visible[parent]:
                endpoints = [self._to_pixel(pose[joint]), self._to_pixel(pose[parent])]
                self._draw.line(endpoints, color, self._line_width)
        for position in pose[visible]:
            self._draw.circle(self._to_pixel(position), 1.4 * self._line_width, color)
        if caption and visible.any():
            x, y = self._to_pixel(pose[visible].min(axis=0))
            self._draw_text(caption, (max(x, 0), max(y - 2 * self._font_size, 0)), color)

    def draw_patch(self, center: np.ndarray, crop_size: float, flow: Image.Image | None) -> None:
        size = max(round(crop_size * self._scale), 2)
        left, top = (value - size // 2 for value in self._to_pixel(center))
        if flow is not None:
            tile = flow.resize((size, size), Image.Resampling.NEAREST)
            # Opacity follows the flow magnitude, so cells with no motion are transparent.
            opacity = tile.convert("HSV").getchannel("S").point(lambda s: min(1.3 * s, 220))
            self.image.paste(tile, (left, top), opacity)
        self._draw.rectangle((left, top, left + size - 1, top + size - 1), outline="white")

    def draw_caption(self, text: str) -> None:
        self._draw_text(text, (2 * self._line_width, 2 * self._line_width), "white")

    def _draw_text(self, text: str, origin: tuple[int, int], color: str) -> None:
        font, width = _load_font(self._font_size), self._line_width
        self._draw.text(origin, text, color, font, stroke_width=width, stroke_fill="black")
