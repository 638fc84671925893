"""Rewriting a plain ONNX graph into a faster one that computes the same."""
