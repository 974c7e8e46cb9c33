"""llama.cpp: which of ggml's types a GGUF file can give each layer."""

from collections.abc import Collection, Iterable, Iterator
from math import isclose

from analyzer import QuantplanError

from ..formats.catalogue import GGML_FORMATS
from ..plans.name_patterns import named
from ..plans.plan import LayerPlan, Plan
from ..plans.specs import WeightSpec
from .weights_only import WeightsOnly, in_float

TYPES = (*GGML_FORMATS, "mxfp4")  # of two with one size, the better comes first

# The time for each weight, as a multiple of Q4_0's: to read a prompt, and to generate. `benchmarks.gguf_kernels` has
# measured them on a CPU with AVX2.
KERNEL_TIMES = {
    "q2_k": (0.78, 0.81),
    "q3_k": (0.87, 1.12),
    "iq4_xs": (0.85, 1.22),
    "q4_k": (0.90, 0.98),
    "iq4_nl": (1.00, 0.98),
    "q4_0": (1.00, 1.00),
    "q4_1": (2.08, 1.32),
    "q5_k": (0.75, 1.32),
    "q5_0": (1.67, 1.63),
    "q5_1": (2.62, 1.63),
    "q6_k": (0.86, 1.31),
    "q8_0": (1.18, 1.55),
    "iq1_s": (0.83, 1.91),
    "iq1_m": (0.87, 2.05),
    "iq2_xxs": (0.83, 2.01),
    "iq2_xs": (0.88, 2.18),
    "iq2_s": (0.88, 1.91),
    "iq3_xxs": (0.86, 2.77),
    "iq3_s": (0.85, 3.34),
    "mxfp4": (1.02, 1.04),
    "float": (1.24, 2.42),
}

_SMALL_BLOCK, _LARGE_BLOCK = 32, 256
_KINDS = ("linear", "experts", "embedding")
_PRESETS = [  # each one's usual type, and its head's
    *((name, "q5_k") for name in ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs")),
    *((name, "q6_k") for name in ("q2_k", "q3_k", "q4_k", "q5_k", "q6_k")),
    ("q8_0", "q8_0"),
]
_AS_IT_IS = WeightSpec(format="mxfp4")
_PADDING = 0.01  # by which two vocabularies of one model may differ


class LlamaCpp(WeightsOnly):
    name = "llama.cpp"
    file_format = "gguf"
    container = "a GGUF file"

    def refusal(self, layer: LayerPlan) -> str | None:
        if reason := _out_of_reach(layer):
            return reason
        if layer.input or not layer.weight:
            return "a GGUF file holds no quantizers for inputs"
        if layer.weight.format not in TYPES:
            return f"a GGUF file has no type for {layer.weight.number_type}"
        if layer.size.width % layer.weight.width_step:
            return f"{layer.weight.format} needs a width that is a multiple of {layer.weight.width_step}"
        if layer.in_base.is_mxfp4 and layer.weight != _AS_IT_IS:
            return "the model has it in MXFP4 already"
        if layer.weight.format not in _types_for(layer):
            return "the converter scales or reorders it, which mxfp4 cannot follow"
        return None

    def settle(self, layer: LayerPlan) -> LayerPlan:
        if reason := _out_of_reach(layer):
            return in_float(layer, reason)
        assert layer.weight
        return self.with_weight(layer, _AS_IT_IS if layer.in_base.is_mxfp4 else _nearest(layer.weight, layer))

    def settle_plan(self, plan: Plan) -> None:
        if plan.transforms:
            raise QuantplanError(
                f"A GGUF file takes its structure and norms from the base, so it cannot follow "
                f"{plan.transforms[0].name}. Remove the recipe's transforms."
            )
        for name in _side_tables(plan):
            plan.layers[name] = in_float(plan.layers[name], "llama.cpp keeps tables of positions and types in float")
        super().settle_plan(plan)

    def warnings(self, plan: Plan) -> list[str]:
        widths = {name: layer.size.width for name, layer in plan.layers.items() if layer.kind in _KINDS}
        found = []
        if odd := [name for name, width in widths.items() if width % _SMALL_BLOCK]:
            found.append(f"No type fits a width that is not a multiple of 32, so these stay in float: {named(odd)}.")
        if narrow := [name for name, width in widths.items() if width % _LARGE_BLOCK and plan.layers[name].quantized]:
            found.append(
                "K-quants, IQ4_XS and the lattice types need a width that is a multiple of 256, so these layers "
                f"cannot have them, and take at least 4.25 bits for each weight: {named(narrow, 3)}."
            )
        return found

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        assert layer.weight
        return iter(_fitting(layer.weight, layer))

    def times(self, layers: Collection[LayerPlan]) -> list[float]:
        """To read a prompt, of which the head sees only the last token, and to generate."""
        prompt = generation = 0.0
        for layer in layers:
            reading, generating = KERNEL_TIMES[layer.weight.format if layer.quantized and layer.weight else "float"]
            prompt += 0 if "last" in layer.roles else layer.size.macs * reading
            generation += layer.size.macs * generating
        return [prompt, generation]

    def usual_times(self, plan: Plan) -> list[float]:
        """Between those of the two presets that are nearest in size."""
        import numpy as np

        heads = {
            name for head, layer in plan.layers.items() if "last" in layer.roles for name in (head, *layer.tied_to)
        }
        sizes, times = [], []
        for usual, of_the_head in _PRESETS:
            layers = dict(plan.layers)
            for name, layer in plan.layers.items():
                if layer.quantized:
                    weight = WeightSpec(format=of_the_head if name in heads else usual)
                    layers[name] = self.settle(layer.model_copy(update={"weight": weight}))
            sizes.append(plan.model_copy(update={"layers": layers}).totals.bytes_after)
            times.append(self.times(layers.values()))
        return [float(np.interp(plan.totals.bytes_after, sizes, each)) for each in zip(*times, strict=True)]

    def input_block(self, layer: LayerPlan) -> int | None:
        """On a CPU, the kernel of each type rounds the input in blocks as long as its own."""
        return layer.weight.width_step if layer.quantized and layer.weight and layer.kind != "embedding" else None


def _out_of_reach(layer: LayerPlan) -> str | None:
    """Why the layer can have none of ggml's types."""
    if layer.kind not in _KINDS:
        return f"llama.cpp keeps a layer of the kind {layer.kind} in float"
    if "router" in layer.roles or "expert_gate" in layer.roles:
        return "llama.cpp keeps routers in float"
    if layer.size.width % _SMALL_BLOCK:
        return f"none of ggml's types fits a width of {layer.size.width}"
    return None


def _types_for(layer: LayerPlan) -> Iterable[str]:
    """MXFP4's scales are powers of two, and its blocks follow the weight's own order."""
    return GGML_FORMATS if layer.in_base.is_scaled or layer.in_base.column_order else TYPES


def _fitting(wanted: WeightSpec, layer: LayerPlan) -> list[WeightSpec]:
    choices = (WeightSpec(format=name, rounding=wanted.rounding) for name in _types_for(layer))
    return [choice for choice in choices if layer.size.width % choice.width_step == 0]


def _nearest(wanted: WeightSpec, layer: LayerPlan) -> WeightSpec:
    """The type that fits, has no fewer bits, and is closest in size. MXFP4 and the lattices are only had by name."""
    choices = _fitting(wanted, layer)
    if wanted in choices:
        return wanted

    def distance(choice: WeightSpec) -> tuple[int, int]:
        return choice.bits, abs(choice.stored_bytes(_LARGE_BLOCK, 1) - wanted.stored_bytes(_LARGE_BLOCK, 1))

    plain = (each for each in choices if each.format in GGML_FORMATS and not each.is_lattice)
    return min((each for each in plain if each.bits >= wanted.bits), key=distance)


def _side_tables(plan: Plan) -> list[str]:
    """The quantized embeddings that have no row for each token. The head tells how many tokens there are."""
    rows = {name: layer.size.channels for name, layer in plan.layers.items() if layer.kind == "embedding"}
    heads = [layer.size.channels for layer in plan.layers.values() if "last" in layer.roles]
    vocabularies = [count for count in heads if count in rows.values()] or [max(rows.values(), default=0)]
    return [
        name
        for name, count in rows.items()
        if plan.layers[name].quantized and not any(isclose(count, each, rel_tol=_PADDING) for each in vocabularies)
    ]
