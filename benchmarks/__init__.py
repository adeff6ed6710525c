"""Speed and accuracy on a GPU, beside ONNX Runtime. See README.md in this folder."""
