"""Standalone libraries beside ONNX Runtime: start-up, memory, size and latency."""
