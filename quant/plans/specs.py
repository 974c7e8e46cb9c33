"""How one tensor is quantized."""

from math import ceil
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from analyzer.errors import suggest

from ..formats.catalogue import FORMATS, LATTICE_FORMATS, Blocks

Action = Literal["quantize", "skip"]
Kind = Literal["conv", "conv_transpose", "linear", "embedding", "rnn", "experts"]
IntegerOp = Literal[
    "add", "max_pool", "mul", "hardswish", "silu", "leaky_relu", "global_pool", "cat", "split", "upsample", "copy"
]
TargetName = Literal["any", "onnxruntime", "vllm", "llama.cpp"]

DEFAULT_GROUP_SIZE = 128
FLOAT32_BYTES = 4


def _known_format(name: str) -> str:
    if name.lower() not in FORMATS:
        raise ValueError(f"unknown format.{suggest(name, FORMATS)}")
    return name.lower()


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Spec(Schema):
    model_config = ConfigDict(frozen=True)

    bits: Annotated[int, Field(strict=True)] = 8
    format: Annotated[str, AfterValidator(_known_format)] = "int"

    @model_validator(mode="after")
    def _bits_are_possible(self) -> "Spec":
        if not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be from 2 to 8, not {self.bits}. To keep a layer in float, skip it")
        if (own := FORMATS[self.format].bits) not in (None, self.bits):
            raise ValueError(f"{self.format} has {own} bits, not {self.bits}. For other widths, set `format: int`")
        return self

    @property
    def number_type(self) -> str:
        return f"int{self.bits}" if self.format == "int" else self.format


class WeightSpec(Spec):
    """One scale per tensor, per output channel, or per group of a channel's weights."""

    granularity: Literal["tensor", "channel", "group"] = "channel"
    group_size: Annotated[int, Field(strict=True, gt=0)] | None = None
    rounding: Literal["nearest", "gptq"] = "nearest"
    reduce_range: bool = False  # int8 codes stay within ±64, as the fastest x86 kernels need without VNNI
    asymmetric: bool = False  # each scale of an integer weight has a zero point
    scale_type: Literal["float32", "float16", "bfloat16"] = "float32"

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_follows(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        known = FORMATS.get(str(data.get("format")).lower())
        if known and known.blocks:
            data = {"bits": known.bits, "group_size": known.blocks.group_size, **data}
            data = {"asymmetric": False, "scale_type": "float32", **data}  # so that neither is inherited
        if data.get("group_size") is not None and data.get("granularity", "group") != "group":
            raise ValueError("group_size needs `granularity: group`. Change or remove one of them")
        if data.get("group_size") is not None:
            return {**data, "granularity": "group"}
        if "granularity" in data:
            return {**data, "group_size": DEFAULT_GROUP_SIZE if data["granularity"] == "group" else None}
        return data

    @model_validator(mode="after")
    def _fits_its_format(self) -> "WeightSpec":
        if self.asymmetric and self.format != "int":
            raise ValueError(f"{self.format} has no zero point. Remove `asymmetric`, or set `format: int`")
        if self.blocks and (self.group_size, self.scale_type) != (self.blocks.group_size, "float32"):
            raise ValueError(f"{self.format} has groups and scales of its own. Remove `group_size` and `scale_type`")
        return self

    @property
    def blocks(self) -> Blocks | None:
        return FORMATS[self.format].blocks

    @property
    def is_lattice(self) -> bool:
        return self.format in LATTICE_FORMATS

    @property
    def is_reduced(self) -> bool:
        return self.reduce_range and self.number_type == "int8"

    @property
    def width_step(self) -> int:
        """A layer's width should be a multiple of this."""
        return self.blocks.size if self.blocks else self.group_size or 1

    def stored_bytes(self, params: int, channels: int) -> int:
        """Packed weights, with their scales and zero points."""
        if self.blocks:
            return ceil(params / self.blocks.size) * self.blocks.bytes + self.blocks.bytes_per_tensor
        scales = 1 if self.granularity == "tensor" else channels
        if self.group_size:
            rows = max(channels, 1)
            scales = rows * ceil(params / rows / self.group_size)
        zero_bytes = ceil(scales * self.bits / 8) if self.asymmetric else 0
        scale_bytes = FLOAT32_BYTES if self.scale_type == "float32" else FLOAT32_BYTES // 2
        return ceil(params * self.bits / 8) + scales * scale_bytes + zero_bytes

    def __str__(self) -> str:
        per = f"group {self.group_size}" if self.group_size else self.granularity
        notes = {
            "asym": self.asymmetric,
            f"{self.scale_type} scales": self.scale_type != "float32",
            "gptq": self.rounding == "gptq",
            "reduced": self.is_reduced,
        }
        name = self.number_type if self.blocks else f"{self.number_type} / {per}"
        return ", ".join([name, *(note for note, applies in notes.items() if applies)])


class ActivationSpec(Spec):
    """What a recipe says of inputs. The sign is not for it to say: that comes from the proved range."""

    format: Literal["int", "fp8"] = "int"
    mode: Literal["static", "dynamic"] = "static"
    granularity: Literal["tensor", "token"] = "tensor"
    observer: Literal["minmax", "percentile", "mse"] = "minmax"
    asymmetric: bool | None = None  # None: only for a lopsided proved range, as after SiLU or GELU
    # For a linear's dynamic input: how much of the spread between channels moves into the weight (SmoothQuant's alpha).
    balance: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _tokens_are_dynamic(cls, data: object) -> object:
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
