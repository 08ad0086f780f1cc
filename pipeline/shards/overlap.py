"""Detection of clips that share content, whatever their names."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable

from pipeline.shards.reader import Shards

Span = tuple[str, float, float]  # the key of a recording; start and end in seconds, 0 for its end
_TOLERANCE_SECONDS = 0.001
_NUMBER = r"\d[\d.]*(?:e[+-]\d+)?"


def remove_person_suffix(clip_id: str) -> str:
    """Remove the `#TRACK` or `#BOX` that follows the time range in the id of one person's clip."""
    return re.sub(r"(@[-+\d.e]+)#[-+\d.e_]+$", r"\1", clip_id)


def parse_id_span(clip_id: str) -> Span:
    """Identify a clip by its id, as shards and runs of format 1 must."""
    match = re.fullmatch(rf"(.+)@({_NUMBER})-({_NUMBER})?", remove_person_suffix(clip_id))
    name, start, end = match.groups("0") if match else (clip_id, "0", "0")
    return f"id:{name}", float(start), float(end)


def _list_format_1_spans(shards: Shards, clip_id: str) -> list[Span]:
    """Identify a clip by its id and its stored skeleton, which is all that format 1 records."""
    if shards.get_failure_reason(clip_id) is not None:
        return [parse_id_span(clip_id)]
    skeleton_key = f"skeleton:{shards.get_checksum(clip_id):08x}:{shards.shape(clip_id)}"
    return [parse_id_span(clip_id), (skeleton_key, 0, 0)]


def list_spans(shards: Shards, clip_id: str, include_format_1: bool = False) -> list[Span]:
    video, poses, start, end = shards.entry(clip_id).recording
    digests = {"video": video, "poses": 0 if poses in shards.template_pose_digests else poses}
    spans = [(f"{kind}:{digest:016x}", start, end) for kind, digest in digests.items() if digest]
    if include_format_1 or shards.has_format_1_clips:
        spans += _list_format_1_spans(shards, clip_id)
    return spans


def collect_spans(shards: Shards, clip_ids: Iterable[str]) -> set[Span]:
    return {span for clip_id in clip_ids for span in list_spans(shards, clip_id)}


def find_overlapping_ids(
    shards: Shards, clip_ids: Iterable[str], spans: Iterable[Span]
) -> set[str]:
    """Return those of `clip_ids` that share time on a recording with one of `spans`."""
    ranges = defaultdict(list)
    for key, start, end in spans:
        ranges[key].append((start, end or math.inf))
    has_format_1_spans = any(key.startswith(("id:", "skeleton:")) for key in ranges)
    return {
        clip_id
        for clip_id in (clip_ids if ranges else ())
        for key, start, end in list_spans(shards, clip_id, has_format_1_spans)
        for other_start, other_end in ranges.get(key, ())
        if min(end or math.inf, other_end) - max(start, other_start) > _TOLERANCE_SECONDS
    }
