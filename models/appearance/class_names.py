"""Zero-shot classifier weights from the class names, for an encoder that has a text tower."""

import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from models.hub import ModelFiles, load_transformers_model, report_loading_errors
from pipeline.errors import JoloError

_PROMPT = "a photo of a person {}."
_WORD_SEPARATOR = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


def fetch_tokenizer(name: str, files: ModelFiles) -> Path | None:
    """Return the tokenizer's file, or None if the encoder has no text tower."""
    config = json.loads((files.directory / "config.json").read_bytes())
    if not str(config.get("model_type")).startswith("xclip"):
        return None
    if (path := files.directory / "tokenizer.json").exists():
        return path
    if Path(name).is_dir():
        raise JoloError(f"{path}: missing. Copy it from the encoder's hub page")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, path.name, revision=files.revision))
    except Exception as error:  # the hub and its HTTP client raise unrelated types
        raise JoloError(
            f"{name}: {path.name} cannot be downloaded ({type(error).__name__}). "
            "For a node without network access, first run `fetch` with the same HF_HOME"
        ) from error


@torch.no_grad()
def embed_class_names(name: str, files: ModelFiles, classes: Sequence[str]) -> Tensor | None:
    """Return (classes, features) unit directions in the space of one view's embedding.

    Return None if the encoder has no text tower or no tokenizer.
    """
    try:
        if not (path := fetch_tokenizer(name, files)):
            return None
    except JoloError as error:
        print(f"appearance: the class names are not used. {error}", file=sys.stderr)
        return None
    import transformers

    with report_loading_errors(name):
        model = load_transformers_model("XCLIPModel", files.directory)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    max_length, outputs = model.config.text_config.max_position_embeddings, []
    for class_name in classes:
        prompt = _PROMPT.format(_WORD_SEPARATOR.sub(" ", class_name).strip().lower())
        token_ids = tokenizer.encode(prompt, truncation=True, max_length=max_length)
        outputs.append(model.text_model(input_ids=torch.tensor([token_ids])).pooler_output)
    texts = functional.normalize(model.text_projection(torch.cat(outputs)))
    # Centering removes the prompt's common part. The visual projection is linear, so it folds in.
    return functional.normalize((texts - texts.mean(dim=0)) @ model.visual_projection.weight)
