"""llama.cpp's `llama-quantize`, through its `--tensor-type-file`. It rounds by itself, so only types carry over."""

import re
from collections import defaultdict
from functools import cache
from typing import Any

from analyzer import QuantplanError

from ...plans.document import Document
from ...plans.name_patterns import named
from ...plans.plan import LayerPlan, Plan
from ...plans.specs import WeightSpec
from ...targets.llama_cpp import LlamaCpp
from ..fallbacks import changed, in_float
from ..replay import CheckedModel, Replay

FORMATS = ("lines",)

# The tensors that the converter may cut a fused one into.
_PARTS = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "attn_kv_b": ("attn_k_b", "attn_v_b")}
# llama-quantize aborts on these types for a tensor that it has no importance for. It can do the nearest finer ones.
_WITHOUT_IMPORTANCE = {"iq1_s": "iq1_m", "iq2_xxs": "iq2_s", "iq2_xs": "iq2_s"}


def adapt(layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
    weights_only = {name: layer.model_copy(update={"input": None}) for name, layer in layers.items() if layer.weight}
    settled = plan.model_copy(update={"layers": plan.layers | weights_only, "transforms": [], "matmuls": {}})
    settled.layers |= {name: in_float(layers[name], "it quantizes no input") for name in layers.keys() - weights_only}
    LlamaCpp().settle_plan(settled)
    adapted = {}
    for name, layer in layers.items():
        got = settled.layers[name]
        if not _tensor_names(name):
            got = in_float(layer, "the gguf package has no name for it, so it gets llama-quantize's default type")
        elif got.quantized and layer.input:
            got = changed(got.model_copy(update={"input": layer.input}), "it quantizes no input", input=None)
        if (got.kind == "embedding" or "last" in got.roles) and (other := _WITHOUT_IMPORTANCE.get(_type_of(got))):
            weight = WeightSpec(format=other)
            got = changed(
                got, f"{_type_of(got)} needs an importance matrix, which leaves this layer out", weight=weight
            )
        adapted[name] = got.model_copy(update={"why": got.why.removeprefix("; ")})
    return adapted


def write(plan: Plan, notes: list[str]) -> dict[str, Any]:
    """A pattern is searched for anywhere in a name, so each is anchored: `blk.1` would also take block 10."""
    holders = defaultdict(list)
    for name in plan.layers:
        for tensor in _tensor_names(name):
            holders[tensor].append(name)
    types, mixed = {}, []
    for tensor, names in holders.items():
        layers = [plan.layers[name] for name in names]
        finest = max(layers, key=lambda layer: layer.bytes_per_weight)
        types[f"^{re.escape(tensor)}\\.weight$"] = _type_of(finest)
        if len(set(map(_type_of, layers))) > 1:
            mixed += names
    if mixed:
        notes.append(f"Layers that share a tensor's name get the most precise of their types: {named(mixed)}.")
    notes.append(
        "llama-quantize does its own rounding, so only the types carry over. "
        "Run it as `llama-quantize --imatrix imatrix.gguf --tensor-type-file FILE F16.gguf OUT.gguf Q8_0`."
    )
    return types


def recognises(data: dict[str, Any]) -> bool:
    return False  # its file is neither YAML nor JSON


def replay(document: Document, subject: CheckedModel) -> Replay:
    raise QuantplanError("A file for llama-quantize names tensors, not layers. Check its plan instead.")


def _type_of(layer: LayerPlan) -> str:
    return layer.weight.format if layer.quantized and layer.weight else "f16"


def _tensor_names(layer: str) -> list[str]:
    """What the converter may call a layer, in any architecture. A plan has no values to match, so names must do."""
    own = re.sub(r"(?<=experts)\.\d+", "", layer).replace("language_model.", "")  # experts are stacked
    numbers = re.findall(r"(?<=\.)\d+(?=\.)", own)
    template = re.sub(r"(?<=\.)\d+(?=\.)", "{bid}", own, count=1)
    bare = template.partition(".")[2]  # the converter drops some models' outer module
    known = _known_names()
    found = next((known[each] for each in (template, f"model.{template}", bare) if each in known), [])
    return [name.format(bid=numbers[0] if numbers else 0) for name in found]


@cache
def _known_names() -> dict[str, list[str]]:
    import gguf

    known: dict[str, list[str]] = defaultdict(list)
    for tensor, layers in (gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items():
        name = gguf.TENSOR_NAMES[tensor]
        block, _, last = name.rpartition(".")
        for layer in layers:
            known[layer] += [name, *(f"{block}.{part}" for part in _PARTS.get(last, ()))]
    return {layer: list(dict.fromkeys(names)) for layer, names in known.items()}
