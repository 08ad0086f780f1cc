"""`extract` on a GPU node beside bare decoding, on the cores and on NVDEC."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.common import (
    PAPER_JFP_OPTIONS,
    THROW_CLIP,
    BenchmarkContext,
    decode_video,
    get_clip_files,
    link_clip_copies,
    measure_command,
    print_result,
)
from pipeline.utils.cuda import CudaDevice
from pipeline.utils.process_pool import count_usable_cores
from pipeline.video.nvdec import NvdecReader
from pipeline.video.probe import open_video_stream

H264_SAMPLE = "S001C001P001R001A001"
SMALL_CLIP_COUNT = 100  # a run of this many is subtracted, to give the rate without start-up
DECODING_SECONDS = 2
NVDEC_THREAD_COUNT = 14


def measure_rate(decode_clip: Callable[[], object]) -> float:
    decode_clip()
    start, clip_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < DECODING_SECONDS:
        decode_clip()
        clip_count += 1
    return clip_count / elapsed


def measure_nvdec_rate(path: Path) -> float:
    with open_video_stream(path, hwaccel=NvdecReader(CudaDevice(0)).create_hwaccel()) as first:
        decoder = first.codec_context
        decoder.thread_count = 1

        def decode_clip() -> None:
            with open_video_stream(path) as stream:
                for packet in stream.container.demux(stream):  # the last one drains the decoder
                    decoder.decode(packet)
            decoder.flush_buffers()

        return measure_rate(decode_clip)


def link_ntu_copies(data: Path, root: Path, clip_count: int) -> Path:
    root.mkdir()
    for index in range(clip_count):
        sample = f"S001C001P{index // 60 + 1:03}R001A{index % 60 + 1:03}"
        for source in (data / "ntu").glob(f"*/{H264_SAMPLE}*"):
            (root / source.name.replace(H264_SAMPLE, sample)).symlink_to(source)
    return root


def run_benchmark(context: BenchmarkContext) -> None:
    CudaDevice(0).use_blocking_sync()
    mpeg4_files, core_count = get_clip_files(context.data, THROW_CLIP), count_usable_cores()
    h264_video = next((context.data / "ntu").glob(f"*/{H264_SAMPLE}_rgb.avi"))
    for codec, video, clip_count, target, dataset in (
        ("MPEG-4", mpeg4_files[0], 1600, "130", ("--patch-size", 32)),
        ("H.264", h264_video, 1000, "75", ("--dataset", "ntu60")),
    ):
        with ProcessPoolExecutor(core_count, multiprocessing.get_context("spawn")) as pool:
            cpu_rate = sum(pool.map(measure_rate, [partial(decode_video, video)] * core_count))
        with ThreadPoolExecutor(NVDEC_THREAD_COUNT) as pool:
            nvdec_rate = sum(pool.map(measure_nvdec_rate, [video] * NVDEC_THREAD_COUNT))
        text = f"{cpu_rate:.1f} on {core_count} cores, {nvdec_rate:.1f} on NVDEC"
        print_result(f"{codec} clips/s, bare decoding", text)

        roots = {
            count: context.scratch / f"{codec}-{count}" for count in (SMALL_CLIP_COUNT, clip_count)
        }
        for count, root in roots.items():
            if codec == "H.264":
                link_ntu_copies(context.data, root, count)
            else:
                link_clip_copies(root, mpeg4_files, count)
        for name, fraction in (("cores", 0), ("cores and NVDEC", 1)):
            options = (*dataset, "--device", "cuda", "--nvdec", fraction)
            short, long = (
                measure_command(
                    "extract",
                    "--root",
                    root,
                    "--out",
                    f"{root}-{fraction}",
                    *PAPER_JFP_OPTIONS,
                    *options,
                )[0]
                for root in roots.values()
            )
            rate = (clip_count - SMALL_CLIP_COUNT) / (long - short)
            text = f"{rate:.1f}; {clip_count / long:.1f} for {clip_count:,} with start-up"
            print_result(f"  `extract` on the {name}", text, target if fraction else "")
