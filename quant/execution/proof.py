"""A few numbers of each result of the plain model, which the driver's own results are then held to."""

import math

import torch
from torch import Tensor

from analyzer.capture.inputs import tensors_in

Sketch = list[tuple[torch.Size, Tensor]]

_ELEMENTS = 2**12  # of each tensor
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 5e-3}  # an accelerator may add up in another order each time
_USUAL_TOLERANCE = 1e-4


def sketch(result: object) -> Sketch:
    return [(tensor.shape, _sample(tensor.detach())) for tensor in tensors_in(result)]


def agree(one: Sketch, other: Sketch) -> bool:
    if [shape for shape, _ in one] != [shape for shape, _ in other]:
        return False
    return all(_are_close(found, expected) for (_, found), (_, expected) in zip(one, other, strict=True))


def has_nan(item: object) -> bool:
    return any(each.is_floating_point() and each.numel() and each.amax().isnan() for each in tensors_in(item))


def _sample(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _ELEMENTS + 1
    while step > 1 and math.gcd(step, tensor.numel()) > 1:  # or some channels would never be met
        step += 1
    return tensor.flatten()[::step].to("cpu", copy=True)


def _are_close(found: Tensor, expected: Tensor) -> bool:
    if not (expected.is_floating_point() and expected.numel()):
        return torch.equal(found, expected)
    margin = _TOLERANCES.get(expected.dtype, _USUAL_TOLERANCE) * float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(found.float(), expected.float(), rtol=0, atol=margin, equal_nan=True)
