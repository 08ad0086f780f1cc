"""Annotate a video with supervision: python examples/supervision_annotators.py RUN IN OUT.mp4"""

import sys

import numpy as np
import supervision as sv

from models import OnlineRecognizer

run, input_path, output_path = sys.argv[1:]
recognizer = OnlineRecognizer(run, on_segment=print)
fps = sv.VideoInfo.from_video_path(input_path).fps
box_annotator = sv.BoxAnnotator(color_lookup=sv.ColorLookup.TRACK)
label_annotator = sv.LabelAnnotator(color_lookup=sv.ColorLookup.TRACK, smart_position=True)


def annotate_frame(image: np.ndarray, index: int) -> np.ndarray:
    tracks = recognizer.process_frame(image[..., ::-1], index / fps)  # supervision decodes to BGR
    detections = sv.Detections(
        xyxy=np.array([track.box for track in tracks]).reshape(-1, 4),
        tracker_id=np.array([track.track_id for track in tracks], int),
    )
    labels = [f"#{track.track_id} {track.label or ''}" for track in tracks]
    return label_annotator.annotate(box_annotator.annotate(image, detections), detections, labels)


sv.process_video(input_path, output_path, annotate_frame)
recognizer.finish()
