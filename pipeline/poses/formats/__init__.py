"""The pose file formats. `reader.read_poses` reads any of them."""

# Suffix -> function (path, PoseReadOptions) -> PoseSequence, imported on first use.
POSE_FORMATS = {
    ".npz": "npz:read_npz_poses",
    ".json": "json_files:read_json_poses",
    ".skeleton": "ntu:read_ntu_skeleton",
    ".pkl": "annotations:read_annotation_poses",
    ".mat": "utd:read_utd_skeleton",
    ".npy": "landmarks:read_npy_poses",
    ".csv": "csv_files:read_csv_poses",
}
