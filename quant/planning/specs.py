"""How one tensor is quantized."""

import math
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

Action = Literal["quantize", "skip"]
Kind = Literal["conv", "conv_transpose", "linear", "embedding", "rnn", "experts"]
Target = Literal["any", "onnxruntime"]

DEFAULT_GROUP_SIZE = 128
SCALE_BYTES = 4


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Spec(Schema):
    model_config = ConfigDict(frozen=True)

    bits: Annotated[int, Field(strict=True)] = 8
    format: Literal["int", "fp8"] = "int"  # fp8 is E4M3

    @model_validator(mode="after")
    def _bits_are_possible(self) -> "Spec":
        if not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits}. To keep a layer in float, skip it")
        if self.format == "fp8" and self.bits != 8:
            raise ValueError(f"fp8 has 8 bits, not {self.bits}. For fewer bits, set `format: int`")
        return self

    @property
    def number_type(self) -> str:
        return "fp8" if self.format == "fp8" else f"int{self.bits}"


class WeightSpec(Spec):
    """Symmetric, with one scale per tensor, per output channel, or per group of a channel's weights."""

    granularity: Literal["tensor", "channel", "group"] = "channel"
    group_size: Annotated[int, Field(strict=True, gt=0)] | None = None
    rounding: Literal["nearest", "gptq"] = "nearest"
    reduce_range: bool = False  # int8 codes stay within ±64, as the fastest x86 kernels need without VNNI

    @model_validator(mode="before")
    @classmethod
    def _group_size_goes_with_groups(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if data.get("group_size") is not None and data.get("granularity", "group") != "group":
            raise ValueError("group_size needs `granularity: group`. Change or remove one of them")
        if data.get("group_size") is not None:
            return {**data, "granularity": "group"}
        if "granularity" in data:
            return {**data, "group_size": DEFAULT_GROUP_SIZE if data["granularity"] == "group" else None}
        return data

    @property
    def is_reduced(self) -> bool:
        return self.reduce_range and self.number_type == "int8"

    def stored_bytes(self, params: int, channels: int) -> int:
        """Packed weights and their scales."""
        groups = math.ceil(params / (self.group_size or 1))
        scales = {"tensor": 1, "channel": channels, "group": groups}[self.granularity]
        return math.ceil(params * self.bits / 8) + SCALE_BYTES * scales

    def __str__(self) -> str:
        per = f"group {self.group_size}" if self.group_size else self.granularity
        notes = ["gptq"] * (self.rounding == "gptq") + ["reduced"] * self.is_reduced
        return ", ".join([f"{self.number_type} / {per}", *notes])


class ActivationSpec(Spec):
    """What a recipe says of inputs. The sign is not for it to say: that comes from the proved range."""

    mode: Literal["static", "dynamic"] = "static"
    granularity: Literal["tensor", "token"] = "tensor"
    observer: Literal["minmax", "percentile", "mse"] = "minmax"
    asymmetric: bool | None = None  # None: only for a lopsided proved range, as after SiLU or GELU
    # For a linear's dynamic input: how much of the spread between channels moves into the weight (SmoothQuant's alpha).
    balance: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _tokens_are_dynamic(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("granularity") == "token":
            if data.get("mode", "dynamic") != "dynamic":
                raise ValueError("per-token scales are computed at run time. Set `mode: dynamic`")
            return {**data, "mode": "dynamic"}
        if isinstance(data, dict) and data.get("mode") == "static":
            return {"granularity": "tensor", **data}
        return data


class InputSpec(ActivationSpec):
    """Unsigned covers [0, high], signed [-high, high], and asymmetric [low, high] with a zero point."""

    signed: bool = True
    asymmetric: bool = False

    def __str__(self) -> str:
        sign = "u" if not self.signed and self.format == "int" else ""
        notes = ["asym"] * self.asymmetric + [f"dynamic / {self.granularity}"] * (self.mode == "dynamic")
        notes += ["balanced"] * (self.mode == "dynamic" and self.balance > 0)
        return " ".join([sign + self.number_type, *notes])


AnySpec = TypeVar("AnySpec", bound=Spec)


def input_spec(wanted: ActivationSpec, low: float, high: float) -> InputSpec:
    """The quantizer for an input with these proved bounds."""
    settings = wanted.model_dump(exclude={"asymmetric"})
    if wanted.format == "fp8":
        return InputSpec(**settings)
    if low >= 0:
        return InputSpec(**settings, signed=False)
    lopsided = -2 * low < high
    return InputSpec(**settings, asymmetric=lopsided if wanted.asymmetric is None else wanted.asymmetric)
