"""Rounds tensors as integer hardware would, and returns floats. Gradients pass straight through."""

from collections.abc import Callable
from math import nan
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..formats.fp4 import LARGEST_FP4, nearest_fp4
from ..formats.fp8 import FP8, LARGEST_FP8
from ..formats.grid import TINY, Grid
from ..formats.layout import Layout
from ..formats.mxfp4 import mxfp4_input_scales
from ..formats.number_format import Scales, as_scale, format_of
from ..formats.nvfp4 import nvfp4_scales
from ..formats.tensor import QuantizedTensor
from ..plans.plan import Bounds
from ..plans.specs import WIDE_BITS, InputSpec, WeightSpec
from .observers import Observer

_LARGEST_FLOAT = {"fp8": LARGEST_FP8, "mxfp4": LARGEST_FP4, "nvfp4": LARGEST_FP4 * LARGEST_FP8}
_LEAST_POWER = -24  # of two, that float16 holds
WIDE_HEADROOM = 2  # 16 bits can spare one, for what calibration did not see


def limits(spec: InputSpec) -> tuple[float, float]:
    """The lowest and the highest multiple of the scale. For NVFP4, that is the scale of the whole tensor."""
    if spec.format != "int":
        return -_LARGEST_FLOAT[spec.format], _LARGEST_FLOAT[spec.format]
    if spec.asymmetric or not spec.signed:
        return 0, 2**spec.bits - 1
    return -(2 ** (spec.bits - 1)), 2 ** (spec.bits - 1) - 1


def to_codes(steps: Tensor, spec: InputSpec, zero: Tensor | float = 0) -> Tensor:
    """The nearest code to each number of steps, less the zero point, as a float."""
    if spec.format in ("nvfp4", "mxfp4"):
        clipped = steps.detach().clamp(-LARGEST_FP4, LARGEST_FP4)
        return _straight_through(nearest_fp4(clipped.clone()), steps, clipped)
    low, high = limits(spec)
    clipped = steps.detach().clamp(low - zero, high - zero)  # type: ignore[arg-type]
    return _straight_through(clipped.to(FP8).float() if spec.format == "fp8" else clipped.round(), steps, clipped)


def _straight_through(codes: Tensor, steps: Tensor, clipped: Tensor) -> Tensor:
    """What rounds to an end code was not clipped, so the largest value of a tensor learns too."""
    if not steps.requires_grad:
        return codes
    inside = torch.where((steps - clipped).abs() < 0.5, steps, clipped)
    return codes + (inside - inside.detach())


def grid(spec: InputSpec, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """The scale and zero point that cover a range."""
    top = limits(spec)[1]
    low, high = low.clamp(max=0), high.clamp(min=0)
    if spec.asymmetric and spec.format == "int":
        scale = ((high - low) / top).clamp(min=TINY)
        return scale, (-low / scale).round()
    peak = high.maximum(-low) if spec.signed or spec.format != "int" else high
    return (peak / top).clamp(min=TINY), torch.zeros_like(peak)


class Quantizer(nn.Module):
    """The scale is learned as a logarithm, so it stays positive and suits the model's own learning rate."""

    base: Tensor
    balance: Tensor | None  # for each input channel, what the input is divided by and the weight multiplied by
    log_gain: nn.Parameter | None

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("base", None)
        self.register_buffer("balance", None)
        self.register_parameter("log_gain", None)

    @property
    def scale(self) -> Tensor:
        return self.base if self.log_gain is None else self.base * self.log_gain.exp()

    def set_scale(self, scale: Tensor) -> None:
        self.base = scale.detach().to(self.base.device, torch.float32, copy=True)
        if self.log_gain is not None:
            self.log_gain.data.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Follows the model to another device, but not to half precision, where small scales would vanish."""
        return super()._apply(lambda tensor: tensor.to(fn(tensor).device), recurse)


class ActivationQuantizer(Quantizer):
    zero: Tensor

    def __init__(self, spec: InputSpec, bounds: Bounds, device: torch.device) -> None:
        super().__init__()
        self.spec, self.bounds = spec, bounds
        self.base = torch.tensor(nan, device=device)
        self.register_buffer("zero", torch.zeros((), device=device))
        if spec.mode == "static":
            self.log_gain = nn.Parameter(torch.zeros_like(self.base))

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

        if self.spec.bits == WIDE_BITS:
            ends = (WIDE_HEADROOM * torch.tensor([observer.low, observer.high])).clamp(*self.bounds)
        else:
            ends = torch.tensor(observer.range(self.spec.observer, self.bounds, quantize))
        scale, zero = grid(self.spec, *ends)
        if self.spec.format == "fp8":  # a power of two costs a float nothing, leaves room, and is exact in every type
            scale = scale.log2().ceil().clamp(min=_LEAST_POWER).exp2()
        self.set_scale(scale)
        self.zero = zero.to(self.zero.device)

    def forward(self, tensor: Tensor, channel_axis: int = -1) -> Tensor:
        if not tensor.numel():
            return tensor
        values, balance = tensor.float(), self.balance
        if balance is not None:
            balance = balance.to(tensor.device).reshape(-1, *[1] * (-1 - channel_axis))
            values = values * balance.reciprocal()
        if size := self.spec.group_size:
            rows = values.movedim(channel_axis, -1)
            groups = functional.pad(rows, (0, -rows.shape[-1] % size)).unflatten(-1, (-1, size))
            values = self._rounded(groups, -1, tensor.dtype).flatten(-2)[..., : rows.shape[-1]]
            values = values.movedim(-1, channel_axis)
        else:
            values = self._rounded(values, channel_axis, tensor.dtype)
        return (values if balance is None else values * balance).to(tensor.dtype)

    def _rounded(self, values: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
        """The numbers along `axis` share a scale, unless all do.

        Floats are divided in the model's type where compressed-tensors does so. Any other way is as good, but would
        round a few numbers differently.
        """
        scale, zero = self._grid(values.detach(), axis, dtype)
        steps = (values / scale).to(dtype).float() if self.spec.format == "fp8" else values / scale
        return to_codes(steps, self.spec, zero if zero.numel() > 1 else float(zero)) * scale

    def _grid(self, values: Tensor, axis: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.spec.format == "mxfp4":
            return mxfp4_input_scales(values.abs().amax(axis, True)), self.zero
        if self.spec.format == "nvfp4":
            wanted = (values.abs().amax(axis, True) / LARGEST_FP4).to(dtype).float()
            divisor = self.scale.to(values.device).reciprocal()
            return nvfp4_scales(wanted, divisor.detach()).float() / divisor, self.zero
        if self.spec.mode == "static":
            return self.scale.to(values.device), self.zero
        axes = () if self.spec.granularity == "tensor" else (axis,)
        scale, zero = grid(self.spec, values.amin(axes, True), values.amax(axes, True))
        return scale.clamp(min=2.0**_LEAST_POWER).to(dtype).float() if self.spec.format == "fp8" else scale, zero

    def extra_repr(self) -> str:
        return str(self.spec)


class WeightQuantizer(Quantizer):
    """Rounds a float weight at each call, so that the weight can be trained. It is empty until it adopts a tensor."""

    # Added to the weight if other codes than the nearest were chosen. It leads to the middle of each, so that a small
    # step of training changes none.
    correction: Tensor | None

    def __init__(self, spec: WeightSpec, layout: Layout) -> None:
        super().__init__()
        self.spec, self.layout = spec, layout
        self.register_buffer("correction", None)
        self._fixed: list[str] = []  # the names of those scales that do not learn, each a buffer

    @torch.no_grad()
    def adopt(self, tensor: QuantizedTensor, weight: Tensor) -> None:
        """From now on the weight gives these codes. It stays as it is, and training goes on from there."""
        tensor = tensor.to(weight.device)
        fixed = dict(tensor.scales)
        if tensor.format.has_free_scale:
            self.base = fixed.pop("scale").float().clone()
            if self.log_gain is None:
                self.log_gain = nn.Parameter(torch.zeros_like(self.base))
            self.log_gain.zero_()
        for name, scale in fixed.items():
            self.register_buffer(f"fixed_{name}", scale)
        self._fixed, self.balance, self.correction = list(fixed), tensor.balance, None

        rows, spread, codes = self.layout.rows(weight).float(), self._spread(weight.device), tensor.codes.float()
        if not self._codes(rows, spread).equal(codes):
            exact = spread.values(codes) - rows
            self.correction = exact.bfloat16()  # it saves memory, and nearly always leads to the same codes
            if not self._codes(rows, spread).equal(codes):
                self.correction = exact

    @property
    def scales(self) -> Scales:
        scales = {name: self.get_buffer(f"fixed_{name}") for name in self._fixed}
        if self.log_gain is not None:
            scales["scale"] = as_scale(self.scale.detach(), self.spec.scale_type)
        return scales

    @torch.no_grad()
    def tensor(self, weight: Tensor) -> QuantizedTensor:
        codes = self._codes(self.layout.rows(weight).float(), self._spread(weight.device))
        return QuantizedTensor(
            self.spec, self.layout, codes.to(format_of(self.spec).code_type), self.scales, self.balance
        )

    def forward(self, weight: Tensor) -> Tensor:
        spread = self._spread(weight.device)
        values = spread.values(self._codes(self.layout.rows(weight).float(), spread))
        return self.layout.stored(values).to(weight.dtype).contiguous()

    def _spread(self, device: torch.device) -> Grid:
        stored = format_of(self.spec).grid(self.scales)
        if self.log_gain is not None and torch.is_grad_enabled():
            learned = self.scale
            stored = Grid(stored.scale + (learned - learned.detach()), stored.zero, stored.minimum)
        spread = stored.spread(self.spec.group_size, self.layout.width, self.balance)
        return spread.map(lambda each: each.to(device))  # a replica's weight is on another device

    def _codes(self, rows: Tensor, spread: Grid) -> Tensor:
        number_format = format_of(self.spec)
        steps = spread.steps(rows if self.correction is None else rows + self.correction.to(rows.device))
        if not steps.requires_grad:
            return number_format.nearest(steps)
        codes = number_format.nearest(steps.detach().clone())
        return _straight_through(codes, steps, steps.detach().clamp(*number_format.ends()))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        for name in ("correction", "balance"):
            given = state.get(f"{prefix}{name}")
            setattr(self, name, None if given is None else torch.empty_like(given, device=self.device))
        super()._load_from_state_dict(state, prefix, *rest)

    @property
    def device(self) -> torch.device:
        return next(iter(self.scales.values())).device

    def extra_repr(self) -> str:
        return str(self.spec)
