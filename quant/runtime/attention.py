"""Opens up `scaled_dot_product_attention`, so that what is inside can be quantized, or written to an ONNX file."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

from ..execution.interceptor import Call

Quantize = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
QuantizeOne = Callable[[Tensor, int], Tensor]  # given the axis that is summed over

_OPERANDS = ("query", "key", "value")


def open_attention(
    scores: Quantize,
    context: Quantize,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention with the operands of each product passed through a function first."""
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    # ONNX Runtime folds the transpose and the scale into this product, and so reads the keys where they lie.
    left, right = scores(query, key.transpose(-2, -1))
    logits = left @ right * (query.shape[-1] ** -0.5 if scale is None else scale)
    sees_any = None
    if is_causal:
        logits = logits + logits.new_full(logits.shape[-2:], -inf).triu(1)
    elif attn_mask is not None:
        bias, sees_any = _as_bias(attn_mask, logits.dtype)
        logits = logits + bias
    shares = logits.softmax(-1)
    left, right = context(functional.dropout(shares, dropout_p) if dropout_p else shares, value)
    return left @ right if sees_any is None else left @ right * sees_any


def with_keys_and_values(call: Call, keys: QuantizeOne, values: QuantizeOne) -> Call:
    """The same call with these two passed through a function. It need not be opened for that."""
    given = dict(zip(_OPERANDS, call.args, strict=False)) | call.kwargs
    given |= {"key": keys(given["key"], -1), "value": values(given["value"], -2)}
    operands = [given.pop(name) for name in _OPERANDS]
    return Call(call.func, [*operands, *call.args[len(operands) :]], given)


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    group = heads // shared.shape[-3]
    return shared.index_select(-3, torch.arange(heads, device=shared.device) // group)


def _as_bias(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With a factor for each row's result: 0 if it may look at nothing, as in torch, and otherwise 1.

    Such a row gets no bias, or its softmax would be NaN. Only the mask is read, so layers in a file share this work.
    """
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -inf).to(dtype)
    is_blind = mask.amax(-1, keepdim=True) == -inf
    return mask.masked_fill(is_blind, 0), (~is_blind).to(dtype)
