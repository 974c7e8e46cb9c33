"""Opens up `scaled_dot_product_attention`, so that what is inside can be quantized."""

from collections.abc import Callable
from math import inf

import torch
from torch import Tensor
from torch.nn import functional

Quantize = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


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
        key, value = (each.repeat_interleave(query.shape[-3] // each.shape[-3], -3) for each in (key, value))
    left, right = scores(query, key.transpose(-2, -1))
    logits = left @ right * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(logits.shape[-2:], dtype=torch.bool, device=logits.device).tril()
    if attn_mask is None:
        shares = logits.softmax(-1)
    else:
        logits = logits.masked_fill(~attn_mask, -inf) if attn_mask.dtype == torch.bool else logits + attn_mask
        blind = logits.amax(-1, keepdim=True) == -inf  # a row that may look at nothing gives zeros
        shares = logits.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    left, right = context(functional.dropout(shares, dropout_p) if dropout_p else shares, value)
    return left @ right
