"""What an op's ATen schema says: its operands' names, and which of them it views or writes."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from ..ir import ops

# These say where and how a result is stored. The result's Value has what matters.
_STORAGE_OPTIONS = ops.names("dtype layout device pin_memory memory_format generator non_blocking")


@dataclass(frozen=True, slots=True)
class Signature:
    op: str
    names: tuple[str, ...]
    defaults: dict[str, Any]
    unread: tuple[str, ...] = ()
    written: tuple[str, ...] = ()
    viewed: str | None = None
    extra: tuple[tuple[str, Any], ...] = ()  # what another spelling of the op passes as an operand


@cache
def signature(schema: str) -> Signature:
    parsed = torch._C.parse_schema(schema)
    name = parsed.name.removeprefix("aten::")
    arguments = parsed.arguments
    names = tuple(argument.name for argument in arguments)
    written = tuple(a.name for a in arguments if a.alias_info and a.alias_info.is_write)
    if name.startswith("__"):  # __and__, __iand__
        name = name.strip("_").removeprefix("i" if written else "")
    elif written:
        name = name.removesuffix("_")
    viewed = next((a.name for a in arguments if a.alias_info and not a.alias_info.is_write), None)
    if name in ops.UNDECLARED_VIEWS and not written:
        viewed = "tensors" if "tensors" in names else names[0]
    outs = tuple(a.name for a in arguments if a.name in written and a.kwarg_only)
    unread = (*(n for n in names if n in _STORAGE_OPTIONS or n == ops.SHAPE_ONLY.get(name)), *outs)
    return Signature(
        op=ops.SPELLINGS.get(f"{name}.{parsed.overload_name}") or ops.SPELLINGS.get(name, name),
        names=names,
        defaults={a.name: a.default_value if a.has_default_value() else None for a in arguments},
        unread=unread,
        written=written,
        viewed=viewed,
        extra=(("transposed", True),) if name.startswith("conv_transpose") else (),
    )
