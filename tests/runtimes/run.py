"""Run each file of a folder on its input in cases.json, and print the answers as JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

folder, answers = Path(sys.argv[1]), {}
for name, case in json.loads((folder / "cases.json").read_text()).items():
    session = onnxruntime.InferenceSession(str(folder / f"{name}.onnx"))
    x = np.array(case["data"], object if case["type"] == "string" else case["type"])
    (y,) = session.run(None, {session.get_inputs()[0].name: x.reshape(case["dims"])})
    answers[name] = {"dims": y.shape, "data": y.astype(float).ravel().tolist()}
print(json.dumps(answers))
