import numpy as np
import pytest
import torch

from models.scoring.fusion import Fusion
from models.scoring.predictor import Predictor


@pytest.mark.parametrize(
    ("weights", "expected"), [(None, 0.6), ({"joint": 0.3, "jfp": 0.1, "rgb": 0.6}, 0.75)]
)
def test_fusion_weights_are_renormalized_over_the_input_streams(weights, expected):
    inputs = {"joint": torch.tensor([[0.9, 0.1]]).log(), "jfp": torch.tensor([[0.3, 0.7]]).log()}
    predictor = Predictor(
        dict.fromkeys(inputs, torch.nn.Identity()), torch.device("cpu"), weights and Fusion(weights)
    )
    assert np.allclose(predictor.predict_probabilities(inputs), [[expected, 1 - expected]])
