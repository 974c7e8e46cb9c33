"""Marker ops. Both front ends record them like any other op, which puts what we see into their records."""

import torch

from ..ir import ops

MARKERS = torch.ops.quantplan

_LIBRARY = torch.library.Library("quantplan", "FRAGMENT")
for _schema in (
    "escape(Tensor self, str how)",
    "in_fork(Tensor self, int fork)",
    "same_memory(Tensor self, Tensor other)",
):
    _LIBRARY.impl(_LIBRARY.define(f"{_schema} -> Tensor"), lambda *_: torch.empty(()), "CompositeExplicitAutograd")
_LIBRARY.define("opaque(Tensor[] inputs, Tensor[] results, int tag) -> Tensor[]")
_LIBRARY.impl("opaque", lambda inputs, results, tag: [t.clone() for t in results], "CompositeExplicitAutograd")
for _name in ops.CELLS:  # the tracer takes torch's own apart, but not these twins
    _cell = getattr(torch.ops.aten, _name).default
    _LIBRARY.define(str(_cell._schema).removeprefix("aten::"))
    _LIBRARY.impl(_name, _cell, "CompositeExplicitAutograd")
