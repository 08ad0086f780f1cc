"""Two classes that differ only in color, with a person in every clip but the black ones."""

import json
import shutil

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from models import Recognizer
from models.appearance.encoder import AppearanceEncoder
from models.archive import open_run_or_archive, write_archive
from models.data.splits import format_fold_name, read_split
from models.recipes import AppearanceConfig
from models.run import Run
from models.scoring.predictor import Predictor
from models.scoring.scores import load_scores
from models.training.fit_appearance import fit_linear_head
from pipeline import JoloError, Shards
from tests.helpers import encode_video, run_jolo

COLORS = {"red": (200, 40, 40), "blue": (40, 40, 200), "black": (0, 0, 0)}
pytestmark = pytest.mark.usefixtures("stub_estimator")


def write_clips(root, seeds, labels=COLORS):
    for label in labels:
        for seed in seeds:
            noise = np.random.default_rng(seed).uniform(0.7, 1, (48, 64, 1))
            image = (noise * COLORS[label]).astype(np.uint8)
            encode_video(root / f"{label}/{seed}.mp4", [image] * (6 + seed))
    return root


@pytest.fixture
def train(tmp_path, extract, tiny_encoder):
    write_clips(tmp_path / "clips/train", range(6))
    write_clips(tmp_path / "clips/test", range(6, 8))
    assert "no person, so appearance only: 8" in extract(tmp_path / "clips")[0]

    def run_training(*options, name="run", status=0):
        paths = ["--data", tmp_path / "shards", "--out", tmp_path / name, "--encoder", tiny_encoder]
        output = run_jolo("train", *paths, "--epochs", 0, *options, status=status).output
        return output, status or json.loads((tmp_path / name / "metrics.json").read_text())

    return run_training


def test_default_commands_label_clips_without_a_person(train, tmp_path, monkeypatch):
    output, metrics = train()
    assert list(metrics["streams"]) == ["joint", "bone", "jfp", "appearance"]
    assert (metrics["streams"]["appearance"]["top1"], metrics["fused"]["lacking"]) == (1, 0)
    assert metrics["without_appearance"]["lacking"] == 2 and "without appearance" in output

    recognizer, scores = (
        Recognizer(tmp_path / "run"),
        load_scores(tmp_path / "run/scores/fused.npz"),
    )
    for clip_id in ("test/black/6", "test/red/7"):
        predictions = {
            p.label: p.score for p in recognizer.predict(tmp_path / f"clips/{clip_id}.mp4")
        }
        expected = scores.probabilities[scores.ids.index(clip_id)]
        assert [predictions[name] for name in recognizer.classes] == pytest.approx(
            expected, abs=1e-4
        )

    monkeypatch.setattr(AppearanceEncoder, "embed_clips", None)  # every embedding is cached
    assert train("--stream", "appearance", name="second")[1]["fused"]["top1"] == 1


def test_an_archive_rejects_a_color_that_was_not_trained_on(train, extract, tmp_path):
    write_clips(tmp_path / "clips/train", range(10, 30), ["red", "blue"])
    extract(tmp_path / "clips")
    train("--stream", "appearance")
    write_archive(Run.open(tmp_path / "run"), tmp_path / "model.jolo")
    device = torch.device("cpu")
    with open_run_or_archive(tmp_path / "model.jolo") as run:
        networks = {"appearance": run.load_network("appearance")}
        predictor = Predictor(networks, device, run.load_fusion(), run.load_rejection())
    noise = np.random.default_rng(0).uniform(0.7, 1, (48, 64, 1))
    image = Image.fromarray((noise * (40, 200, 40)).astype(np.uint8))
    known = Shards(tmp_path / "shards").read("test/red/7", "frames")
    unknown = np.broadcast_to(image.resize(known.shape[1:3]), known.shape)
    encoder = AppearanceEncoder(run.model_config.recipe.appearance, device)
    embeddings = torch.from_numpy(encoder.embed_clips([known, unknown]))
    assert predictor.predict_open_set({"appearance": embeddings})[1].tolist() == [False, True]
    assert len(predictor.rejection.prototypes) == len(COLORS)


def test_the_embedding_of_a_single_clip_class_is_not_stored(train, extract, tmp_path):
    write_clips(tmp_path / "clips/train", range(10, 16), ["red", "blue"])
    (tmp_path / "clips/train/other").mkdir()
    source = write_clips(tmp_path / "new", [9], ["red"]) / "red/9.mp4"
    source.rename(tmp_path / "clips/train/other/9.mp4")
    extract(tmp_path / "clips")
    train("--stream", "appearance")
    rejection = Run.open(tmp_path / "run").load_rejection()
    assert rejection.prototypes is None and "appearance" in rejection.rules


def test_folds_partition_the_training_clips_and_find_a_wrong_label(train, extract, tmp_path):
    write_clips(tmp_path / "clips/train", range(8, 20), ["red", "blue"])
    (tmp_path / "clips/train/red/0.mp4").rename(tmp_path / "clips/train/blue/red.mp4")
    shards = extract(tmp_path / "clips")[1]
    output, metrics = train("--stream", "appearance", "--folds", 3)
    folds = [read_split(shards, format_fold_name("default", i, 3), 0) for i in range(3)]
    train_ids = read_split(shards, None, 0).train_ids
    assert sorted(i for fold in folds for i in fold.test_ids) == train_ids
    assert all(sorted(fold.train_ids + fold.test_ids) == train_ids for fold in folds)
    assert metrics["cross_validation"]["streams"]["fused"]["top1"] == 41 / 42
    assert "3-fold cross-validation on the training clips: 97.6% (87.7 to 99.6)" in output
    assert [row["clip"] for row in metrics["suspect_labels"]] == ["train/blue/red"]


def test_a_new_directory_is_scored_without_the_clips_that_were_trained_on(train, tmp_path):
    original_metrics = train("--stream", "appearance")[1]
    root = write_clips(tmp_path / "new", [9, 10], ["red", "blue"])
    (root / "blue/9.mp4").rename(root / "red/blue.mp4")
    shutil.copy(tmp_path / "clips/train/red/0.mp4", root / "red/seen.mp4")
    run_jolo("evaluate", tmp_path / "run", "--root", root)
    [directory] = (tmp_path / "run/evaluations").iterdir()
    metrics = json.loads((directory / "metrics.json").read_text())
    assert (metrics["fused"]["top1"], metrics["test_clips_trained_on"]) == (0.75, 1)
    assert (
        'alt="Frames of red/blue" src="data:image/jpeg' in (directory / "report.html").read_text()
    )
    assert json.loads((tmp_path / "run/metrics.json").read_text()) == original_metrics


def test_check_names_the_clips_that_will_have_no_person(tmp_path, inline_workers):
    root = write_clips(tmp_path / "clips", [0])
    assert "black/0  no person found" in (output := run_jolo("check", "--root", root).output)
    assert "red/0" not in output
    assert "black/0" in run_jolo("check", "--root", root, "--modality", "jfp", status=1).output


def test_changed_encoder_weights_are_refused(tiny_encoder):
    config = AppearanceConfig(str(tiny_encoder), revision="0123")
    with pytest.raises(JoloError, match="not the run's 0123"):
        AppearanceEncoder(config, torch.device("cpu")).resolve_config()


def test_xclip_embeds_each_view_of_each_clip_separately(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    sizes["num_hidden_layers"] = 2
    vision = sizes | {"mit_hidden_size": 8, "mit_intermediate_size": 8}
    config = transformers.XCLIPConfig(text_config=sizes, vision_config=vision, projection_dim=8)
    torch.manual_seed(0)
    model = transformers.XCLIPModel(config)
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_mean": [0, 0, 1], "image_std": [1, 2, 1]}'
    )
    clips = np.random.default_rng(0).integers(256, size=(2, 16, 224, 224, 3), dtype=np.uint8)
    config, device = AppearanceConfig(str(tmp_path), views=("frame", "person")), torch.device("cpu")
    embeddings = AppearanceEncoder(config, device, int8=False).embed_clips(clips)
    assert np.allclose(AppearanceEncoder(config, device).embed_clips(clips), embeddings, atol=0.1)
    pixels = torch.from_numpy((clips[1, 8:] / 255 - (0, 0, 1)) / (1, 2, 1)).permute(0, 3, 1, 2)
    expected = model.eval().vision_model(pixels.float()).pooler_output.mean(dim=0).detach()
    assert embeddings.shape == (2, 32) and np.allclose(embeddings[1, 16:], expected, atol=1e-4)

    weights = load_file(tmp_path / "model.safetensors")
    del weights["vision_model.post_layernorm.bias"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(JoloError, match=r"lacks the weight vision_model\.post_layernorm\.bias"):
        AppearanceEncoder(AppearanceConfig(str(tmp_path)), torch.device("cpu")).resolve_config()


def test_the_head_is_invariant_to_each_views_scale_and_offset():
    generator, labels = torch.Generator().manual_seed(0), torch.arange(30) % 3
    embeddings = torch.eye(3)[labels].repeat(1, 2) + torch.randn(30, 6, generator=generator)
    logits = []
    for inputs in (embeddings, embeddings * torch.tensor([50.0] * 3 + [0.1] * 3) + 4):
        weight, bias = fit_linear_head(
            inputs, labels, 3, AppearanceConfig(views=("frame", "person"))
        )
        logits.append(inputs @ weight.T + bias)
    assert (
        torch.allclose(*logits, atol=0.02) and (logits[0].argmax(1) == labels).float().mean() > 0.6
    )
