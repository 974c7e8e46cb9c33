"""Rounds tensors as integer hardware would, and returns floats. Gradients pass straight through."""

from collections.abc import Callable
from dataclasses import dataclass
from math import nan
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..planning.plan import Bounds
from ..planning.specs import InputSpec, Spec, WeightSpec
from .observers import Observer

FP8 = torch.float8_e4m3fn
TINY = 1e-12  # the least scale, so that a tensor of zeros divides safely
REDUCED_CODE = 64  # the largest for which two products with a byte add up within 16 bits


def limits(spec: Spec) -> tuple[float, float]:
    """The lowest and the highest code."""
    if spec.format == "fp8":
        return -448, 448
    if isinstance(spec, InputSpec) and (spec.asymmetric or not spec.signed):
        return 0, 2**spec.bits - 1
    if isinstance(spec, WeightSpec) and spec.is_reduced:
        return -REDUCED_CODE, REDUCED_CODE
    return -(2 ** (spec.bits - 1)), 2 ** (spec.bits - 1) - 1


def to_codes(steps: Tensor, spec: Spec, zero: Tensor | float = 0) -> Tensor:
    """The nearest code to each number of steps, less the zero point, as a float."""
    low, high = limits(spec)
    clipped = steps.clamp(low - zero, high - zero)  # type: ignore[arg-type]
    plain = clipped.detach()
    codes = plain.to(FP8).float() if spec.format == "fp8" else plain.round()
    if not clipped.requires_grad:
        return codes
    # What rounds to an end code was not clipped, so the largest weight of a channel learns too.
    inside = torch.where((steps - plain).abs() < 0.5, steps, plain)
    return codes + (inside - inside.detach())


def grid(spec: InputSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover a range."""
    top = limits(spec)[1]
    low, high = low.clamp(max=0), high.clamp(min=0)
    if spec.asymmetric and spec.format == "int":
        scale = ((high - low) / top).clamp(min=TINY)
        return scale, (-low / scale).round()
    peak = high.maximum(-low) if spec.signed or spec.format == "fp8" else high
    return (peak / top).clamp(min=TINY), torch.zeros_like(peak)


class Quantizer(nn.Module):
    """The scale is learned as a logarithm, so it stays positive and suits the model's own learning rate."""

    base: Tensor
    balance: Tensor | None  # for each input channel, what the input is divided by and the weight multiplied by

    def __init__(self, base: Tensor, learned: bool = True) -> None:
        super().__init__()
        self.register_buffer("base", base)
        self.register_buffer("balance", None)
        self.log_gain = nn.Parameter(torch.zeros_like(base)) if learned else None

    @property
    def scale(self) -> Tensor:
        return self.base.float() if self.log_gain is None else self.base.float() * self.log_gain.float().exp()

    def set_scale(self, scale: Tensor) -> None:
        self.base = scale.detach().to(self.base.device, torch.float32).reshape(self.base.shape).clone()
        if self.log_gain is not None:
            self.log_gain.data.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follows the model to another device, but not to half precision, where small scales would vanish."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


class ActivationQuantizer(Quantizer):
    zero: Tensor

    def __init__(self, spec: InputSpec, bounds: Bounds, device: torch.device) -> None:
        super().__init__(torch.tensor(nan, device=device), learned=spec.mode == "static")
        self.spec, self.bounds = spec, bounds
        self.register_buffer("zero", torch.zeros((), device=device))

    @property
    def is_ready(self) -> bool:
        """Whether it has what it needs from calibration."""
        if self.spec.mode == "static":
            return not self.base.isnan()
        return self.balance is None or not self.balance[0].isnan()

    @property
    def range(self) -> Bounds:
        """What a static quantizer can represent."""
        low, high = (float((code - self.zero) * self.scale.detach()) for code in limits(self.spec))
        return low, high

    def fit(self, observer: Observer) -> None:
        def quantize(values: Tensor, low: float, high: float) -> Tensor:
            scale, zero = grid(self.spec, torch.tensor(low), torch.tensor(high))
            return to_codes(values / scale, self.spec, zero) * scale

        scale, zero = grid(self.spec, *torch.tensor(observer.range(self.spec.observer, self.bounds, quantize)))
        self.set_scale(scale)
        self.zero = zero.to(self.zero.device)

    def forward(self, tensor: Tensor, channel_axis: int = -1) -> Tensor:
        if not tensor.numel():
            return tensor
        values, balance = tensor.float(), self.balance
        if balance is not None:
            balance = balance.reshape(-1, *[1] * (-1 - channel_axis))
            values = values * balance.reciprocal()
        if self.spec.mode == "static":
            scale, zero = self.scale, self.zero
        else:
            axes = (channel_axis,) if self.spec.granularity == "token" else ()
            scale, zero = grid(self.spec, values.detach().amin(axes, True), values.detach().amax(axes, True))
        values = to_codes(values / scale, self.spec, zero if zero.numel() > 1 else float(zero)) * scale
        return (values if balance is None else values * balance).to(tensor.dtype)

    def extra_repr(self) -> str:
        return str(self.spec)


@dataclass(frozen=True)
class Layout:
    """Sees a stored weight as a matrix with one row for each output channel."""

    shape: tuple[int, ...]
    summed_axes: tuple[int, ...]
    blocks: int = 1  # a grouped transposed convolution stacks its groups along a summed axis

    def rows(self, weight: Tensor) -> Tensor:
        moved = weight.reshape(self.blocked).permute(self.order)
        return moved.flatten(moved.dim() - len(self.summed_axes)).flatten(0, -2)

    def stored(self, rows: Tensor) -> Tensor:
        order = self.order
        moved = rows.reshape([self.blocked[axis] for axis in order])
        return moved.permute([order.index(axis) for axis in range(len(order))]).reshape(self.shape)

    @property
    def blocked(self) -> tuple[int, ...]:
        return self.blocks, self.shape[0] // self.blocks, *self.shape[1:]

    @property
    def order(self) -> list[int]:
        summed = [axis + 1 for axis in self.summed_axes]
        return [axis for axis in range(len(self.shape) + 1) if axis not in summed] + summed


class WeightQuantizer(Quantizer):
    """Codes and steps are matrices, as `layout.rows` gives them. Scales are (1, 1), (rows, 1) or (rows, groups)."""

    correction: Tensor | None  # moves the weight onto codes that were chosen for it

    def __init__(self, spec: WeightSpec, layout: Layout, weight: Tensor) -> None:
        rows, width = layout.rows(torch.empty(layout.shape, device="meta")).shape
        shape = (1, 1) if spec.granularity == "tensor" else (rows, -(-width // (spec.group_size or width)))
        super().__init__(torch.ones(shape, device=weight.device))
        self.spec, self.layout, self.width = spec, layout, width
        self.register_buffer("correction", None)
        self._kept: tuple[Any, Tensor] | None = None
        self.fit(weight)

    def fit(self, weight: Tensor) -> None:
        """Nearest rounding, with scales that just cover the weight."""
        rows = self.layout.rows(weight.detach()).float().abs()
        if self.balance is not None:
            rows = rows * self.balance.nan_to_num(1)
        size = min(self.spec.group_size or self.width, self.width)
        if self.width % size:
            rows = functional.pad(rows, (0, -self.width % size))
        peaks = rows.amax() if self.spec.granularity == "tensor" else rows.unflatten(1, (-1, size)).amax(2)
        self.set_scale((peaks / limits(self.spec)[1]).clamp(min=TINY))

    def set_scale(self, scale: Tensor) -> None:
        super().set_scale(scale)
        self.correction = self._kept = None

    def spread_scale(self) -> Tensor:
        """The scales in a shape that broadcasts over the rows."""
        scale = self.scale
        return scale.repeat_interleave(self.spec.group_size or 1, 1)[:, : self.width] if scale.shape[1] > 1 else scale

    def steps(self) -> Tensor:
        """What one code is worth."""
        return self.spread_scale() if self.balance is None else self.spread_scale() / self.balance

    def codes(self, weight: Tensor) -> Tensor:
        rows = self.layout.rows(weight).float()
        return to_codes((rows if self.correction is None else rows + self.correction) / self.steps(), self.spec)

    @torch.no_grad()
    def set_codes(self, weight: Tensor, codes: Tensor) -> None:
        """Use these codes instead of the nearest. The float weight stays as it is, and training goes on from here."""
        self.correction = self._kept = None
        if not torch.equal(self.codes(weight), codes := codes.to(weight.device, torch.float32)):
            self.correction = codes * self.steps() - self.layout.rows(weight).float()

    def forward(self, weight: Tensor) -> Tensor:
        if torch.is_grad_enabled() or weight.is_inference():
            self._kept = None
            return self._rounded(weight)
        # Inference reuses the result. A write through `.data` leaves `_version` alone, so samples are compared too.
        sample = weight.reshape(-1)[:: weight.numel() // 251 + 1]
        parts = (weight, *self.parameters(), *self.buffers())
        state = [(part.data_ptr(), part.is_inference() or part._version) for part in parts], sample.tolist()
        if self._kept is None or self._kept[0] != state:
            self._kept = state, self._rounded(weight)
        return self._kept[1]

    def _rounded(self, weight: Tensor) -> Tensor:
        return self.layout.stored(self.codes(weight) * self.steps()).to(weight.dtype).contiguous()

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        chosen = state.get(f"{prefix}correction")
        self.correction = None if chosen is None else torch.empty_like(chosen, device=self.base.device)
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        return str(self.spec)
