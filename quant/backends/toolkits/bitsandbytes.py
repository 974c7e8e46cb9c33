"""bitsandbytes, through transformers' `BitsAndBytesConfig`."""

import re
from collections import Counter
from typing import Any

from ...plans.document import Document
from ...plans.plan import LayerPlan, Plan
from ...plans.specs import InputSpec, WeightSpec
from ..fallbacks import changed, in_float, obstacle, skip_list
from ..replay import CheckedModel, Foreign, Replay, Scheme
from ..transformers_skips import skipped_by, skips

FORMATS = ("json",)

_MODES = {
    4: ("4 bits are NF4 in blocks of 64", WeightSpec(bits=4, group_size=64), None),
    8: ("8 bits are LLM.int8()", WeightSpec(bits=8), InputSpec(granularity="token")),
}


def adapt(layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
    """One width serves the whole model: that of most bytes. No layer gets fewer bits than planned."""
    protected = {name for entry in plan.model.kept_in_float for name in skipped_by(entry, layers)}
    obstacles = {
        name: obstacle(layer, "Linear", "Conv1D", swaps=True)
        or "it quantizes no input alone" * (not layer.weight)
        or "transformers keeps it in float for this model" * (name in protected)
        for name, layer in layers.items()
    }
    sizes = Counter({8: 0})
    for name, layer in layers.items():
        sizes[_bits(layer)] += 0 if obstacles[name] else layer.size.bytes or 1
    bits = max(sizes, key=sizes.__getitem__)
    why, weight, inputs = _MODES[bits]
    adapted = {}
    for name, layer in layers.items():
        reason = obstacles[name] or "it has one width for the whole model, and that is 4 bits" * (_bits(layer) > bits)
        if reason:
            adapted[name] = in_float(layer, reason)
        elif bits == 4:  # always a change, since NF4's codes are not evenly spaced
            adapted[name] = layer.model_copy(update={"weight": weight, "input": inputs, "why": why})
        else:
            adapted[name] = changed(layer, why, weight=weight, input=inputs)
    return adapted


def _bits(layer: LayerPlan) -> int:
    return 4 if layer.weight and layer.weight.bits <= 4 else 8


def write(plan: Plan, notes: list[str]) -> dict[str, Any]:
    layers = plan.quantized_layers
    four = any(_bits(layer) == 4 for layer in layers.values())
    # Other readers of this list know only plain names, so a name is anchored only where it would take another.
    entries = [
        name if re.fullmatch(r"[\w.]+", name) and not skipped_by(name, layers) else f"{re.escape(name)}$"
        for name in skip_list(plan)
    ]
    dtype = plan.model.dtype
    mode: dict[str, object] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"} if four else {"load_in_8bit": True}
    if four and dtype:
        mode["bnb_4bit_compute_dtype"] = dtype
    elif four:
        notes.append("The plan does not say the model's type, so products will be in float32. Make the plan again.")
    elif layers and dtype != "float16":
        notes.append("LLM.int8() casts each layer's input to float16, whatever the model's type.")
    return {"quant_method": "bitsandbytes", **mode, "llm_int8_skip_modules": entries}


class _Config(Foreign):
    load_in_8bit: bool = False
    load_in_4bit: bool = False
    llm_int8_skip_modules: list[str] | None = None


def recognises(data: dict[str, Any]) -> bool:
    return data.get("quant_method") == "bitsandbytes" or not data.keys().isdisjoint(_Config.model_fields)


def replay(document: Document, subject: CheckedModel) -> Replay:
    config = document.validate(_Config)
    parts = subject.parts
    reachable = {name for name, part in parts.items() if part.classes[:1] == ("Linear",) or "Conv1D" in part.classes}
    found = Replay(document, parts, reachable)
    if config.load_in_4bit == config.load_in_8bit:
        found.report("refused", (), "It needs exactly one of load_in_4bit and load_in_8bit.", "Set one to true.")
    skipped = skips(found, subject, "llm_int8_skip_modules", config.llm_int8_skip_modules)
    found.schemes = dict.fromkeys(reachable - skipped, Scheme("4 bits" if config.load_in_4bit else "8 bits"))
    return found
