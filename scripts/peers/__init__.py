"""The parts of benchmark_peers.py."""

import os

# ONNX Runtime reports usage to its makers unless this is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
