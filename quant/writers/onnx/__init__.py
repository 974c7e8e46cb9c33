"""Export to ONNX, and the check of the exported file. The ONNX libraries load when they are needed."""

import os

from .export import export_onnx

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reads it when it is imported

__all__ = ["export_onnx"]
