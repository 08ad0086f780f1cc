"""The geometry around the two networks, which are tiny and have their outputs replaced."""

import numpy as np
import pytest
import torch

from models.estimators.vitpose import VitPoseEstimator
from pipeline.video.frame import RgbFrame, VideoDecoder


@pytest.fixture
def estimator(tmp_path, monkeypatch):
    import transformers as t

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    detector = t.YolosConfig(**sizes, id2label={0: "cat", 1: "person"}, num_detection_tokens=3)
    detector.label2id = {"cat": 0, "person": 1}
    backbone = t.VitPoseBackboneConfig(**sizes, out_indices=[1])
    vitpose = t.VitPoseConfig(backbone_config=backbone, num_labels=17)
    for variable, network, processor in (
        ("JOLO_PERSON_DETECTOR", t.YolosForObjectDetection(detector), t.YolosImageProcessor()),
        ("JOLO_VITPOSE_MODEL", t.VitPoseForPoseEstimation(vitpose), t.VitPoseImageProcessor()),
    ):
        network.save_pretrained(tmp_path / variable)
        processor.save_pretrained(tmp_path / variable)
        monkeypatch.setenv(variable, str(tmp_path / variable))
    return VitPoseEstimator()


def test_each_detected_person_gets_joints_in_frame_pixels(estimator, tmp_path):
    def detect_two_persons_and_a_cat(module, inputs, outputs):
        outputs.logits[:] = 20 * torch.eye(3)[[1, 0, 1]]
        outputs.logits[1] = 20 * torch.eye(3)[2]  # nothing in the second frame
        centers = torch.tensor([(0.25, 0.5), (0.5, 0.5), (0.75, 0.5)])
        outputs.pred_boxes[:] = torch.hstack([centers, torch.tensor([(0.2, 0.6)] * 3)])

    def find_the_bright_spot(module, arguments, options, outputs):
        heatmaps = torch.nn.functional.avg_pool2d(options["pixel_values"][:, :1], 4)
        outputs.heatmaps[:] = (heatmaps / 2).clamp(min=0)

    (_, detector), (_, vitpose) = estimator._stages
    detector.register_forward_hook(detect_two_persons_and_a_cat)
    vitpose.register_forward_hook(find_the_bright_spot, with_kwargs=True)
    spots, (y, x) = np.array([(70, 100), (250, 150)]), np.mgrid[:240, :320]
    levels = sum(255 * np.exp(-((x - a) ** 2 + (y - b) ** 2) / 60) for a, b in spots)
    frame = RgbFrame(lambda: np.dstack([levels.astype(np.uint8)] * 3))
    video = VideoDecoder(tmp_path, (320, 240), np.arange(3) / 30, lambda: iter([frame] * 3))
    keypoints = estimator.estimate_poses(video).keypoints
    assert keypoints.shape == (3, 2, 17, 2) and np.isnan(keypoints[1]).all()
    assert np.abs(keypoints[[0, 2]] - spots[:, None]).max() < 2
    assert estimator.identity.startswith("vitpose-")
