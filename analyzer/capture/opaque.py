"""The user's declaration that something is one node."""

from dataclasses import dataclass
from math import inf
from typing import Any

from ..errors import QuantplanError
from ..ir.graph import Declaration

_KINDS = ("conv", "conv_transpose", "linear", "embedding", "rnn", "matmul")


@dataclass(frozen=True)
class Opaque:
    """Keeps `target` as one node, for one capture.

    `target` is a module class, a torch function such as `F.normalize`, or an op: `torch.ops.lib.name`
    or "lib::name". With a `kind` it is planned as such a layer, with its largest parameter as the
    weight. `output_range` is taken on trust.
    """

    target: Any
    kind: str | None = None
    output_range: tuple[float, float] = (-inf, inf)

    def __post_init__(self) -> None:
        if not (isinstance(self.target, str) or callable(self.target)):
            raise QuantplanError(f"{self.target!r} cannot be opaque. Give a module class, a torch function or an op.")
        if self.kind not in (None, *_KINDS):
            raise QuantplanError(f"Unknown kind {self.kind!r}. Use one of: {', '.join(_KINDS)}.")
        if not self.output_range[0] <= self.output_range[1]:
            raise QuantplanError(f"output_range {self.output_range} is empty. Give (low, high).")

    @property
    def name(self) -> str:
        """The `op` of its nodes."""
        return (self._op_name or getattr(self.target, "__name__", type(self.target).__name__)).removeprefix("aten::")

    @property
    def is_op(self) -> bool:
        """An op is one node already. Anything else has to be collapsed."""
        return self._op_name is not None

    @property
    def _op_name(self) -> str | None:
        op = getattr(self.target, "_opoverload", self.target)  # what @custom_op returns wraps one
        op = getattr(op, "overloadpacket", op)
        return op if isinstance(op, str) else getattr(op, "_qualified_op_name", None)

    @property
    def declaration(self) -> Declaration:
        return Declaration(self.kind, float(self.output_range[0]), float(self.output_range[1]))
