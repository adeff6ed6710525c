"""Speed and accuracy, beside ONNX Runtime and PyTorch. See README.md in this folder."""

import os

# Once imported, ONNX Runtime would report to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
