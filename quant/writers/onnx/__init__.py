"""Export to ONNX, and the check of the exported file. The ONNX libraries load when they are needed."""

from .export import export_onnx

__all__ = ["export_onnx"]
