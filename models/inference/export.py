"""ONNX export of a run's streams, verified against PyTorch."""

import json
import logging
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from models.archive import open_run_or_archive
from models.inference.fused_graph import FusedGraph
from models.run import Run
from models.stream_names import STREAM_MODALITIES, parse_stream_name
from pipeline.config import SKELETON
from pipeline.errors import JoloError
from pipeline.utils.files import write_atomically

_TOLERANCE = 1e-3  # on probabilities


def _select_streams(run: Run, streams: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(map(parse_stream_name, streams))) or run.require_streams()
    if untrained := set(names) - set(run.streams):
        raise JoloError(f"{run.directory}: stream {min(untrained)} is not trained")
    return names


def _list_metadata(run: Run) -> dict[str, str]:
    run_json, fusion = run.to_json(), run.load_fusion()
    metadata = {key: run_json[key] for key in ("classes", "settings", "recipe")}
    metadata |= {"fusion": fusion.weights, "temperatures": fusion.temperatures}
    return {key: json.dumps(value) for key, value in metadata.items()}


def export_fused_graph(
    run_path: Path, output_path: Path, streams: Sequence[str] = ()
) -> tuple[str, float]:
    """Write one graph, by default of the streams that need only keypoints.

    Returns a description of its streams and inputs, and its maximum probability error.
    """
    with open_run_or_archive(run_path) as run:
        names, trained = _select_streams(run, streams), run.streams
        if not streams:
            names = [name for name in names if STREAM_MODALITIES[name] == SKELETON] or names
        graph, metadata = FusedGraph(run, names), _list_metadata(run)
    example, sample = graph.create_example(24, 3), graph.create_example(37, 1)
    variable_axes = [
        {0: f"{name}_frames", 1: f"{name}_persons"} if name in graph.clip_inputs else None
        for name in example
    ]
    metadata["streams"] = json.dumps(names)
    model = _convert_to_onnx(
        graph, list(example.values()), list(example), "probabilities", variable_axes
    )
    error = _verify_and_write(model, metadata, sample, graph(list(sample.values())), output_path)
    description = f"streams {', '.join(names)}; inputs {', '.join(example)}"
    if omitted := [name for name in trained if name not in names]:
        description += f"; without {', '.join(omitted)}, which --stream can select"
    return description, error


def export_streams(
    run_path: Path, output_directory: Path | None = None, streams: Sequence[str] = ()
) -> dict[Path, float]:
    """Write each stream's bare network. Returns each path with its maximum probability error."""
    run, max_errors = Run.open(run_path), {}
    for name in _select_streams(run, streams):
        network, shape = run.load_network(name), run.get_stream(name).input_shape
        sample = 1 + torch.rand(5, *shape, generator=torch.Generator().manual_seed(0))
        if len(shape) > 1 and name != "rgb":
            sample[0, 1:] = 0  # covers a clip whose second person is missing
        model = _convert_to_onnx(network, sample[:2], ["input"], "logits", {0: "batch"})
        path = (output_directory or run.directory / "onnx") / f"{name}.onnx"
        metadata = _list_metadata(run) | {"stream": name}
        max_errors[path] = _verify_and_write(
            model, metadata, {"input": sample}, network(sample), path
        )
    return max_errors


def _convert_to_onnx(
    module: nn.Module, example: Any, input_names: list[str], output_name: str, variable_axes: Any
) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # its Linux builds send usage data by default
    try:
        import onnxruntime  # noqa: F401
        import onnxscript  # noqa: F401
    except ImportError as error:
        raise JoloError(f"export needs the `onnx` extra ({error})") from error
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            module,
            (example,),
            input_names=input_names,
            output_names=[output_name],
            dynamic_shapes=(variable_axes,),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model = program.model_proto
    # Node metadata has stack traces with the exporting machine's paths.
    for node in model.graph.node:
        del node.metadata_props[:]
    return model


def _verify_and_write(
    model: Any,
    metadata: Mapping[str, str],
    inputs: Mapping[str, Tensor],
    expected: Tensor,
    path: Path,
) -> float:
    import onnxruntime

    for key, value in metadata.items():
        model.metadata_props.add(key=key, value=value)
    content = model.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    [output] = session.run(None, {name: values.numpy() for name, values in inputs.items()})
    actual = torch.from_numpy(output)
    if session.get_outputs()[0].name == "logits":
        actual, expected = actual.softmax(1), expected.softmax(1)
    if not (max_error := float((actual - expected).abs().max())) <= _TOLERANCE:
        raise JoloError(f"{path}: ONNX Runtime differs from PyTorch by {max_error:.2g}")
    write_atomically(path, content)
    return max_error
