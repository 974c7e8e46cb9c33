"""What an ONNX file can hold, and what ONNX Runtime runs on integer kernels."""

from ..planning.specs import InputSpec, WeightSpec


def refusal(weight: WeightSpec | None, *inputs: InputSpec | None) -> str | None:
    """Why these settings cannot be exported, if they cannot."""
    if weight and weight.number_type not in ("int4", "int8"):
        return f"{weight.number_type} weights"
    return next((f"{spec.number_type} inputs" for spec in inputs if spec and spec.number_type != "int8"), None)


def has_integer_kernel(kind: str, weight: WeightSpec | None, given: InputSpec | None) -> bool:
    if weight is None or refusal(weight, given):
        return False
    if kind == "embedding":
        return True
    if given is None or weight.granularity == "group":
        return False
    return kind == "linear" or (kind == "conv" and given.mode == "static")
