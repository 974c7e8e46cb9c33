"""An integer convolution, to the bit.

Computing it on dequantized floats rounds a few outputs the other way. Each of those flips more in the next layer, and
by the end of a deep network the simulation has other noise than the runtime.
"""

import torch
from torch import Tensor

from ..execution.interceptor import Call


def integer_convolution(call: Call, input_scale: Tensor, weight_scale: Tensor, output_scale: Tensor) -> Tensor:
    """The call starts with the dequantized input and weight, and the bias. Sums of codes are exact in float32."""
    data, weight, bias, *settings = call.args
    input_scale, output_scale = input_scale.detach().to(data.device), output_scale.detach().to(data.device)
    weight_scale = weight_scale.detach().flatten().to(data.device)
    unit, spatial = input_scale * weight_scale, [1] * (weight.dim() - 2)
    with torch.autocast(data.device.type, enabled=False):
        codes = _rounded(data.float() / input_scale), _rounded(weight.float() / weight_scale.view(-1, 1, *spatial))
        sums = call.func(*codes, None, *settings, **call.kwargs)
    if bias is not None:
        sums = sums + _rounded(bias / unit).view(-1, *spatial)
    return (_rounded(sums * (unit / output_scale).view(-1, *spatial)) * output_scale).to(data.dtype)


def _rounded(tensor: Tensor) -> Tensor:
    return tensor.detach().round() + (tensor - tensor.detach()) if tensor.requires_grad else tensor.round()
