"""Training of the appearance stream: logistic regression on frozen embeddings."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from models.appearance.class_names import embed_class_names
from models.appearance.embedding_cache import load_or_compute_embeddings
from models.appearance.encoder import AppearanceEncoder
from models.data.loader import ClipDataset
from models.data.splits import Split
from models.recipes import AppearanceConfig
from models.run import Run
from models.scoring.rejection import compute_prototypes, compute_similarities
from models.scoring.scores import Scores, save_scores
from models.stream_names import APPEARANCE
from pipeline.shards.reader import Shards
from pipeline.utils.files import write_atomically

_MAX_ITERATION_COUNT = 200
_NAME_PENALTY_FACTOR = 2  # of the class names' coefficient, relative to a weight's penalty


def fit_linear_head(
    embeddings: Tensor,
    labels: Tensor,
    class_count: int,
    config: AppearanceConfig,
    name_directions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the (classes, features) weight and the bias, which include the normalization.

    The views are centered and scaled to equal variances that sum to 1, so that `config.penalty`
    has the same meaning for every encoder. The weight includes the (classes, features of one view)
    `name_directions` times one fitted coefficient, which stays near 0 unless they explain `labels`.
    """
    mean, view_count = embeddings.mean(dim=0), len(config.views)
    variances = embeddings.var(dim=0, correction=0).view(view_count, -1).sum(dim=1)
    scales = (view_count * variances + 1e-12).rsqrt().repeat_interleave(len(mean) // view_count)
    inputs = (embeddings - mean) * scales
    weight = inputs.new_zeros(class_count, len(mean), requires_grad=True)
    bias = inputs.new_zeros(class_count, requires_grad=True)
    coefficient = inputs.new_zeros((), requires_grad=True)
    prior = torch.zeros_like(weight)
    if name_directions is not None:
        prior = name_directions.to(inputs).repeat(1, view_count) / view_count**0.5
    optimizer = torch.optim.LBFGS(
        [weight, bias, coefficient],
        max_iter=_MAX_ITERATION_COUNT,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = inputs @ (weight + coefficient * prior).T + bias
        norm = weight.square().sum() + bias.square().sum() + _NAME_PENALTY_FACTOR * coefficient**2
        loss = functional.cross_entropy(logits, labels, reduction="sum") + config.penalty / 2 * norm
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    scaled_weight = (weight + coefficient * prior).detach() * scales
    return scaled_weight, bias.detach() - scaled_weight @ mean


def fit_appearance(run: Run, shards: Shards, split: Split, device: torch.device) -> None:
    """Score the validation clips with a head that has not seen them, then fit the final head."""
    stream, config = run.get_stream(APPEARANCE), run.model_config.recipe.appearance
    ids = list(dict.fromkeys([*split.train_ids, *split.validation_ids]))
    clips, directory = ClipDataset(shards, stream, ids), run.get_stream_directory(APPEARANCE)
    encoder = AppearanceEncoder(config, device)
    embeddings = load_or_compute_embeddings(shards, clips.ids, encoder)
    directions = embed_class_names(config.encoder, encoder.files, run.model_config.classes)
    inputs, labels = (torch.from_numpy(array).to(device) for array in (embeddings, clips.labels))
    is_train, is_validation = (
        torch.from_numpy(np.isin(clips.ids, i)) for i in (split.train_ids, split.validation_ids)
    )

    def fit_head(mask: Tensor) -> tuple[Tensor, Tensor]:
        return fit_linear_head(inputs[mask], labels[mask], clips.class_count, config, directions)

    def fit_prototypes(mask: Tensor) -> np.ndarray:
        return compute_prototypes(embeddings[mask.numpy()], clips.labels[mask.numpy()])

    arrays = {}
    (directory / "validation.npz").unlink(missing_ok=True)
    if is_validation.any() and (mask := is_train & ~is_validation).any():
        weight, bias = fit_head(mask)
        probabilities = (inputs[is_validation] @ weight.T + bias).softmax(dim=1).cpu().numpy()
        validation_ids = np.array(clips.ids)[is_validation.numpy()].tolist()
        scores = Scores(validation_ids, clips.labels[is_validation.numpy()], probabilities)
        save_scores(directory / "validation.npz", scores)
        # The prototype of a class with one clip would put that clip's embedding into an archive.
        if 1 not in labels[is_train].bincount():
            arrays["prototypes"] = fit_prototypes(is_train)
            arrays["validation_similarities"] = compute_similarities(
                embeddings[is_validation.numpy()], fit_prototypes(mask)
            )
    run.save_prototypes(arrays)
    weight, bias = fit_head(is_train)
    write_atomically(directory / "curves.json", "[]")
    run.save_weights(APPEARANCE, {"body.weight": weight, "body.bias": bias})
