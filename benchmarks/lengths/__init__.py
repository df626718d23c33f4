"""Libraries with free lengths, and text generation, against ONNX Runtime."""
