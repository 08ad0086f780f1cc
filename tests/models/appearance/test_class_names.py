import pytest
import torch
from torch.nn import functional

from models.appearance.class_names import embed_class_names
from models.hub import fetch_model
from models.recipes import AppearanceConfig
from models.training.fit_appearance import fit_linear_head


@pytest.fixture
def xclip(tmp_path):
    """A small X-CLIP of random weights, saved in `tmp_path` without a tokenizer."""
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1}
    sizes["num_hidden_layers"] = 1
    vision = sizes | {"mit_hidden_size": 8, "mit_intermediate_size": 8}
    config = transformers.XCLIPConfig(text_config=sizes, vision_config=vision, projection_dim=8)
    model = transformers.XCLIPModel(config).eval()
    model.save_pretrained(tmp_path)
    return model


def embed_names(directory, classes):
    return embed_class_names(str(directory), fetch_model(str(directory)), classes)


def test_names_are_split_into_words_and_mapped_through_the_visual_projection(xclip, tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    vocabulary = {"?": 0, "brush": 3, "hair": 4, "run": 5, "end": 49407}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("$A end", None, [("end", 49407)])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    first, second = (
        functional.normalize(
            xclip.text_projection(
                xclip.text_model(torch.tensor([[0] * 5 + ids + [0, 49407]])).pooler_output
            )
        )
        for ids in ([3, 4], [5])
    )
    expected = functional.normalize((first - second) @ xclip.visual_projection.weight)
    for name in ("brush_hair", "BrushHair"):
        actual = embed_names(tmp_path, [name, "run"])
        assert torch.allclose(actual, torch.cat([expected, -expected]), atol=1e-4)
    assert embed_names(tmp_path, ["run " * 200, "hair"]).isfinite().all()  # over 77 tokens


def test_a_missing_tokenizer_is_reported_and_training_can_continue(xclip, tmp_path, capsys):
    assert embed_names(tmp_path, ["run", "sit"]) is None
    assert "tokenizer.json: missing" in capsys.readouterr().err


def test_informative_names_raise_few_shot_accuracy_and_random_ones_do_not_lower_it():
    torch.manual_seed(0)
    means, random_directions = functional.normalize(torch.randn(2, 10, 100), dim=2)
    labels = torch.arange(2000) % 10
    embeddings = 3 * means[labels] + torch.randn(2000, 100)

    def compute_accuracy(directions):
        weight, bias = fit_linear_head(
            embeddings[:30], labels[:30], 10, AppearanceConfig(), directions
        )
        return ((embeddings[30:] @ weight.T + bias).argmax(1) == labels[30:]).float().mean()

    baseline = compute_accuracy(None)
    assert compute_accuracy(means) > baseline + 0.2
    assert compute_accuracy(random_directions) > baseline - 0.02
