"""Converting a record to a plain ONNX graph that onnxruntime runs correctly."""
