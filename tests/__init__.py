import os

# Once imported, ONNX Runtime would report to its maker.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
