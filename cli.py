"""The `jolo` command: options and output. Slow imports stay inside the commands."""

import io
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

# In a checkout, `python cli.py` uses what `make setup` built, with no need to activate it.
if __name__ == "__main__" and not all(map(find_spec, ("click", "pebble", "lightning"))):
    _environment = Path(__file__).resolve().with_name(".venv")
    if not (_environment / ".installed").exists() or Path(sys.prefix) == _environment:
        sys.exit("JOLO's packages are not installed. Run `make setup`")
    os.execv(_environment / "bin/python", [str(_environment / "bin/python"), *sys.argv])

import click

from pipeline.config import MODALITIES
from pipeline.datasets import DATASETS, load_dataset
from pipeline.datasets.options import DatasetOptions
from pipeline.errors import JoloError
from pipeline.poses.estimators import (
    DEFAULT_ESTIMATOR,
    ESTIMATORS,
    MAX_ESTIMATED_PERSONS,
    get_estimator,
)
from pipeline.utils import limits
from pipeline.utils.interrupts import retry_discarded_interrupts
from pipeline.utils.startup import freeze_imports, skip_teardown
from pipeline.utils.terminal import print_table

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)
Decorator = Callable[[Any], Any]


class ErrorReportingGroup(click.Group):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        retry_discarded_interrupts()
        uses_torch = {"train", "evaluate", "predict", "export"}.intersection(sys.argv[1:2])
        with skip_teardown() if uses_torch else nullcontext():
            return super().__call__(*arguments, **options)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except JoloError as error:
            raise click.ClickException(str(error)) from error
        except BrokenPipeError:
            raise
        except OSError as error:
            prefix = f"{error.filename}: " if error.filename else ""
            raise click.ClickException(f"{prefix}{error.strerror or error}") from error


def parse_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*[xX,]\s*([1-9]\d*)\s*", text)):
        raise ValueError(f"expected WIDTHxHEIGHT, as in 1280x720, got {text!r}")
    return int(match[1]), int(match[2])


def compose_decorators(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


# fmt: off
option = click.option
device_option = option("--device", type=click.Choice(["auto", "cpu", "cuda"]), default="auto")
workers_option = option("--workers", type=COUNT, help="Processes.  [default: one per core]")
modality_option = option("--modality", "modalities", type=click.Choice(list(MODALITIES)),
                         multiple=True, help="Repeatable.  [default: jfp; custom: and frames]")
estimator_option = option("--estimator", type=click.Choice(list(ESTIMATORS)),
                          help=f"Of poses, for videos without.  [default: {DEFAULT_ESTIMATOR}]")
pose_options = compose_decorators(
    option("--poses", type=PATH, help="Pose files, if they are not beside the videos."),
    option("--layout", help="Joint layout name or file, if the pose files are ambiguous."),
    option("--pose-size", type=parse_size, metavar="WxH",
           help="The frame size that pose coordinates refer to; 1x1 if normalized."),
)
dataset_options = compose_decorators(
    option("--dataset", type=click.Choice(list(DATASETS)), default="custom"),
    option("--root", type=PATH, help="The dataset's directory.  [default: data/DATASET]"),
    pose_options,
    estimator_option,
    option("--fps", type=click.FloatRange(0.1, 1000),
           help="Of image directories, and of poses without video.  [default: 30]"),
    option("--patch-size", type=click.FloatRange(*limits.PATCH_SIZE_RANGE), metavar="PX",
           help="[default: 32 at 1080p on NTU, else by --patch-scale]"),
    option("--patch-scale", type=click.FloatRange(0.1, 10), metavar="BONES",
           help="Patch size in mean bone lengths.  [default: custom and jhmdb 2, else 1]"),
    option("--patch-smoothing", type=click.FloatRange(0, 1), metavar="SECONDS",
           help="Of the patches' paths.  [default: custom and jhmdb 0.07, else 0]"),
    option("--keep-mean-flow/--no-keep-mean-flow", default=None,
           help="[default: kept for custom and jhmdb]"),
    option("--crop-size", type=click.IntRange(32, 512), metavar="PX",
           help="Of the stored person crops.  [default: 224; 112 on UTD-MHAD]"),
)
timeline_options = compose_decorators(
    option("--stride", type=float, metavar="SECONDS", help="[default: half the window]"),
    option("--threshold", type=click.FloatRange(0, 1), default=0.5,
           help="The score at which a segment starts."),
    option("--smooth/--no-smooth", default=True, help="Keep a label through low scores."),
)
training_options = compose_decorators(
    option("--data", type=PATH, help="Shards.  [default: the only dataset under shards/]"),
    option(
        "--backbone",
        help="stgcn, agcn, stgcnpp, stgcnpp-small, sagcn, ctrgcn or tcn.  [default: by the data]",
    ),
    option("--split", help="As in xsub, xview or xset.  [default: the dataset's first]"),
    option("--epochs", type=click.IntRange(min=0), help="[default: the recipe's]"),
    option("--seed", type=click.IntRange(0, 2**32 - 1), default=0),
    device_option,
)
# fmt: on


def _load_dataset(options: dict[str, Any]) -> Any:
    """Load the dataset, taking its options out of `options`."""
    name = options.pop("dataset")
    options["root"] = options["root"] or Path("data", name)
    values: Any = {field.name: options.pop(field.name, None) for field in fields(DatasetOptions)}
    dataset = load_dataset(name, DatasetOptions(**values))
    for note in dataset.notes:
        click.echo(note, err=True)
    return dataset


def _find_default_shard_directory() -> Path:
    directories = sorted({path.parent for path in Path("shards").glob("*/*.h5")})
    if len(directories) != 1:
        names = ", ".join(path.name for path in directories) or "no dataset"
        raise JoloError(f"shards/ holds {names}. Run `extract`, or choose one with --data")
    return directories[0]


def _print_metrics(metrics: dict[str, Any], run: Path) -> None:
    from models.evaluation.summary import print_metrics

    print_metrics(metrics)
    click.echo(f"Report: {run / 'report.html'}")


@click.group(
    cls=ErrorReportingGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
def main() -> None:
    """Recognise human actions from skeletons and video with JOLO-GCN."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # file names that are not UTF-8 have surrogates
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@dataset_options
@option("--out", "output_path", type=PATH, help="[default: shards/DATASET]")
@modality_option
@device_option
@option("--reader", type=click.Choice(["av", "decord"]), default="av")
@option("--flow", type=click.Choice(["fused", "opencv"]), default="fused")
@option("--nvdec", type=click.FloatRange(0, 1), default=0, is_flag=False, flag_value=1,
        metavar="[FRACTION]", help="Decode on the GPUs as well as on the cores.")  # fmt: skip
@workers_option
@option("--limit", type=COUNT, help="Only the first N clips.")
@option("--ray", "ray_address", metavar="ADDRESS", help="Run on a Ray cluster.")
@option("--part", metavar="I/N", default="0/1", help="One of N parts, as for a Slurm array.")
@option("--prune", is_flag=True, help="Delete the clips whose sources are missing.")
@option("--timeout", type=COUNT, default=120, help="Seconds without progress that fail a clip.")
def extract(output_path: Path | None, part: str, **options: Any) -> None:
    """Turn videos and poses into shards. A rerun does only what is left or has changed."""
    from pipeline.extraction.driver import extract_dataset
    from pipeline.extraction.local_executor import ExecutionOptions
    from pipeline.extraction.summary import MAX_FAILURE_RATE
    from pipeline.shards.partitions import Partition, read_stored_settings

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # flush shards, as on Ctrl-C
    output_path = output_path or Path("shards", options["dataset"])
    if stored := read_stored_settings(output_path):  # it keeps the defaults that it was made with
        for name in ("patch_scale", "patch_smoothing", "keep_mean_flow"):
            options[name] = getattr(stored, name) if options[name] is None else options[name]
    values = [options.pop(name) for name in ("device", "reader", "workers", "nvdec", "timeout")]
    execution_options = ExecutionOptions(*values)
    summary = extract_dataset(
        _load_dataset(options),
        output_path,
        options=execution_options,
        partition=Partition.parse(part),
        **options,
    )
    click.echo(f"{output_path}: {summary.describe(pruned=options['prune'])}")
    if not summary.is_acceptable:
        raise JoloError(f"over {MAX_FAILURE_RATE:.0%} of the clips failed")


@main.command()
@dataset_options
@modality_option
@workers_option
@option("--quick", is_flag=True, help="Do not decode frames, or sample pose estimation.")
def check(modalities: Sequence[str], workers: int | None, quick: bool, **options: Any) -> None:
    """Name every unusable clip, and count classes, splits and the disk space needed."""
    from pipeline.diagnostics.dataset_check import check_dataset, count_clips
    from pipeline.extraction.driver import resolve_modalities

    dataset = _load_dataset(options)
    modalities = resolve_modalities(dataset, modalities)
    result = check_dataset(dataset, modalities, decode=not quick, worker_count=workers)
    for title, counts in zip(("class", "split"), count_clips(dataset), strict=True):
        print_table([(title, "clips"), *counts.items(), ("", "")])
    pose_fraction = (
        f"{result.pose_frame_count / result.frame_count:.1%}" if result.frame_count else "n/a"
    )
    print_table([
        ("clips", len(dataset.clips)),
        ("layout", dataset.settings.layout.name),
        ("frames with a pose", pose_fraction),
        ("clips with no video", result.no_video_count),
        ("clips whose poses will be estimated", result.pose_estimation_count),
        ("clips with no person, so appearance only", len(result.no_person_ids)),
        ("disk space needed", f"{result.estimated_bytes / 1e6:,.1f} MB"),
        ("unusable clips", len(result.errors)),
    ])  # fmt: skip
    if result.no_person_ids:
        print_table([(clip_id, "no person found") for clip_id in sorted(result.no_person_ids)])
    if result.errors:
        print_table(sorted(result.errors.items()))
        raise SystemExit(1)


@main.command()
@click.argument("clip")
@dataset_options
@option(
    "--out", "output_path", type=PATH, default="show.png", help="An image (.png) or a video (.mp4)."
)
def show(clip: str, output_path: Path, **options: Any) -> None:
    """Draw skeletons, patch boxes and flow on CLIP: a video, or a clip's id in a dataset."""
    from pipeline.visualization.preview import open_dataset_clip, open_single_video, write_preview

    if options["root"] is None and Path(clip).exists():
        options.pop("dataset")
        options["root"] = Path(clip)
        write_preview(*open_single_video(DatasetOptions(**options)), output_path)
    else:
        write_preview(*open_dataset_clip(_load_dataset(options), clip), output_path)
    click.echo(output_path)


@main.command()
@click.argument("videos", type=PATH, nargs=-1, required=True)
@option(
    "--out",
    "output_path",
    type=PATH,
    help="A directory, or one .npz file.  [default: beside each video]",
)
@estimator_option
@workers_option
def pose(
    videos: Sequence[Path], output_path: Path | None, estimator: str | None, workers: int | None
) -> None:
    """Estimate poses for VIDEOS, or for all videos in directories."""
    from pipeline.extraction.pose_estimation import write_pose_files

    has_failed = False
    for path, result in write_pose_files(
        videos, output_path, estimator or DEFAULT_ESTIMATOR, workers
    ):
        has_failed |= isinstance(result, JoloError)
        click.echo(f"{path}: {result}", err=isinstance(result, JoloError))
    raise SystemExit(has_failed)


@main.command()
@training_options
@option(
    "--out",
    "output_path",
    type=PATH,
    help="The run directory.  [default: runs/ and the shards' name]",
)
@option("--stream", "streams", multiple=True, help="Repeatable: joint, bone, joint-motion, "
        "bone-motion, jfp, jap, jdp, rgb or appearance.  "
        "[default: joint, bone, jfp, appearance]")  # fmt: skip
@option("--recipe", default="default", help="default, paper, dual-stream or a YAML file.")
@option("--init", type=PATH, help="Start from a run, or a pyskl or mmaction2 checkpoint.")
@option("--encoder", help="Of the appearance stream: a hub name or a directory.")
@option("--folds", type=click.IntRange(min=2), help="Also cross-validate on the training clips.")
@option("--workers", type=click.IntRange(min=0), help="Threads that read large shards.")
def train(
    data: Path | None,
    output_path: Path | None,
    device: str,
    workers: int | None,
    folds: int | None,
    **options: Any,
) -> None:
    """Train one network per stream, then evaluate. A rerun resumes."""
    data = data or _find_default_shard_directory()
    output_path = output_path or Path("runs", Path(os.path.abspath(data)).name)
    with freeze_imports():
        from models.devices import is_first_rank
        from models.evaluation.evaluate import evaluate_run
        from models.experiments.cross_validation import cross_validate
        from models.training.train import TrainOptions, train_run

    train_options = TrainOptions(**options)
    run = train_run(data, output_path, train_options, device=device, worker_count=workers)
    if folds:
        cross_validate(run, train_options, folds, device, workers)
    if is_first_rank():
        _print_metrics(evaluate_run(output_path, device=device), output_path)
        needs_poses = run.model_config.settings.dimensions == 3
        source = "VIDEO --poses SKELETON" if needs_poses else "VIDEO --render labeled.mp4"
        program = shlex.join(["python", sys.argv[0]]) if sys.argv[0].endswith(".py") else "jolo"
        click.echo(f"Next: {program} predict {shlex.quote(str(output_path))} {source}")


@main.command()
@click.argument("run", type=PATH)
@option("--data", type=PATH, help="Shards, if they have moved since training.")
@option("--root", type=PATH, help="Score every clip of this labeled directory or CSV instead.")
@option("--window", type=float, metavar="SECONDS", help="Score timelines against --root's ranges.")
@timeline_options
@pose_options
@device_option
def evaluate(run: Path, data: Path | None, device: str, **options: Any) -> None:
    """Score and fuse RUN's streams on the test split; write metrics.json and report.html."""
    window = {name: options.pop(name) for name in ("window", "stride", "threshold", "smooth")}
    is_timeline = window["window"] is not None
    if (is_timeline or any(options.values())) and (data or not options["root"]):
        raise click.UsageError("--window and the pose options need --root, which excludes --data")
    if not is_timeline and window["stride"] is not None:
        raise click.UsageError("--stride needs --window")
    if is_timeline:
        from models.experiments.evaluate_timeline import evaluate_timelines, print_timeline_metrics

        print_timeline_metrics(evaluate_timelines(run, DatasetOptions(**options), device, **window))
    elif options["root"]:
        from models.experiments.evaluate_directory import evaluate_directory

        _print_metrics(*evaluate_directory(run, DatasetOptions(**options), device))
    else:
        with freeze_imports():
            from models.evaluation.evaluate import evaluate_run

        _print_metrics(evaluate_run(run, shard_directory=data, device=device), run)


@main.command()
@click.argument("run", type=PATH)
@click.argument("sources", nargs=-1, required=True)
@pose_options
@option("--depth", type=PATH, help="The depth frames, for a run with JDP on NTU.")
@option("--anchors", type=PATH, help="The 2D poses, for a run extracted from NTU with --poses.")
@option("--json", "as_json", is_flag=True, help="Print one line of JSON for each video.")
@option("--top", type=COUNT, default=5, help="Number of labels to print.")
@option("--window", type=float, metavar="SECONDS", help="Print a timeline, as CSV or JSON.")
@timeline_options
@option("--per-person", is_flag=True, help="A timeline for each person, not for the scene.")
@option("--render", type=PATH, metavar="OUT.mp4", help="Write the video with skeletons and labels.")
@option("--show", is_flag=True, help="Display a live source with skeletons and labels.")
@option("--max-persons", type=click.IntRange(1, limits.MAX_PERSONS_PER_FRAME),
        default=MAX_ESTIMATED_PERSONS, help="In a frame of a live source.")  # fmt: skip
@option("--stream", "streams", multiple=True, help="Repeatable.  [default: all]")
@device_option
def predict(run: Path, sources: Sequence[str], **options: Any) -> None:
    """Label SOURCES with a trained RUN or .jolo file.

    A source is a file, or one live source: a camera's index or device, a URL, or - for stdin.
    """
    from models.inference.dispatch import predict_sources

    raise SystemExit(not predict_sources(run, sources, **options))


@main.command()
@click.argument("run", type=PATH)
@option(
    "--out",
    "output_path",
    type=PATH,
    help="A directory, an .onnx or a .jolo file.  [default: RUN/onnx]",
)
@option("--stream", "streams", multiple=True, help="Repeatable.  [default: all; .onnx: skeletons]")
def export(run: Path, output_path: Path | None, streams: Sequence[str]) -> None:
    """Write RUN as one .jolo file, as one fused .onnx graph, or as a directory of ONNX networks."""
    with freeze_imports():
        from models.archive import ARCHIVE_SUFFIX, write_archive
        from models.run import Run

    if output_path and output_path.suffix == ARCHIVE_SUFFIX:
        if streams:
            raise click.UsageError(f"a {ARCHIVE_SUFFIX} file has every stream. Remove --stream")
        write_archive(Run.open(run), output_path)
        click.echo(output_path)
        return
    from models.inference.export import export_fused_graph, export_streams

    if output_path and output_path.suffix == ".onnx":
        description, difference = export_fused_graph(run, output_path, streams)
        click.echo(f"{output_path}: within {difference:.1e} of PyTorch; {description}")
        return
    for path, difference in export_streams(run, output_path, streams).items():
        click.echo(f"{path}: within {difference:.1e} of PyTorch")


@main.command()
@click.argument("table", type=click.Choice(["1", "2", "3", "4", "dual-stream"]))
@training_options
@option("--recipe", help="[default: the paper's]")
@option(
    "--out", "output_path", type=PATH, default="runs/papers", help="Where runs are kept and reused."
)
def reproduce(
    table: str, data: Path | None, output_path: Path, device: str, **options: Any
) -> None:
    """Run JOLO-GCN's Table 1, 2, 3 or 4, or the dual-stream paper's Table 1."""
    from models.devices import is_first_rank
    from models.experiments.published_results import TABLES
    from models.experiments.reproduce import reproduce_accuracy, reproduce_costs
    from models.training.train import TrainOptions

    if table == "4":
        click.echo("JOLO-GCN, Table 4. In brackets: as published, measured on a Tesla K80")
        print_table(reproduce_costs(device))
        return
    result_table = TABLES[table]
    train_options = TrainOptions(recipe=options.pop("recipe") or result_table.recipe, **options)
    rows = reproduce_accuracy(
        result_table, data or _find_default_shard_directory(), output_path, train_options, device
    )
    if is_first_rank():
        click.echo(f"{result_table.title}, with recipe {train_options.recipe}")
        print_table(rows)


@main.command()
@option("--out", "output_path", type=PATH, default="demo")
@device_option
def demo(output_path: Path, device: str) -> None:
    """Draw a synthetic video dataset, then extract, train and fuse on it."""
    from models.experiments.demo import run_demo

    metrics = run_demo(output_path, device)
    click.echo("\nAccuracy on synthetic data, with `joint` as the skeleton stream:")
    _print_metrics(metrics, output_path / "run")


@main.command()
@option("--encoder", "encoders", multiple=True, help="Repeatable: a hub name, or the timm name of "
        "a ResNet.  [default: those of the appearance and rgb streams]")  # fmt: skip
@option("--pose", "with_pose", is_flag=True, help="The pose estimator's too.")
@estimator_option
def fetch(encoders: Sequence[str], with_pose: bool, estimator: str | None) -> None:
    """Download pretrained weights now, for nodes that have no network."""
    from models.appearance.class_names import fetch_tokenizer
    from models.hub import fetch_model
    from models.recipes import AppearanceConfig, VideoInputConfig

    for name in encoders or (AppearanceConfig().encoder, VideoInputConfig().encoder):
        if "/" in name:
            fetch_tokenizer(name, fetch_model(name))
        else:
            from models.appearance.video_network import build_encoder

            build_encoder(name, pretrained=True)
        click.echo(f"{name} is in the Hugging Face cache")
    if with_pose:
        click.echo(
            f"Pose estimator {get_estimator(estimator or DEFAULT_ESTIMATOR).identity} is cached"
        )


@main.command()
def doctor() -> None:
    """Show what this machine can use, and check the flow kernel against the CPU solver."""
    from models.devices import resolve_torch_device, select_precision
    from pipeline.diagnostics.environment_check import SelfTestError, run_environment_checks

    results = dict(run_environment_checks())
    device = resolve_torch_device("auto")
    results["PyTorch"] = f"trains on {device.type} in {select_precision(device)}"
    statuses = {SelfTestError: "FAULT", str: "yes"}
    print_table(
        [(name, statuses.get(type(result), "no"), result) for name, result in results.items()]
    )
    raise SystemExit(SelfTestError in map(type, results.values()))


if __name__ == "__main__":
    main()
