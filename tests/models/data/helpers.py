import numpy as np


class FakeShards:
    """In-memory shards in which every joint of a clip not in `arrays` is at pixel (50, 50)."""

    directory, modalities = "shards", ("skeleton",)

    def __init__(self, entries, arrays=()):
        self._arrays = dict(arrays)
        self._entries = {entry.id: entry for entry in entries}
        self.ids = self.listed_ids = list(self._entries)

    def entry(self, clip_id):
        return self._entries[clip_id]

    def ids_with(self, modality):
        return self.ids

    has_format_1_clips, template_pose_digests = True, ()

    def list_superseded_ids(self):
        return set()

    def get_failure_reason(self, clip_id):
        return None

    def get_checksum(self, clip_id):
        return self.ids.index(clip_id)

    def shape(self, clip_id, modality="skeleton"):
        return self.read(clip_id, modality).shape

    def read(self, clip_id, modality):
        return self._arrays.get(clip_id, np.full((1, 1, 25, 3), 50, np.float32))
