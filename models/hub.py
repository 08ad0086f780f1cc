"""Pretrained models from the Hugging Face hub or from a directory."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import JoloError
from pipeline.utils.digests import hash_file, hash_values

_WEIGHTS_FILE_NAME = "model.safetensors"  # never a pickle, which could run code


@dataclass(frozen=True)
class ModelFiles:
    directory: Path
    revision: str  # the hub's commit, or a digest of a directory's weights and configuration


def fetch_model(name: str, revision: str | None = None) -> ModelFiles:
    """Return the files of `name`. A cached model is used without any network request."""
    if (directory := Path(name)).is_dir():
        digests = (hash_file(directory / file) for file in ("config.json", _WEIGHTS_FILE_NAME))
        files = ModelFiles(directory, f"{hash_values(*digests):016x}")
        if revision not in (None, files.revision):
            raise JoloError(f"{name}: has revision {files.revision}, not the run's {revision}")
        return files
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    def fetch_file(file_name: str) -> Path:
        cached_path = try_to_load_from_cache(name, file_name, revision=revision)
        is_cached = isinstance(cached_path, str)
        return Path(
            str(cached_path) if is_cached else hf_hub_download(name, file_name, revision=revision)
        )

    try:
        directory = fetch_file("config.json").parent
        revision = directory.name
        if b'"model_type"' in (directory / "config.json").read_bytes():  # a Transformers model
            fetch_file("preprocessor_config.json")
        fetch_file(_WEIGHTS_FILE_NAME)
    except Exception as error:  # the hub and its HTTP client raise unrelated types
        raise JoloError(
            f"{name}: not a directory, and cannot be downloaded ({str(error).splitlines()[0]}). "
            "For a node without network access, first run `fetch` with the same HF_HOME"
        ) from error
    return ModelFiles(directory, revision)


def load_transformers_model(class_name: str, directory: Path) -> Any:
    """Raise if the checkpoint lacks a weight, which Transformers would initialize at random."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, details = getattr(transformers, class_name).from_pretrained(
        directory, use_safetensors=True, output_loading_info=True
    )
    if keys := details["missing_keys"]:
        raise JoloError(
            f"{directory}: lacks {len(keys)} weights of {class_name}, such as {min(keys)}"
        )
    return model


@contextmanager
def report_loading_errors(name: str) -> Iterator[None]:
    try:
        yield
    except JoloError:
        raise
    except Exception as error:  # timm and Transformers raise unrelated types
        raise JoloError(f"{name}: cannot be loaded ({type(error).__name__}: {error})") from error
