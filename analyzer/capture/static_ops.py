"""Works out the TorchScript ops that an eager run would do in plain Python: those on sizes and settings."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..ir.graph import Value

UNKNOWN = object()

_SHAPE_QUERIES: dict[str, Callable[..., Any]] = {
    "aten::size": lambda shape, dim=None: list(shape) if dim is None else shape[dim],
    "aten::dim": len,
    "aten::numel": lambda shape: torch.Size(shape).numel(),
}
_CONTAINER_QUERIES: dict[str, Callable[[Any], Any]] = {
    "aten::len": len,
    "aten::list": list,
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: [list(pair) for pair in mapping.items()],
}


def fold(node: Any, schema: str, operands: list[Any], numbers: Mapping[Value, float]) -> Any:
    """The node's result, or UNKNOWN. The tracer holds a size as a tensor of one element, and so do we."""
    kind = node.kind()
    first = operands[0] if operands else None
    if isinstance(first, Value) and kind in _SHAPE_QUERIES:
        known = first.shape is not None and all(isinstance(dim, int) for dim in operands[1:])
        return _SHAPE_QUERIES[kind](first.shape, *operands[1:]) if known else UNKNOWN
    if kind == "prim::NumToTensor" and not isinstance(first, Value):
        return torch.tensor(first)
    if kind == "aten::dict" and not operands:
        return {}
    if kind in _CONTAINER_QUERIES and isinstance(first, list | dict) and len(operands) == 1:
        return _CONTAINER_QUERIES[kind](first)
    if (
        kind == "aten::__contains__"
        and isinstance(first, dict)
        and all(isinstance(k, str | int) for k in (*first, operands[1]))
    ):
        return operands[1] in first
    if kind in ("aten::__is__", "aten::__isnot__") and operands[1] is None:
        may_be_none = (
            isinstance(first, Value) and node.inputsAt(0).type().kind() == "OptionalType" and first.shape is None
        )
        return UNKNOWN if may_be_none else (first is None) == (kind == "aten::__is__")
    if any(_is_data(operand, numbers) for operand in operands) or node.outputsSize() != 1 or "->" not in schema:
        return UNKNOWN

    result_type = node.output().type()
    if result_type.kind() == "TensorType":
        if result_type.sizes() != [] or not any(isinstance(operand, Tensor) for operand in operands):
            return UNKNOWN
    elif "Tensor" in str(result_type) or "!)" in schema:
        return UNKNOWN
    try:
        result = _evaluate(schema, [_concrete(operand, numbers) for operand in operands])
    except (RuntimeError, AttributeError, IndexError, TypeError):
        return UNKNOWN  # the op is then kept as a node, which assumes nothing of its result
    return result if isinstance(result, Tensor | int | float | str | list) else UNKNOWN


def _is_data(operand: Any, numbers: Mapping[Value, float]) -> bool:
    if isinstance(operand, list):
        return any(_is_data(item, numbers) for item in operand)
    return operand not in numbers if isinstance(operand, Value) else isinstance(operand, dict)


def _concrete(operand: Any, numbers: Mapping[Value, float]) -> Any:
    if isinstance(operand, Value):
        return torch.tensor(numbers[operand], dtype=getattr(torch, operand.dtype or "float64"))
    if isinstance(operand, list):
        return [_concrete(item, numbers) for item in operand]
    return operand.clone() if isinstance(operand, Tensor) else operand


def _evaluate(schema: str, operands: list[Any]) -> Any:
    op, keywords = _overload(schema)
    positional = len(operands) - len(keywords)
    return op(*operands[:positional], **dict(zip(keywords, operands[positional:], strict=True)))


@cache
def _overload(schema: str) -> tuple[Any, list[str]]:
    parsed = torch._C.parse_schema(schema)
    namespace, name = parsed.name.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name), parsed.overload_name or "default")
    return op, [argument.name for argument in parsed.arguments if argument.kwarg_only]
