"""Features and logits of generated clips, as a release records them and the tests recompute them.

`python -m tests.reference tests/released/NAME/reference` records those of the checked-out commit.
"""

import json
import shutil
import sys
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from models.run import Run
from models.stream_names import STREAM_MODALITIES
from pipeline import Shards
from tests.helpers import (
    compute_texture,
    convert_to_rgb,
    create_grid,
    create_kinect_body,
    create_standing_poses,
    encode_video,
    format_ntu_skeleton,
    run_jolo,
    save_poses,
)

FRAME_COUNT = 8
MODALITIES = {"custom": ("jfp", "jap", "rgb"), "ntu60": ("jfp", "jap", "jdp", "rgb")}
BACKBONES = ("stgcn", "agcn", "stgcnpp", "stgcnpp-small", "ctrgcn")
# name: (dataset, backbone, recipe). The `paper` recipes cover the other samplers and normalizers.
RUNS = {
    **{f"ntu60-{name}": ("ntu60", name, "default") for name in BACKBONES},
    **{f"ntu60-{name}-paper": ("ntu60", name, "paper") for name in ("stgcn", "agcn", "stgcnpp")},
    "custom-stgcnpp-small": ("custom", "stgcnpp-small", "default"),
    "custom-agcn-paper": ("custom", "agcn", "paper"),
}


def generate_images(width, height, seed):
    """Color images of a texture that rotates about the center."""
    positions = create_grid(width, height) - complex(width, height) / 2
    for index in range(FRAME_COUNT):
        rotated = 0.6 * positions * np.exp(0.012j * index * (-1) ** seed)
        yield np.dstack(
            [convert_to_rgb(compute_texture(rotated, 3 * seed + k))[..., 0] for k in range(3)]
        )


def write_custom_clips(root):
    rows = ["video,label,split"]
    encodings = {"a.mp4": {}, "b.avi": {"codec": "mpeg4"}, "c.mp4": {"rotation": 90, "bt709": True}}
    for seed, (name, encoding) in enumerate(encodings.items()):
        options = {"qmin": "6", "qmax": "6"} if "codec" in encoding else {"crf": "22"}
        encode_video(root / name, generate_images(128, 96, seed), options=options, **encoding)
        persons = [
            create_standing_poses(FRAME_COUNT, x, 50, 0.85) for x in (22, 90)[: 1 + seed % 2]
        ]
        keypoints = np.concatenate(persons, axis=1)
        keypoints += np.random.default_rng(seed).normal(0, 0.7, keypoints.shape)
        keypoints[2, 0, 4] = np.nan
        save_poses((root / name).with_suffix(".npz"), keypoints)
        rows.append(f"{name},class{seed % 2},{'test' if seed == 2 else 'train'}")
    (root / "clips.csv").write_text("\n".join(rows) + "\n")


def write_ntu_clips(root):
    samples = ("S001C002P001R001A001", "S001C002P001R001A050", "S001C001P003R001A001")
    for seed, sample in enumerate(samples):
        encode_video(
            root / f"{sample}_rgb.avi", generate_images(256, 144, seed), options={"crf": "26"}
        )
        velocities = np.random.default_rng(seed).normal(0, 0.012, (1 + seed % 2, 25, 3))
        frames = [
            [
                (i, create_kinect_body(3 * index, i - 0.5) + index * v)
                for i, v in enumerate(velocities)
            ]
            for index in range(FRAME_COUNT)
        ]
        (root / f"{sample}.skeleton").write_text(format_ntu_skeleton(frames))
        (directory := root / "depth" / sample).mkdir(parents=True)
        rows, columns = np.mgrid[:424, :512] // 16
        for index in range(FRAME_COUNT):
            depth = (2800 + 40 * ((3 * rows + columns + index + seed) % 9)) * (columns != 12)
            Image.fromarray(depth.astype(np.uint16)).save(directory / f"MDepth-{index + 1:08}.png")


def extract_shards(directory, dataset, output_directory):
    options = [word for modality in MODALITIES[dataset] for word in ("--modality", modality)]
    options += ["--root", directory / "clips" / dataset, "--out", output_directory]
    options += ["--patch-scale", 1, "--patch-smoothing", 0, "--no-keep-mean-flow"]
    run_jolo("extract", "--dataset", dataset, "--crop-size", 32, "--device", "cpu", *options)
    return Shards(output_directory)


def create_seeded_weights(network):
    """Weights that depend only on each tensor's key and shape, not on PyTorch's initializers."""
    weights = {}
    for key, tensor in network.state_dict().items():
        rng = np.random.default_rng(zlib.crc32(key.encode()))
        values = rng.uniform(-1, 1, tensor.shape)
        if not tensor.is_floating_point() or key in ("body.mean", "body.deviation"):
            values = tensor.numpy()
        elif tensor.ndim > 1:
            values *= (4 / tensor[0].numel()) ** 0.5
        elif key.endswith(("bias", "running_mean")):
            values *= 0.002  # larger offsets would make the logits almost independent of the input
        else:
            values = 1 + 0.25 * values
        weights[key] = torch.as_tensor(values).to(tensor.dtype)
    return weights


def compute_logits(directory, run_name, scratch_directory):
    """(clips, classes) logits by stream, from the recorded run.json and the recorded shards."""
    run = replace(Run.open(directory / "runs" / run_name), directory=scratch_directory)
    shards, logits = Shards(directory / "shards" / RUNS[run_name][0]), {}
    for name in list_streams(run_name):
        stream = run.get_stream(name)
        run.save_weights(name, create_seeded_weights(stream.build_network()))
        inputs = [
            stream.prepare_input(
                shards.read(clip, STREAM_MODALITIES[name]), shards.entry(clip).frame_size
            )
            for clip in shards.ids
        ]
        logits[name] = run.load_network(name)(torch.from_numpy(np.stack(inputs))).numpy()
    return logits


def list_streams(run_name):
    """Every stream for the default backbone, and one skeleton and one patch stream otherwise."""
    dataset, backbone, _ = RUNS[run_name]
    if backbone != "stgcnpp-small":
        return ["joint", "jfp"]
    return [
        name
        for name in STREAM_MODALITIES
        if STREAM_MODALITIES[name] in ("skeleton", *MODALITIES[dataset])
    ]


def record_reference(directory, scratch_directory):
    write_custom_clips(directory / "clips/custom")
    write_ntu_clips(directory / "clips/ntu60")
    for dataset in MODALITIES:
        shards = extract_shards(directory, dataset, scratch_directory / dataset)
        ignored = shutil.ignore_patterns(".lock*", "*.csv")
        shutil.copytree(shards.directory, directory / "shards" / dataset, ignore=ignored)
    logits = {}
    for name, (dataset, backbone, base) in RUNS.items():
        recipe = {"base": base, "video": {"encoder": "resnet10t", "frames": 3, "hidden": 8}}
        if base == "paper":
            recipe |= {"skeleton": {"frames": 20}, "patches": {"frames": 8}}
        (recipe_path := scratch_directory / "recipe.yaml").write_text(json.dumps(recipe))
        run_directory = scratch_directory / name
        options = ["--backbone", backbone, "--recipe", recipe_path, "--stream", "joint"]
        options += ["--data", scratch_directory / dataset, "--out", run_directory]
        run_jolo("train", "--epochs", 0, *options)
        content = json.loads((run_directory / "run.json").read_text()) | {"data": dataset}
        (directory / "runs" / name).mkdir(parents=True)
        (directory / "runs" / name / "run.json").write_text(json.dumps(content) + "\n")
        for stream, values in compute_logits(directory, name, run_directory).items():
            logits[f"{name}/{stream}"] = values
    np.savez(directory / "logits.npz", **logits)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        record_reference(Path(sys.argv[1]), Path(scratch))
