"""Label keypoints without JOLO or PyTorch: python onnx_predict.py model.onnx keypoints.npy"""

import json
import sys

import numpy as np
import onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
keypoints = np.load(sys.argv[2])  # (frames, persons, joints, x y score), the main person first
[probabilities] = session.run(None, {"keypoints": keypoints.astype(np.float32)})
print(classes[probabilities.argmax()], probabilities.max())
