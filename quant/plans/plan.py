"""A plan: what was decided for one model, and why."""

import re
from collections.abc import Iterable, Mapping
from math import inf
from typing import Any, NamedTuple

from pydantic import Field, field_validator, model_validator

from analyzer import QuantplanError
from analyzer.errors import suggest

from ..files import PathLike
from ..outputs.staging import write_text
from .document import Document, Inline, Lines, dump, read_document
from .edits import Smoothing, TransformRecord
from .measured import Measured
from .notebook import plan_html
from .specs import FLOAT32_BYTES, WIDE_BITS, Action, InputSpec, IntegerOp, Kind, Schema, TargetName, WeightSpec

FORMAT = "quantplan/1"
# Comments, so that a program which edits the YAML drops both.
_END = "# end of plan"
_PROMISE_OF_AN_END = f"# If the line `{_END}` is missing below, this file was cut short."
_MAX_LAYERS_IN_BLOCK_STYLE = 200
_USUAL_CLASS = {"linear": "Linear", "conv": "Conv2d", "conv_transpose": "ConvTranspose2d", "embedding": "Embedding"}
_USUAL_INTEGER_OPS: list[IntegerOp] = ["add", "max_pool"]

Bounds = tuple[float, float]
UNBOUNDED = (-inf, inf)


class Size(Schema):
    params: int = 0
    channels: int = 0  # output channels, over all of the layer's matrices
    bytes: int = 0  # in float
    macs: int = 0  # on the example

    @property
    def width(self) -> int:
        """How many weights make one output channel."""
        return self.params // max(self.channels, 1)


class SavedWeight(NamedTuple):
    """How a Hugging Face checkpoint holds a weight. A layer's plan has both as `saved_as` and `saved_reshaped`."""

    names: list[str]
    is_reshaped: bool = False


class InBase(Schema):
    """What is unusual about the way in which a GGUF file's base holds a weight."""

    shared_tensor: str = ""  # it holds other layers too
    column_order: list[int] = []  # of so many equal runs of columns. Blocks are formed in that order.
    is_scaled: bool = False
    is_mxfp4: bool = False  # already, so it is passed on as it is

    @field_validator("column_order")
    @classmethod
    def _is_an_order(cls, order: list[int]) -> list[int]:
        if sorted(order) != list(range(len(order))):
            raise ValueError("each number from 0 up must be there once. Remove it, and it is found again")
        return order


class LayerPlan(Schema):
    """A skipped layer may keep its `weight` and `input`. They are not used."""

    kind: Kind
    action: Action
    roles: list[str] = []
    single_sided: bool = False
    input_range: Bounds = UNBOUNDED
    weight: WeightSpec | None = None
    input: InputSpec | None = None
    why: str = ""
    inferred: bool = False  # an expert that the example never reached
    tower: str | None = None
    tied_to: list[str] = []
    module: str = ""  # the class that holds the weight
    base: str = ""  # the torch.nn class that `module` derives from, or "Parameter" if the layer is no module
    saved_as: list[str] = []  # its names in a Hugging Face checkpoint, if they differ. `*` is an expert's number.
    saved_reshaped: bool = False  # the checkpoint holds the weight cut up, joined to others or reordered
    in_base: InBase = InBase()
    size: Size = Field(default_factory=Size)

    @model_validator(mode="after")
    def _says_how(self) -> "LayerPlan":
        if self.quantized and not (self.weight or self.input):
            raise ValueError("`action: quantize` needs settings. Add `weight: {bits: 8}` and `input: {bits: 8}`")
        return self

    @property
    def quantized(self) -> bool:
        return self.action == "quantize"

    @property
    def is_wide(self) -> bool:
        """Whether it computes in float or in 16 bits."""
        return not self.quantized or (self.input is not None and self.input.bits == WIDE_BITS)

    @property
    def torch_class(self) -> str:
        """The torch.nn class that `isinstance` would find, or else its own. A plan written by hand may name none."""
        return self.base or self.module or _USUAL_CLASS.get(self.kind, "Parameter")

    @property
    def stored_form(self) -> tuple[WeightSpec, bool] | None:
        """Tied layers keep one copy of their weight only if this is the same. Balancing rescales a weight."""
        balanced = bool(self.input and self.input.balance)
        return (self.weight, balanced) if self.quantized and self.weight else None

    @property
    def stored_bytes(self) -> int:
        if not (self.quantized and self.weight):
            return self.size.bytes
        is_balanced = self.kind == "linear" and self.input and self.input.balance and self.input.mode == "dynamic"
        balance = FLOAT32_BYTES * self.size.width if is_balanced else 0
        return self.weight.stored_bytes(self.size.params, self.size.channels) + balance

    @property
    def bytes_per_weight(self) -> float:
        return self.stored_bytes / max(self.size.params, 1)


class Operand(Schema):
    single_sided: bool = False
    input_range: Bounds = UNBOUNDED
    input: InputSpec | None = None


class MatmulPlan(Schema):
    role: str = "other"  # scores, context or other
    action: Action
    left: Operand = Field(default_factory=Operand)
    right: Operand = Field(default_factory=Operand)
    why: str = ""
    macs: int = 0
    among: int = 0  # how many products its module had. They are numbered, so another one would shift the names.

    @model_validator(mode="after")
    def _says_how(self) -> "MatmulPlan":
        if self.quantized and not (self.left.input or self.right.input):
            raise ValueError("`action: quantize` needs settings. Add `input: {bits: 8}` to `left` and `right`")
        return self

    @property
    def quantized(self) -> bool:
        return self.action == "quantize"

    @property
    def reads_fp8_cache(self) -> bool:
        """Whether its keys or values are rounded as an FP8 KV cache holds them, and nothing else is."""
        given = self.right.input
        is_static_fp8 = given is not None and (given.format, given.mode) == ("fp8", "static")
        return self.quantized and self.role != "other" and is_static_fp8 and self.left.input is None


class ModelSummary(Schema):
    name: str = ""  # its class
    fingerprint: str = ""
    dtype: str = ""  # of most of its weights
    libraries: dict[str, str] = {}  # the versions of those that name its layers
    other_params: int = 0  # in no layer's weight: biases, norms, and whatever never ran
    other_bytes: int = 0
    never_ran: list[str] = []  # weighted modules that are in no layer
    kept_in_float: list[str] = []  # names that the model's own class tells transformers not to quantize

    @property
    def scale_type(self) -> str:
        """For loaders that keep scales in the model's own type."""
        return self.dtype if self.dtype in ("float16", "bfloat16") else "float32"


class Totals(Schema):
    layers: int
    quantized: int
    skipped: int
    params: int
    bytes_before: int
    bytes_after: int
    macs: int
    macs_quantized: float  # a share, from 0 to 1


class Evidence(Schema):
    """A chain of ops, and the layers whose inputs come from one like it."""

    chain: list[str]
    layers: list[str]


class Plan(Schema):
    format: str = FORMAT
    model: ModelSummary = Field(default_factory=ModelSummary)
    recipe: str = ""
    frontend: str = ""
    target: TargetName = "any"
    integer_ops: list[IntegerOp] = _USUAL_INTEGER_OPS  # those that stay in 8 bits between integer convolutions
    transforms: list[TransformRecord] = []
    warnings: list[str] = []
    layers: dict[str, LayerPlan]
    matmuls: dict[str, MatmulPlan] = {}
    shared_inputs: list[list[str]] = []
    smoothing: list[Smoothing] = []
    evidence: list[Evidence] = []
    measured: Measured | None = None

    def layer(self, name: str) -> LayerPlan:
        if name not in self.layers:
            raise QuantplanError(f"The plan has no layer {name!r}.{suggest(name, self.layers)}")
        return self.layers[name]

    def in_float(self) -> "Plan":
        """With every layer and product skipped."""
        skip = {"action": "skip"}
        layers = {name: layer.model_copy(update=skip) for name, layer in self.layers.items()}
        products = {name: product.model_copy(update=skip) for name, product in self.matmuls.items()}
        return self.model_copy(update={"layers": layers, "matmuls": products})

    @property
    def quantized_layers(self) -> dict[str, LayerPlan]:
        return {name: layer for name, layer in self.layers.items() if layer.quantized}

    def in_need_of_data(self) -> list[str]:
        """The layers, products and transforms that cannot be carried out without calibration."""
        layers = self.quantized_layers
        products = {name: product for name, product in self.matmuls.items() if product.quantized}
        inputs = [(name, layer.input) for name, layer in layers.items() if layer.kind != "embedding"]
        inputs += [(name, side.input) for name, product in products.items() for side in (product.left, product.right)]
        return [
            *(name for name, spec in inputs if spec and (spec.mode == "static" or spec.balance)),
            *(name for name, layer in layers.items() if layer.weight and layer.weight.rounding == "gptq"),
            *(record.name for record in self.transforms if record.name == "smooth"),
        ]

    @property
    def totals(self) -> Totals:
        """Worked out from the layers, so it follows edits. A tied weight counts once per setting."""
        layers = self.layers.values()
        weights = {frozenset([name, *layer.tied_to]): layer.size for name, layer in self.layers.items()}
        static = sum(bool(each.quantized and each.input and each.input.mode == "static") for each in layers)
        work = [(layer.size.macs, layer.quantized) for layer in layers]
        work += [(product.macs, product.quantized) for product in self.matmuls.values()]
        macs = sum(count for count, _ in work)
        quantized = sum(layer.quantized for layer in layers)
        return Totals(
            layers=len(layers),
            quantized=quantized,
            skipped=len(layers) - quantized,
            params=sum(size.params for size in weights.values()) + self.model.other_params,
            bytes_before=sum(size.bytes for size in weights.values()) + self.model.other_bytes,
            bytes_after=sum(layer.stored_bytes for layer in stored_copies(self.layers))
            + static * FLOAT32_BYTES
            + self.model.other_bytes,
            macs=macs,
            macs_quantized=round(sum(count for count, done in work if done) / (macs or 1), 4),
        )

    def to_yaml(self) -> str:
        style = dict if len(self.layers) <= _MAX_LAYERS_IN_BLOCK_STYLE else Inline
        body = dump(
            {
                "model": _given(self.model),
                "recipe": self.recipe,
                "frontend": self.frontend,
                "target": self.target,
                **({"integer_ops": self.integer_ops} if self.integer_ops != _USUAL_INTEGER_OPS else {}),
                "totals": self.totals.model_dump(),
                "warnings": Lines(self.warnings),
                "transforms": [_given(record) for record in self.transforms],
                "layers": {name: style(_given(layer)) for name, layer in self.layers.items()},
                "matmuls": {name: style(_given(product)) for name, product in self.matmuls.items()},
                "shared_inputs": self.shared_inputs,
                "smoothing": [Inline(_given(pair)) for pair in self.smoothing],
                "evidence": [{"chain": Lines(item.chain), "layers": item.layers} for item in self.evidence],
                **({"measured": _given(self.measured)} if self.measured else {}),
            }
        )
        return f"format: {self.format}\n{_PROMISE_OF_AN_END}\n{body}{_END}\n"

    def save(self, path: PathLike) -> None:
        write_text(path, self.to_yaml())

    def __repr__(self) -> str:
        return f"<Plan for {self.model.name}: {self.totals.quantized} of {len(self.layers)} layers quantized>"

    __str__ = __repr__

    def _repr_html_(self) -> str:
        return plan_html(self)


def stored_copies(layers: Mapping[str, LayerPlan]) -> Iterable[LayerPlan]:
    """One layer for each copy of a weight that is stored. Tied layers with one setting share a copy."""
    return {(frozenset([name, *each.tied_to]), each.stored_form): each for name, each in layers.items()}.values()


# Readers look for these, so they are written even where they have their default value.
_ALWAYS = {"bits", "signed", "single_sided", "roles", "role"}


def _given(value: Any) -> Any:
    """Plain data, without the keys that say nothing."""
    if isinstance(value, Schema):
        always = _ALWAYS | {"granularity"} if isinstance(value, WeightSpec) else _ALWAYS
        fields = type(value).model_fields
        return {key: _given(item) for key, item in value if key in always or item != fields[key].default}
    if isinstance(value, dict):
        return {key: _given(item) for key, item in value.items()}
    return [_given(item) for item in value] if isinstance(value, list | tuple) else value


def load_plan(path: PathLike) -> Plan:
    return plan_from(read_document(path))


def plan_from(document: Document) -> Plan:
    found = document.data.get("format")
    if found != FORMAT:
        if isinstance(found, str) and re.fullmatch(r"quantplan/\d+", found):
            raise QuantplanError(
                f"{document.name} has format {found}, which is newer than this release's {FORMAT}. Upgrade quantplan."
            )
        raise QuantplanError(
            f"{document.name} is not a plan: it lacks `format: {FORMAT}`. Make one with `quantplan plan`."
        )
    _check_whole(document)
    data = {key: value for key, value in document.data.items() if key != "totals" and value is not None}
    return Document(document.name, data, document.root).validate(Plan)


def _check_whole(document: Document) -> None:
    """What is left of a plan that was cut short is often valid, and would leave its later layers in float."""
    lines = {line.strip() for line in document.text.split("\n")}
    if _PROMISE_OF_AN_END in lines:
        is_cut, cure = _END not in lines, f"add the last line `{_END}`"
    else:
        is_cut, cure = _stops_among_its_layers(document.data), "delete its `totals`"
    if is_cut:
        raise QuantplanError(
            f"{document.name} was cut short. Copy it again, or make it anew. If you shortened it yourself, {cure}."
        )


def _stops_among_its_layers(data: dict[str, Any]) -> bool:
    """Plans of release 0.1.0 mark no end. Their totals count the layers, and more always follows those."""
    totals, layers = data.get("totals"), data.get("layers") or {}
    if list(data)[-3:] != ["warnings", "transforms", "layers"] or not isinstance(totals, dict):
        return False
    return isinstance(layers, dict) and len(layers) != totals.get("layers", len(layers))
