from dataclasses import replace

import numpy as np

from pipeline.config import FeatureConfig
from pipeline.datasets.types import ClipRange
from pipeline.features.array_source import (
    create_array_reader,
    create_frame,
    create_poses,
    create_video,
)
from pipeline.features.extract import FeatureRequest, extract_features
from pipeline.features.window_features import WindowExtractor
from pipeline.flow.solvers import build_solver
from pipeline.poses.layouts import JOLO14
from pipeline.poses.track_selection import TrackedPoses
from tests.helpers import create_standing_poses


def test_reused_flow_equals_the_whole_clips_when_the_persons_change():
    rng, settings = np.random.default_rng(0), FeatureConfig("custom", JOLO14, 2, patch_size=16)
    frames = [
        create_frame(image)[0] for image in rng.integers(256, size=(60, 128, 320, 3), dtype="u1")
    ]
    joints = np.concatenate([create_standing_poses(60, x) for x in (50, 250)], axis=1)
    reader = create_array_reader(
        create_video(frames, (320, 128), np.arange(60) / 30),
        TrackedPoses.from_poses(create_poses(joints, JOLO14, (320, 128))),
        settings,
    )
    solver, whole_range = build_solver("fused", settings.solver, None), ClipRange(0, 2, (0, 1))
    [whole] = extract_features(reader, [FeatureRequest(whole_range, ("jfp",))], solver)
    assert whole.arrays["jfp"].any(axis=(2, 3, 4, 5)).all()
    ranges = [ClipRange(0, 1, (0,)), ClipRange(0.5, 1.5, (1, 0)), replace(whole_range, start=1)]
    results = WindowExtractor(solver, 0.5).extract_windows(reader, ranges, ["jfp"])
    pair_slices = slice(0, 14), slice(8, 22), slice(15, 29)
    for time_range, result, pairs in zip(ranges, results, pair_slices, strict=True):
        expected = whole.arrays["jfp"][pairs, list(time_range.track_ids)]
        assert np.array_equal(result.features.arrays["jfp"], expected)
