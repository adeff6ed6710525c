"""ONNX Runtime's Python interface. `preheat` itself exports the public names."""
