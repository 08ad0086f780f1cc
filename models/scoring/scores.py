"""Class probabilities of a set of clips, and their file format."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from pipeline.errors import JoloError
from pipeline.utils.files import write_atomically


@dataclass(frozen=True)
class Scores:
    ids: Sequence[str]
    labels: np.ndarray  # (clips,)
    probabilities: np.ndarray  # (clips, classes)

    @property
    def correct_mask(self) -> np.ndarray:
        return self.probabilities.argmax(axis=1) == self.labels


def concatenate_scores(parts: Sequence[Scores]) -> Scores:
    ids = [clip_id for part in parts for clip_id in part.ids]
    labels = np.concatenate([part.labels for part in parts])
    return Scores(ids, labels, np.concatenate([part.probabilities for part in parts]))


def save_scores(path: Path, scores: Scores) -> None:
    buffer = io.BytesIO()
    ids = np.array(scores.ids, str)
    np.savez(buffer, ids=ids, labels=scores.labels, probabilities=scores.probabilities)
    write_atomically(path, buffer.getbuffer())


def load_scores(path: Path) -> Scores:
    try:
        with path.open("rb") as archive, np.load(archive, allow_pickle=False) as file:
            return Scores(file["ids"].tolist(), file["labels"], file["probabilities"])
    except (ValueError, KeyError, EOFError, BadZipFile) as error:
        raise JoloError(f"{path}: corrupt ({error}). Restore it, or train again") from error
