"""A plan as another toolkit's file, with an account of what was lost on the way."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from analyzer import QuantplanError
from analyzer.errors import listed

from ..files import PathLike
from ..outputs.staging import write_text
from ..plans.document import dump
from ..plans.plan import LayerPlan, Plan, load_plan
from .fallbacks import changed, in_float, reweighted
from .toolkits import llm_compressor, toolkit_named


@dataclass(frozen=True)
class Gap:
    """A layer that the toolkit will not quantize as planned."""

    layer: str
    in_float: bool  # or else it is quantized another way
    planned: str
    exported: str
    why: str
    bytes: int  # in float
    share: float  # of the model's bytes, from 0 to 1


@dataclass(frozen=True)
class Export:
    text: str = field(repr=False)
    layers: list[str]  # those that the toolkit will quantize
    gaps: list[Gap]
    notes: list[str]  # what is left out, other than layers


def export_plan(plan: Plan | PathLike, to: str, path: PathLike | None = None) -> Export:
    """The plan as a file for `llm-compressor`, `torchao`, `bitsandbytes`, `fms-mo` or `llama.cpp`, saved at `path`."""
    toolkit = toolkit_named(to)
    plan = plan if isinstance(plan, Plan) else load_plan(plan)
    if any(record.name == "merge_linears" and record.edits for record in plan.transforms):
        raise QuantplanError(f"{to} cannot quantize linears that merge_linears has joined. Make the plan without it.")
    wanted = plan.quantized_layers
    possible = toolkit.adapt({name: _portable(layer) for name, layer in wanted.items()}, plan)
    adapted = plan.model_copy(update={"layers": plan.layers | possible})
    notes = list(_left_out(plan, has_cache=toolkit is llm_compressor))
    data = toolkit.write(adapted, notes)
    text = _as_text(data, toolkit.FORMATS[0], Path(path or "").suffix.lower())
    if path is not None:
        write_text(path, text)

    total = plan.totals.bytes_before or 1
    gaps = [
        Gap(name, not got.quantized, _how(wanted[name]), _how(got), got.why, got.size.bytes, got.size.bytes / total)
        for name, got in possible.items()
        if got.why
    ]
    return Export(text, list(adapted.quantized_layers), gaps, notes)


def _as_text(data: dict[str, object], usual_format: str, suffix: str) -> str:
    if usual_format == "lines":
        return "".join(f"{key}={value}\n" for key, value in data.items())
    return json.dumps(data, indent=2) + "\n" if usual_format == "json" or suffix == ".json" else dump(data)


def _portable(layer: LayerPlan) -> LayerPlan:
    inputs = layer.input and layer.input.model_copy(update={"balance": 0.0})
    layer = changed(layer.model_copy(update={"why": ""}), "only quantplan balances an input's channels", input=inputs)
    if layer.is_wide:
        reason = "it has no 16-bit integers"
        layer = changed(layer, reason, input=None) if layer.weight else in_float(layer, reason)
    is_reduced = layer.weight and layer.weight.is_reduced
    return reweighted(layer, "it uses all of int8's range", reduce_range=False) if is_reduced else layer


def _how(layer: LayerPlan) -> str:
    return f"{layer.weight or 'float'}, input {layer.input or 'float'}" if layer.quantized else "float"


def _left_out(plan: Plan, has_cache: bool) -> Iterator[str]:
    products = [
        name for name, each in plan.matmuls.items() if each.quantized and not (has_cache and each.reads_fp8_cache)
    ]
    if products:
        yield f"Products of two activations stay in float: {listed(products)}."
    if names := listed(record.name for record in plan.transforms):
        yield f"The file does not carry the plan's transforms ({names}). Apply them first, with quant.transform."
