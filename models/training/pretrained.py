"""Pretrained weights for `--init`: a JOLO run, or a pyskl or mmaction2 checkpoint."""

from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from models.recipes import Recipe
from models.run import Run
from models.stream_names import STREAM_MODALITIES
from models.streams import ModelConfig, StreamNetwork
from models.training.checkpoint_conversion import (
    ExternalModel,
    add_score_channel,
    convert_external_checkpoint,
)
from pipeline.config import SKELETON, FeatureConfig
from pipeline.errors import JoloError
from pipeline.poses.layouts import Layout
from pipeline.utils.digests import hash_file, hash_values

_LAYOUT_DEPENDENT_KEYS = ("graph", "graph_positions", "importance", "offset", "input_norm")


@dataclass(frozen=True)
class PretrainedWeights:
    backbone: str
    weights: dict[str, dict[str, Tensor]]  # by stream
    model_config: ModelConfig | None  # None for an external checkpoint, which stores none
    digest: str
    external: ExternalModel | None = None  # None for a run
    run: Run | None = None

    @property
    def person_count(self) -> int:
        if self.model_config:
            return self.model_config.persons
        assert self.external
        # A shared input norm implies no count. pyskl's action models are all trained on two.
        return max(self.external.norm_person_count, 1 if self.external.is_gesture_model else 2)

    def adapt_recipe(self, recipe: Recipe) -> Recipe:
        """Return `recipe` with a lower learning rate and the pretrained model's preprocessing."""
        learning_rate = recipe.schedule.learning_rate / 4
        recipe = replace(recipe, schedule=replace(recipe.schedule, learning_rate=learning_rate))
        if self.model_config is None:
            assert self.external
            skeleton = replace(recipe.skeleton, sampling="pyskl", pace=0, crop=0, views=1)
            if self.external.is_gesture_model:
                skeleton = replace(skeleton, normalisation="unit", frames=10)
            else:
                skeleton = replace(skeleton, normalisation="pyskl", frames=100)
            return replace(
                recipe,
                skeleton=skeleton,
                count_absent=self.person_count > 1,
                blocks=self.external.blocks,
                norm_per_person=self.external.norm_person_count > 1,
            )
        source = self.model_config.recipe
        inputs = {
            key: getattr(source, key)
            for key in ("video", "appearance", "blocks", "norm_per_person")
        }
        # Whether a horizontal flip preserves labels depends on the new classes.
        inputs["skeleton"] = replace(source.skeleton, mirror=recipe.skeleton.mirror)
        inputs["patches"] = replace(source.patches, mirror=recipe.patches.mirror)
        return replace(recipe, count_absent=source.count_absent, **inputs)

    def load_into(self, network: StreamNetwork, name: str, model_config: ModelConfig) -> str:
        """Load the compatible tensors; return a status that names the modules not loaded."""
        if name not in self.weights:
            return "from scratch, since --init has no such stream"
        source, state = self.model_config, network.state_dict()
        same_classes = source is None or source.classes == model_config.classes
        difference = self._describe_joint_difference(name, model_config.settings)
        compatible = {
            key: tensor
            for key, tensor in self.weights[name].items()
            if key in state
            and state[key].shape == tensor.shape
            and (same_classes or not key.startswith("body.head."))
            and (not difference or set(_LAYOUT_DEPENDENT_KEYS).isdisjoint(key.split(".")))
        }
        network.load_state_dict(compatible, strict=False)
        missing_keys = (key for key in state.keys() - compatible.keys() if state[key].ndim)
        modules = ", ".join(sorted({key.split(".")[1] for key in missing_keys}))
        status = f"from --init, with new weights in: {modules}" if modules else "from --init"
        return f"{status} ({difference})" if difference and modules else status

    def _describe_joint_difference(self, name: str, settings: FeatureConfig) -> str:
        """Name the pretrained stream's joints and the dataset's, or return "" if they are equal."""
        layout: Layout | None
        if self.model_config:
            source = self.model_config.settings
            layout, dimensions = source.layout, source.dimensions
            if STREAM_MODALITIES[name] != SKELETON:
                old, new = layout.anchor_layout, settings.layout.anchor_layout
                return "" if old == new else f"trained on {old.name}, not {new.name}"
        else:
            assert self.external
            layout = self.external.identify_layout(settings.layout)
            dimensions = self.external.dimensions
        if (layout, dimensions) == (settings.layout, settings.dimensions):
            return ""
        return (
            f"trained on {dimensions}D {layout.name if layout else 'joints of an unknown layout'}, "
            f"not {settings.dimensions}D {settings.layout.name}"
        )


def load_pretrained_weights(path: Path) -> PretrainedWeights:
    model_config, external, run = None, None, None
    if path.is_dir():
        run = Run.open(path)
        model_config, backbone = run.model_config, run.model_config.backbone
        weights = {name: run.load_weights(name) for name in run.require_streams()}
        digest = hash_values(run.hash_weights())
    elif path.is_file():
        backbone, state = convert_external_checkpoint(path)
        external = ExternalModel.from_state(state)
        state = add_score_channel(state) if external.in_channels == 2 else state
        state = {f"body.{key}": tensor for key, tensor in state.items()}
        weights = {
            name: state for name, modality in STREAM_MODALITIES.items() if modality == SKELETON
        }
        digest = hash_file(path)
    else:
        raise JoloError(f"{path}: no such run directory or checkpoint file for --init")
    return PretrainedWeights(backbone, weights, model_config, f"{digest:016x}", external, run)
