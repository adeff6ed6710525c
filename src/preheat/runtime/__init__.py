"""Runs plans. It never imports the compiler, onnx or Triton."""
