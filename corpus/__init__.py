"""Real models with seeded inputs, built on demand: `python -m corpus [NAME...]`."""

import os

# Once imported, ONNX Runtime would report to its maker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
