"""Attention in ONNX's operators, spelled so that the runtime multiplies by the keys where they lie.

torch's own spelling copies all keys at each call, which in Whisper is a third of the time of a generated token.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnxscript import opset18 as op

_HIDDEN = float(np.finfo(np.float32).min)  # finite, so that a row that may look at nothing gives no NaN


def attention_in_onnx(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    *outer, rows, columns = range(len(key.shape))
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    if scale is None:
        query = op.Div(query, op.Sqrt(op.CastLike(op.Squeeze(op.Shape(query, start=-1)), query)))
    else:
        query = op.Mul(query, op.CastLike(scale, query))
    logits = op.MatMul(query, op.Transpose(key, perm=[*outer, columns, rows]))
    hidden = op.CastLike(_HIDDEN, logits)
    if is_causal:
        logits = op.Add(logits, op.Trilu(op.Expand(hidden, op.Shape(logits, start=-2)), 1))
    elif attn_mask is not None and attn_mask.dtype == ir.DataType.BOOL:
        logits = op.Add(logits, op.Where(attn_mask, op.CastLike(0.0, logits), hidden))
    elif attn_mask is not None:
        logits = op.Add(logits, op.Max(attn_mask, hidden))
    return op.MatMul(op.Softmax(logits, axis=-1), value)


def _for_each_head(shared: Any, heads: int) -> Any:
    group = heads // shared.shape[-3]
    return op.Gather(shared, op.Constant(value_ints=[head // group for head in range(heads)]), axis=-3)
