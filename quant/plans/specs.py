"""How one tensor is quantized."""

from math import ceil
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from analyzer.errors import suggest

from ..formats.catalogue import FORMATS, LATTICE_FORMATS, Blocks

Action = Literal["quantize", "skip"]
Kind = Literal["conv", "conv_transpose", "linear", "embedding", "rnn", "experts"]
IntegerOp = Literal[
    "add", "max_pool", "mul", "hardswish", "silu", "leaky_relu", "global_pool", "cat", "split", "upsample", "copy",
    "reshape",
]  # fmt: skip
TargetName = Literal["any", "onnxruntime", "tensorrt", "qnn", "vllm", "vllm-only", "llama.cpp", "mlx"]

DEFAULT_GROUP_SIZE = 128
FLOAT32_BYTES = 4
WIDE_BITS = 16  # only integer inputs may have them

# Their groups' scales are found at run time. NVFP4 also has one for the whole input, which is calibrated.
_FP4_MODES = {"nvfp4": "static", "mxfp4": "dynamic"}


def _known_format(name: str) -> str:
    if name.lower() not in FORMATS:
        raise ValueError(f"unknown format.{suggest(name, FORMATS)}")
    return name.lower()


def _with_bits(data: dict[str, object]) -> dict[str, object]:
    """So that a format with a width of its own does not inherit another."""
    known = FORMATS.get(str(data.get("format")).lower())
    return {"bits": known.bits, **data} if known and known.bits else data


def _with_groups(data: dict[str, object], grouped: tuple[str, ...] = ("group",)) -> dict[str, object]:
    """Settings with both `granularity` and `group_size`, if they have one of them."""
    if data.get("group_size") is not None:
        if data.get("granularity", "group") not in grouped:
            raise ValueError("group_size needs `granularity: group`. Change or remove one of them")
        return {"granularity": "group", **data}
    if "granularity" in data:
        return {**data, "group_size": DEFAULT_GROUP_SIZE if data["granularity"] in grouped else None}
    return data


class Schema(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)


class Spec(Schema):
    model_config = ConfigDict(frozen=True)

    bits: Annotated[int, Field(strict=True)] = 8
    format: Annotated[str, AfterValidator(_known_format)] = "int"

    @model_validator(mode="after")
    def _bits_are_possible(self) -> "Spec":
        may_be_wide = isinstance(self, ActivationSpec)
        if not (2 <= self.bits <= 8 or (may_be_wide and self.bits == WIDE_BITS)):
            widths = f"from 2 to 8, or {WIDE_BITS}" if may_be_wide else "from 2 to 8"
            raise ValueError(f"bits must be {widths}, not {self.bits}. To keep a layer in float, skip it")
        if (own := FORMATS[self.format].bits) not in (None, self.bits):
            raise ValueError(f"{self.format} has {own} bits, not {self.bits}. For other widths, set `format: int`")
        return self

    @property
    def number_type(self) -> str:
        return self.format if FORMATS[self.format].bits else f"{self.format}{self.bits}"


class WeightSpec(Spec):
    """One scale per tensor, per output channel, per group of a channel's weights, or per square block of groups."""

    granularity: Literal["tensor", "channel", "group", "block"] = "channel"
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
        data = _with_bits(data)
        if known and known.blocks:
            data = {"group_size": known.blocks.group_size, **data}
            data = {"asymmetric": False, "scale_type": "float32", **data}  # so that neither is inherited
        return _with_groups(data, ("group", "block"))

    @model_validator(mode="after")
    def _fits_its_format(self) -> "WeightSpec":
        if self.asymmetric and self.format != "int":
            raise ValueError(f"{self.format} has no zero point. Remove `asymmetric`, or set `format: int`")
        if self.granularity == "block" and self.format != "fp8":
            raise ValueError(f"only fp8 has scales per block. For {self.format}, set `granularity: group`")
        if self.blocks and (self.group_size, self.scale_type) != (self.blocks.group_size, "float32"):
            raise ValueError(f"{self.format} has groups and scales of its own. Remove `group_size` and `scale_type`")
        return self

    @property
    def blocks(self) -> Blocks | None:
        return FORMATS[self.format].blocks

    @property
    def block_height(self) -> int:
        """How many rows share their scales."""
        return self.width_step if self.granularity == "block" else 1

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
            scales = ceil(rows / self.block_height) * ceil(params / rows / self.group_size)
        zero_bytes = ceil(scales * self.bits / 8) if self.asymmetric else 0
        scale_bytes = FLOAT32_BYTES if self.scale_type == "float32" else FLOAT32_BYTES // 2
        minimum_bytes = scale_bytes if self.format == "affine" else 0
        return ceil(params * self.bits / 8) + scales * (scale_bytes + minimum_bytes) + zero_bytes

    def __str__(self) -> str:
        per = f"{self.granularity} {self.group_size}" if self.group_size else self.granularity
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

    format: Literal["int", "fp8", "nvfp4", "mxfp4"] = "int"
    mode: Literal["static", "dynamic"] = "static"
    granularity: Literal["tensor", "token", "group"] = "tensor"
    group_size: Annotated[int, Field(strict=True, gt=0)] | None = None  # of a token's channels
    observer: Literal["minmax", "percentile", "mse"] = "minmax"
    asymmetric: bool | None = None  # None: only for a lopsided proved range, as after SiLU or GELU
    # For a linear's dynamic input: how much of the spread between channels moves into the weight (SmoothQuant's alpha).
    balance: Annotated[float, Field(ge=0, le=1)] = 0.0

    @model_validator(mode="before")
    @classmethod
    def _fill_in_what_follows(cls, data: object) -> object:
        if not isinstance(data, dict):
            return data
        if str(data.get("format")) in _FP4_MODES:
            own = _fixed_by(data["format"])
            if clash := next((key for key, value in own.items() if data.get(key, value) != value), None):
                raise ValueError(f"{data['format']} inputs have `{clash}: {own[clash]}`. Set that, or another format")
            return data | own
        data = _with_groups(_with_bits(data))
        if data.get("granularity") in ("token", "group"):
            if data.get("mode", "dynamic") != "dynamic":
                raise ValueError(f"per-{data['granularity']} scales are computed at run time. Set `mode: dynamic`")
            return {**data, "mode": "dynamic"}
        return _with_groups({"granularity": "tensor", **data}) if data.get("mode") == "static" else data


def _fixed_by(fp4: str) -> dict[str, object]:
    bits, blocks = FORMATS[fp4].bits, FORMATS[fp4].blocks
    assert blocks
    return {
        "bits": bits,
        "granularity": "group",
        "group_size": blocks.group_size,
        "mode": _FP4_MODES[fp4],
        "observer": "minmax",
    }


class InputSpec(ActivationSpec):
    """Unsigned covers [0, high], signed [-high, high], and asymmetric [low, high] with a zero point."""

    signed: bool = True
    asymmetric: bool = False

    def __str__(self) -> str:
        sign = "u" if not self.signed and self.format == "int" else ""
        per = f"group {self.group_size}" if self.group_size else self.granularity
        is_dynamic = self.mode == "dynamic" and self.format not in _FP4_MODES
        notes = ["asym"] * self.asymmetric + [f"dynamic / {per}"] * is_dynamic
        notes += ["balanced"] * (self.mode == "dynamic" and self.balance > 0)
        return " ".join([sign + self.number_type, *notes])


AnySpec = TypeVar("AnySpec", bound=Spec)


def input_spec(wanted: ActivationSpec, low: float, high: float) -> InputSpec:
    """The quantizer for an input with these proved bounds."""
    settings = wanted.model_dump(exclude={"asymmetric"})
    if wanted.format != "int":
        return InputSpec(**settings)
    if low >= 0:
        return InputSpec(**settings, signed=False)
    lopsided = -2 * low < high
    return InputSpec(**settings, asymmetric=lopsided if wanted.asymmetric is None else wanted.asymmetric)
