"""The LightningModule that trains one stream's network."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, distributed, nn
from torch.nn import functional
from torch.optim.swa_utils import update_bn

from models.data.loader import Batch, BatchLoader
from models.data.sampler import TrainingSampler
from models.recipes import OptimizationConfig
from models.scoring.predictor import Predictor
from models.scoring.scores import Scores, save_scores
from models.training.acceleration import release_graphs
from pipeline.errors import JoloError

# With fewer optimizer steps, batch norm statistics lag behind the weights and are recomputed.
_BATCH_NORM_UPDATE_THRESHOLD = 300


def compute_learning_rate_factor(
    schedule: OptimizationConfig, step: int, steps_per_epoch: int
) -> float:
    assert schedule.epochs
    step_count = schedule.epochs * steps_per_epoch
    warmup_factor = min((step + 1) / max(schedule.warmup * step_count, 1), 1)
    if schedule.steps is None:
        return warmup_factor * (1 + math.cos(math.pi * step / step_count)) / 2
    return warmup_factor * 0.1 ** sum(step >= epoch * steps_per_epoch for epoch in schedule.steps)


class _EpochBatches:
    """The current epoch's batches. Lightning iterates over it once per epoch."""

    def __init__(self, classifier: "StreamClassifier", batch_count: int) -> None:
        self._classifier, self._batch_count = classifier, batch_count

    def __len__(self) -> int:
        return self._batch_count

    def __iter__(self) -> Iterator[Batch]:
        return self._classifier.generate_epoch_batches()


class StreamClassifier(LightningModule):
    """Each of the sampler's batches is one micro-batch of one rank."""

    def __init__(
        self,
        network: nn.Module,
        schedule: OptimizationConfig,
        *,
        loader: BatchLoader,
        sampler: TrainingSampler,
        scores_path: Path,
    ) -> None:
        super().__init__()
        self.network, self._schedule = network, schedule
        self._loader, self._sampler, self._scores_path = loader, sampler, scores_path
        self.curves: list[dict[str, float]] = []

    @property
    def _steps_per_epoch(self) -> int:
        trainer = self.trainer
        return self._sampler.batch_count // (trainer.world_size * trainer.accumulate_grad_batches)

    def _get_epoch_seed(self) -> int:
        """A resumed run draws the same augmentation and dropout as an uninterrupted one."""
        entropy = np.random.SeedSequence([self._sampler.seed, len(self.curves), self.global_rank])
        return int(entropy.generate_state(1)[0])

    def generate_epoch_batches(self) -> Iterator[Batch]:
        batches = self._sampler.sample_epoch(len(self.curves))
        indices = batches[self.global_rank :: self.trainer.world_size].ravel()
        seed = self._get_epoch_seed() + 1  # differs from the global generator's
        yield from self._loader.generate_batches(indices, self._sampler.batch_size, seed)

    def train_dataloader(self) -> _EpochBatches:
        return _EpochBatches(self, self._sampler.batch_count // self.trainer.world_size)

    def configure_optimizers(self) -> Any:
        schedule, step_count = self._schedule, self._steps_per_epoch
        options: Any = {"lr": schedule.learning_rate, "weight_decay": schedule.weight_decay}
        optimizer: torch.optim.Optimizer
        if schedule.optimizer == "adamw":
            optimizer = torch.optim.AdamW(self.parameters(), fused=True, **options)
        else:
            optimizer = torch.optim.SGD(
                self.parameters(), momentum=0.9, nesterov=True, foreach=True, **options
            )
        scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: compute_learning_rate_factor(schedule, step, step_count)
        )
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def on_train_epoch_start(self) -> None:
        torch.manual_seed(self._get_epoch_seed())
        self._metric_sums = torch.zeros(2, device=self.device)

    def training_step(self, batch: Batch, batch_index: int) -> Tensor:
        inputs, labels = batch
        logits = self.network(inputs).float()
        smoothing = self._schedule.label_smoothing
        loss = functional.cross_entropy(logits, labels, label_smoothing=smoothing)
        accuracy = (logits.argmax(1) == labels).float().mean()
        self._metric_sums += torch.stack([loss.detach(), accuracy])
        return loss

    def on_train_epoch_end(self) -> None:
        means = self.trainer.strategy.reduce(self._metric_sums / self.trainer.num_training_batches)
        metrics = dict(zip(("loss", "train_top1"), means.tolist(), strict=True))
        if not math.isfinite(metrics["loss"]):
            raise JoloError(
                f"non-finite loss {metrics['loss']} in epoch {self.current_epoch + 1}. "
                "Lower schedule.learning_rate in a recipe"
            )
        if len(self._sampler.validation_indices) and self._should_validate():
            metrics["validation_top1"] = float(self._score_validation_clips().correct_mask.mean())
        self.curves.append(metrics)
        self.log_dict(metrics)

    def on_train_end(self) -> None:
        release_graphs(self.network)
        if self.global_step < _BATCH_NORM_UPDATE_THRESHOLD:
            with torch.compiler.set_stance("force_eager"):
                update_bn(self.train_dataloader(), self.network, self.device)

    def _should_validate(self) -> bool:
        """True in about 20 epochs, always including the last one before `holdout_end_epoch`."""
        remaining = self._sampler.holdout_end_epoch - 1 - self.current_epoch
        return remaining >= 0 and remaining % max(self._sampler.holdout_end_epoch // 20, 1) == 0

    def _score_validation_clips(self) -> Scores:
        """Partition the clips over the ranks without padding, so each is scored exactly once."""
        clips, indices = self._loader.dataset, self._sampler.validation_indices
        world_size = self.trainer.world_size
        probabilities = torch.zeros(len(indices), clips.class_count, device=self.device)
        rank_indices = indices[self.global_rank :: world_size]
        batches = self._loader.generate_batches(rank_indices, self._sampler.batch_size)
        predictor = Predictor({"": self.network.eval()}, self.device)
        with self.trainer.precision_plugin.forward_context():
            rank_probabilities = predictor.predict_batches("", batches, clips.class_count)
        self.network.train()
        probabilities[self.global_rank :: world_size] = torch.from_numpy(rank_probabilities)
        if world_size > 1:
            distributed.all_reduce(probabilities)
        ids = [clips.ids[index] for index in indices]
        scores = Scores(ids, clips.labels[indices], probabilities.cpu().numpy())
        if self.trainer.is_global_zero:
            save_scores(self._scores_path, scores)
        return scores

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["curves"] = self.curves

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.curves = checkpoint["curves"]
