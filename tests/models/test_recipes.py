from dataclasses import replace

import pytest

from models.recipes import Recipe, apply_overrides
from models.training.builtin_recipes import RECIPES, read_recipe, select_default_backbone
from models.training.lightning_module import compute_learning_rate_factor
from pipeline import JoloError
from tests.models.transforms.helpers import NTU


def test_only_the_default_recipe_selects_a_smaller_backbone_for_small_datasets():
    assert select_default_backbone("default", 4999, 3) == "sagcn"
    assert select_default_backbone("default", 4999, 2) == "tcn"
    assert select_default_backbone("default", 5000, 2) == "stgcnpp"
    assert select_default_backbone("paper", 400, 2) == "agcn"


def test_a_yaml_file_overrides_single_values(tmp_path):
    (path := tmp_path / "r.yaml").write_text("base: paper\nschedule:\n  learning_rate: 1e-2\n")
    base_name, overrides = read_recipe(path)
    base = RECIPES[base_name]("stgcn", NTU)
    expected = replace(base, schedule=replace(base.schedule, learning_rate=0.01))
    assert apply_overrides(base, overrides, path) == expected
    factors = [compute_learning_rate_factor(base.schedule, step, 1) for step in (9, 10, 50)]
    assert factors == pytest.approx([1, 0.1, 0.01])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epoch": 3}, "epoch: unknown key"),
        ({"schedule": {"lr": 1}}, "schedule.lr: unknown key"),
        ({"schedule": {"batch_size": 0}}, "schedule.batch_size: .* got 0"),
        ({"fusion": "best"}, "fusion: input should be .* got 'best'"),
    ],
)
def test_an_invalid_override_reports_the_key(overrides, message):
    with pytest.raises(JoloError, match=message):
        apply_overrides(Recipe(), overrides, "r.yaml")
