"""Building, reading and editing onnx-ir graphs. Nothing here imports Keras."""
