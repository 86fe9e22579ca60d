"""Running graphs with onnxruntime: sessions, chains of them, and the evaluator."""

import os

# onnxruntime reads this when it is imported. qbisect makes no network call, nor lets it make one.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
