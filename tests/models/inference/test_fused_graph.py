import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from models import Recognizer
from models.run import Run
from models.scoring.predictor import Predictor
from pipeline import Shards
from tests.helpers import PROJECT_DIRECTORY, run_jolo
from tests.models.data.test_loader import CPU
from tests.models.training.test_train import write_skeleton_shards
from tests.models.transforms.helpers import CLIP, NTU

onnxruntime = pytest.importorskip("onnxruntime")


def predict_probabilities(recognizer, *inputs):
    scores = {result.label: result.score for result in recognizer.predict(*inputs, top=None)}
    return [scores[name] for name in recognizer.classes]


def test_the_example_labels_keypoints_without_torch(run, shards, tmp_path):
    output = run_jolo("export", run, "--out", tmp_path / "model.onnx").output
    assert "streams joint, bone; inputs keypoints; without jfp" in output
    keypoints = Shards(shards).read(Shards(shards).ids[0]).copy()
    keypoints[2:5, :, 3], keypoints[1, :, 4, 2], keypoints[6, :, 7] = np.nan, 0.01, 0
    np.save(tmp_path / "keypoints.npy", keypoints)
    (tmp_path / "torch.py").write_text("raise ImportError")
    example = PROJECT_DIRECTORY / "examples/onnx_predict.py"
    label, score = subprocess.check_output(
        [sys.executable, example, "model.onnx", "keypoints.npy"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(tmp_path), "ORT_DISABLE_TELEMETRY": "1"},
        text=True,
    ).rsplit(maxsplit=1)
    [expected] = Recognizer(run).predict(None, keypoints, top=1)
    assert (label, float(score)) == (expected.label, pytest.approx(expected.score, abs=1e-4))
    code = example.read_text().split('"""\n\n')[1]
    assert code in (PROJECT_DIRECTORY / "docs/prediction.md").read_text()


def test_every_kind_of_stream_is_fused_as_in_prediction(
    dataset, quick_recipe, tiny_encoder, tmp_path
):
    modalities = [f"--modality={name}" for name in ("jfp", "rgb", "frames")]
    run_jolo("extract", "--root", dataset, "--out", tmp_path / "shards", *modalities)
    streams = [f"--stream={name}" for name in ("joint-motion", "jfp", "rgb", "appearance")]
    options = ["--recipe", quick_recipe, "--encoder", tiny_encoder, "--epochs", 0, *streams]
    run_jolo("train", "--data", tmp_path / "shards", "--out", tmp_path / "run", *options)
    run_jolo("export", tmp_path / "run", "--out", tmp_path / "model.jolo")
    run_jolo("export", tmp_path / "model.jolo", "--out", tmp_path / "model.onnx", *streams)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    recognizer, video = Recognizer(tmp_path / "run"), dataset / "squat/s3-0.mp4"
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == [
        *recognizer.classes
    ]
    features = recognizer.extract_features(video)
    [actual] = session.run(None, {node.name: features[node.name] for node in session.get_inputs()})
    assert actual == pytest.approx(predict_probabilities(recognizer, video), abs=1e-3)


@pytest.mark.parametrize(
    ("dimensions", "skeleton"),
    [
        (3, {"frames": 8, "sampling": "pyskl", "normalisation": "pyskl", "views": 2}),
        (3, {"frames": 8, "mirror": True}),
        (2, {"frames": 12, "sampling": "pad", "normalisation": "agcn"}),
    ],
)
def test_the_graph_takes_any_frame_and_person_count(tmp_path, dimensions, skeleton):
    recipe = {"skeleton": skeleton, "fusion": "equal", "blocks": [[8, 1]], "count_absent": True}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    shards = write_skeleton_shards(tmp_path / "shards", layout=NTU.layout, dimensions=dimensions)
    options = ["--recipe", tmp_path / "recipe.yaml", "--backbone", "stgcn", "--epochs", 0]
    run_jolo("train", "--data", shards, "--out", tmp_path / "run", *options)
    run_jolo("export", tmp_path / "run", "--out", tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    run = Run.open(tmp_path / "run")
    predictor = Predictor({name: run.load_network(name) for name in run.streams}, CPU)
    for frame_count, person_count in ((1, 1), (5, 2), (80, 3)):
        clip = np.concatenate([CLIP[:frame_count] + 1 + i for i in range(person_count)], axis=1)
        clip[1:3, 0] = np.nan
        feed = {"keypoints": clip} | ({"frame_size": np.float32([4, 3])} if dimensions == 2 else {})
        inputs = {name: run.get_stream(name).prepare_input(clip, (4, 3)) for name in run.streams}
        [expected] = predictor.predict_probabilities(
            {name: torch.from_numpy(array)[None] for name, array in inputs.items()}
        )
        assert session.run(None, feed)[0] == pytest.approx(expected, abs=1e-4)
