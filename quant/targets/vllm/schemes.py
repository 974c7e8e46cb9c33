"""Settings in the words of compressed-tensors, which its configs, llm-compressor and vLLM all use."""

from typing import NamedTuple

from pydantic import BaseModel, ConfigDict

from ...plans.plan import LayerPlan, Plan
from ...plans.specs import InputSpec, WeightSpec

HELD_FORMATS = ("int", "fp8", "nvfp4", "mxfp4")
NO_LAYER = "re:(?!)experts"  # the target of a group that is only a hint to transformers, and matches nothing

_SCALE_DTYPES = {"nvfp4": "torch.float8_e4m3fn", "mxfp4": "torch.uint8"}


class Numbers(BaseModel):
    """How the weights or the inputs of one config group are quantized."""

    model_config = ConfigDict(extra="ignore", frozen=True)

    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[int, ...] | str | None = None
    dynamic: bool | str = False  # "local" if only the groups' scales are
    scale_dtype: str | None = None

    @property
    def size(self) -> int | None:
        """Of a group. A `group_size` of -1 stands for a whole channel."""
        return self.group_size if self.group_size and self.group_size > 0 else None

    @property
    def per(self) -> str:
        """The strategy, which a config may leave to follow from the group size."""
        implied = "group" if self.size else "channel" if self.group_size else "tensor"
        return (self.strategy or implied).lower()

    @property
    def number_type(self) -> str:
        if self.type.lower() != "float":
            return f"{self.type.lower()}{self.num_bits}"
        return {(4, 16): "nvfp4", (4, 32): "mxfp4"}.get((self.num_bits, self.size or 0), f"fp{self.num_bits}")

    @property
    def is_integer(self) -> bool:
        return self.type.lower() == "int"

    def as_config(self) -> dict[str, object]:
        return self.model_dump(mode="json", exclude_none=True)

    def __str__(self) -> str:
        per = f"group {self.size}" if self.size else self.per
        return f"{self.number_type}{'' if self.symmetric else ' asym'}{' dynamic' if self.dynamic else ''} / {per}"


class GroupScheme(NamedTuple):
    """What a config group says of its layers. None stands for float."""

    weights: Numbers | None = None
    inputs: Numbers | None = None

    def __str__(self) -> str:
        return f"{self.weights or 'float'}, input {self.inputs or 'float'}"


def scheme_of(layer: LayerPlan) -> GroupScheme:
    """The weight's format must be one of `HELD_FORMATS`."""
    if not layer.quantized:
        return GroupScheme()
    return GroupScheme(
        _weight_numbers(layer.weight) if layer.weight else None, _input_numbers(layer.input) if layer.input else None
    )


def _weight_numbers(spec: WeightSpec) -> Numbers:
    numbers = _numbers(spec, symmetric=not spec.asymmetric)
    if spec.granularity == "block":
        return numbers.model_copy(update={"group_size": None, "block_structure": (spec.group_size,) * 2})
    return numbers


def _input_numbers(spec: InputSpec) -> Numbers:
    """There is no unsigned type. A zero point gives the same range."""
    symmetric = spec.format != "int" or (spec.signed and not spec.asymmetric)
    return _numbers(spec, symmetric, "local" if spec.format == "nvfp4" else spec.mode == "dynamic")


def _numbers(spec: WeightSpec | InputSpec, symmetric: bool, dynamic: bool | str = False) -> Numbers:
    return Numbers(
        num_bits=spec.bits,
        type="int" if spec.format == "int" else "float",
        symmetric=symmetric,
        strategy="tensor_group" if spec.format == "nvfp4" else spec.granularity,
        group_size=spec.group_size,
        dynamic=dynamic,
        scale_dtype=_SCALE_DTYPES.get(spec.format),
    )


def kv_cache_scheme(plan: Plan) -> dict[str, object] | None:
    has_cache = any(product.reads_fp8_cache for product in plan.matmuls.values())
    return Numbers(type="float", strategy="tensor").as_config() if has_cache else None
