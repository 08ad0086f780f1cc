import numpy as np

from pipeline.poses.layouts import JOLO14
from pipeline.poses.sequence import PoseSequence, mark_missing_joints


def test_joints_below_the_minimum_score_are_missing():
    scores = np.ones((1, 1, 14), np.float32)
    scores[0, 0, :4] = 0, 0.04, 0.06, np.nan
    poses = mark_missing_joints(PoseSequence(JOLO14, np.ones((1, 1, 14, 2), np.float32), scores))
    assert np.flatnonzero(np.isnan(poses.keypoints[0, 0]).all(axis=1)).tolist() == [0, 1, 3]


def test_rescaling_maps_the_frame_center_to_the_frame_center():
    center = np.full((1, 1, 14, 2), (49.5, 24.5), np.float32)  # pixel centers are at integers
    poses = PoseSequence(JOLO14, center, frame_size=(100, 50)).rescale_to_frame((400, 100))
    assert poses.keypoints[0, 0, 0].tolist() == [199.5, 49.5]
