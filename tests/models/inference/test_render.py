import numpy as np

from models.inference.render import render_video, require_renderable
from models.inference.timeline import Segment
from pipeline.config import FeatureConfig
from pipeline.datasets.types import ClipSources
from pipeline.features.source_reader import SourceReader
from pipeline.poses.layouts import JOLO14
from pipeline.video.decoders import open_video
from tests.helpers import create_standing_poses, encode_video, save_poses


def test_poses_and_captions_are_updated_after_the_first_chunk(tmp_path):
    keypoints = create_standing_poses(330, 30, 40, 0.4)
    keypoints[..., 0] += np.linspace(0, 70, 330)[:, None, None]  # moves from x=30 to x=100
    pose_path = save_poses(tmp_path / "a.npz", keypoints)
    video = encode_video(tmp_path / "a.mp4", [np.zeros((64, 128, 3), np.uint8)] * 330)
    sources = ClipSources("a", str(pose_path), str(video))
    reader = SourceReader(sources, FeatureConfig("custom", JOLO14, 2))
    render_video(reader, [Segment(10.5, 11, None, "wave", 1)], tmp_path / "out.mp4")
    frames = open_video(tmp_path / "out.mp4").read_frames()
    overlay = np.array([frame.to_rgb_array().max(axis=2) > 80 for frame in frames])
    assert overlay[-1, 20:, 80:].any() and not overlay[-1, 20:, :80].any()
    assert overlay[-1, :14].any() and not overlay[310, :14].any()


def test_pose_estimation_and_rendering_each_get_a_progress_bar(
    tmp_path, stub_estimator, monkeypatch
):
    totals = []
    monkeypatch.setattr("tqdm.tqdm", lambda frames, total, **_: totals.append(total) or frames)
    video = encode_video(tmp_path / "a.mp4", [np.full((64, 128, 3), 99, np.uint8)] * 9)
    sources = ClipSources("a", video=str(video), estimate_poses=True)
    reader = SourceReader(sources, FeatureConfig("custom", JOLO14, 2))
    require_renderable(reader, tmp_path / "out.mp4")  # in the order of `predict`
    reader.show_progress()
    render_video(reader, [], tmp_path / "out.mp4")
    assert stub_estimator.call_count == 1 and totals == [9, 9]
