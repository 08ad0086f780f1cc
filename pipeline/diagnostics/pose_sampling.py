"""Pose estimation on a few frames of each clip, to predict which clips will have no person."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pipeline.datasets.types import Clip
from pipeline.errors import JoloError
from pipeline.features.alignment import get_frame_slice
from pipeline.features.frame_sampling import sample_segment_midpoints
from pipeline.poses.estimators import get_estimator
from pipeline.video.frame import Frame, VideoDecoder

_SAMPLE_COUNT = 24


def find_clips_without_person(
    video: VideoDecoder, clips: Sequence[Clip], estimator_name: str
) -> list[str]:
    """Decode the whole video once. Most clips need only their central sample estimated."""

    def has_person(frames: list[Frame]) -> bool:
        timestamps = np.arange(len(frames)) / 30
        sample = replace(video, timestamps=timestamps, read_frames=lambda: iter(frames))
        return not np.isnan(get_estimator(estimator_name).estimate_poses(sample).positions).all()

    ids_by_frame, last_indices = defaultdict(list), {}
    for clip in clips:
        with suppress(JoloError):  # the caller reports an invalid range
            frames = get_frame_slice(clip.time_range, video.timestamps)
            indices = sample_segment_midpoints(frames.stop - frames.start, _SAMPLE_COUNT)
            for index in (frames.start + np.unique(indices)).tolist():
                ids_by_frame[index].append(clip.id)
                last_indices[clip.id] = index
    samples, no_person_ids = defaultdict(list), []
    for index, frame in enumerate(video.read_frames()):
        frame.crop_gray(np.zeros((1, 2), np.int64), 1)  # loads lazy images
        for clip_id in ids_by_frame.get(index, ()):
            samples[clip_id].append(frame)
            if index == last_indices[clip_id]:
                sample = samples.pop(clip_id)
                if not (has_person([sample[len(sample) // 2]]) or has_person(sample)):
                    no_person_ids.append(clip_id)
    return no_person_ids
