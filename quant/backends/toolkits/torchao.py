"""torchao: what `config_from_dict` reads for `quantize_`, or transformers' `TorchAoConfig`."""

import json
import re
from typing import Any

from pydantic import Field

from ...plans.document import Document
from ...plans.plan import LayerPlan, Plan
from ...plans.specs import InputSpec, WeightSpec
from ..fallbacks import (
    changed,
    in_float,
    in_formats,
    obstacle,
    rounded_to_nearest,
    skip_list,
    unpacked_size,
    with_scales_in,
)
from ..patterns import Matcher, Syntax, in_full
from ..replay import CheckedModel, Foreign, Part, Replay, Scheme, inside
from ..transformers_skips import skips

FORMATS = ("json",)

_SYNTAX = Syntax(lambda text: in_full(text[3:]) if text.startswith("re:") else Matcher(), "re:")


def adapt(layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
    adapted = {}
    for name, planned in layers.items():
        layer = _nearest(in_formats(rounded_to_nearest(planned), "int", "fp8"))
        adapted[name] = with_scales_in(layer, plan.model.dtype if _is_intx(layer) else "float32")
    return adapted


def _nearest(layer: LayerPlan) -> LayerPlan:
    weight, inputs = layer.weight, layer.input
    if weight is None:
        return in_float(layer, "it quantizes no input alone")
    if reason := obstacle(layer, "Linear", *["Embedding"] * (weight.format == "int")):
        return in_float(layer, reason)
    if weight.granularity == "tensor" or (weight.group_size and weight.format == "fp8"):
        weight = weight.model_copy(update={"granularity": "channel", "group_size": None})
        layer = changed(layer, "the export uses its per-channel kernels", weight=weight)
    if inputs is None:
        return layer
    lopsided = weight.format == "int" and (inputs.asymmetric or not inputs.signed or not _is_plain_int8(weight))
    possible = InputSpec(format="fp8" if weight.format == "fp8" else "int", granularity="token", asymmetric=lopsided)
    if lopsided and not inputs.signed:
        possible = InputSpec(granularity="token", signed=False)  # a zero point gives the same range
    return changed(layer, "its inputs have 8 bits, and are scaled per token at run time", input=possible)


def _is_plain_int8(weight: WeightSpec) -> bool:
    return weight.number_type == "int8" and not weight.group_size and not weight.asymmetric


def _is_intx(layer: LayerPlan) -> bool:
    """Whether it takes the general integer config, which has a byte for each weight and scales in the model's type."""
    weight = layer.weight
    return weight is not None and weight.format == "int" and not (_is_plain_int8(weight) and layer.kind == "linear")


def write(plan: Plan, notes: list[str]) -> dict[str, Any]:
    configs = {name: _config(layer) for name, layer in plan.quantized_layers.items()}
    if size := unpacked_size(plan.quantized_layers.values()):
        notes.append(f"torchao's portable configs keep a byte for each weight, so {size}.")
    return _object("FqnToConfig", 1, fqn_to_config=configs | dict.fromkeys(skip_list(plan)))


def _config(layer: LayerPlan) -> dict[str, Any]:
    weight, inputs = layer.weight or WeightSpec(), layer.input
    rows = _object("PerRow", 1, dim=-1)
    if weight.format == "fp8":
        name = "Float8DynamicActivationFloat8WeightConfig" if inputs else "Float8WeightOnlyConfig"
        return _object(name, 2, granularity=rows)
    if inputs and not _is_intx(layer):
        mapping = _mapping(inputs.asymmetric or not inputs.signed)
        return _object("Int8DynamicActivationInt8WeightConfig", 2, granularity=rows, act_mapping_type=mapping)
    if not _is_intx(layer):
        return _object("Int8WeightOnlyConfig", 2, granularity=rows)
    dtype, mapping = {"_type": "torch.dtype", "_data": weight.number_type}, _mapping(weight.asymmetric)
    per = _object("PerGroup", 1, group_size=weight.group_size) if weight.group_size else _object("PerAxis", 1, axis=0)
    if inputs:
        settings = {"weight_dtype": dtype, "weight_granularity": per, "weight_mapping_type": mapping}
        return _object("Int8DynamicActivationIntxWeightConfig", 2, **settings)
    return _object("IntxWeightOnlyConfig", 2, weight_dtype=dtype, granularity=per, mapping_type=mapping)


def _mapping(asymmetric: bool) -> dict[str, str]:
    return {"_type": "MappingType", "_data": "ASYMMETRIC" if asymmetric else "SYMMETRIC"}


def _object(name: str, version: int, **data: Any) -> dict[str, Any]:
    return {"_type": name, "_version": version, "_data": data}


class _Object(Foreign):
    type: str = Field(alias="_type")
    data: dict[str, Any] = Field(alias="_data")


class _Table(Foreign):
    fqn_to_config: dict[str, _Object | None] = {}
    module_fqn_to_config: dict[str, _Object | None] = {}


class _TransformersConfig(Foreign):
    modules_to_not_convert: list[str] | None = None
    include_input_output_embeddings: bool = False
    quant_type: dict[str, Any]


def recognises(data: dict[str, Any]) -> bool:
    return data.get("quant_method") == "torchao" or "_type" in data


def replay(document: Document, subject: CheckedModel) -> Replay:
    parts = dict(subject.parts)
    usual = {
        name
        for name, part in parts.items()
        if "Linear" in part.classes and "NonDynamicallyQuantizableLinear" not in part.classes
    }
    found = Replay(document, parts, usual, how_to_skip="Map its name to null in an FqnToConfig")
    skipped: set[str] = set()
    at: tuple[str, ...] = ()
    if "_type" not in document.data:
        outer, at = document.validate(_TransformersConfig), ("quant_type", "default")
        # It tests parameters' names, so the end of a module's name matches nothing.
        skipped = skips(found, subject, "modules_to_not_convert", outer.modules_to_not_convert, ".weight")
        if outer.include_input_output_embeddings:
            found.reachable |= {name for name, part in parts.items() if "Embedding" in part.classes}
            skipped -= {name for name in found.spared if {"embedding", "last"} & {*subject.facts.roles.get(name, ())}}

    config = inside(document, *at).validate(_Object)
    chosen: dict[str, Scheme | None] = dict.fromkeys(found.reachable, _scheme(config))
    if config.type.endswith("FqnToConfig"):
        table = inside(document, *at, "_data").validate(_Table)
        key = "fqn_to_config" if table.fqn_to_config else "module_fqn_to_config"
        configs = dict(getattr(table, key))
        for slots in subject.facts.graph.parameters.values():  # an entry may name a parameter too
            found.parts |= {slot.name: Part(()) for slot in slots if slot.name not in parts}
        chosen = dict.fromkeys(found.reachable, _scheme(configs.pop("_default", None)))
        # Exact names win, and then the first pattern.
        for text in sorted(configs, key=lambda text: text.startswith("re:"))[::-1]:
            scheme = _scheme(configs[text])
            takes = found.match(text, (*at, "_data", key, text), _SYNTAX, scheme)
            chosen |= dict.fromkeys((name.removesuffix(".weight") for name in takes), scheme)
    found.schemes = {name: scheme for name, scheme in chosen.items() if scheme and name not in skipped}
    return found


def _scheme(config: _Object | None) -> Scheme | None:
    if config is None:
        return None
    settings = json.dumps(config.data, sort_keys=True, default=str)
    given = re.search(r'"group_size": (\d{1,9})\b', settings)
    usual = {"Int4WeightOnlyConfig": 128, "Int8DynamicActivationIntxWeightConfig": 32}.get(config.type)
    size = int(given[1]) if given else None if "PerAxis" in settings else usual
    details = re.findall(r'"_data": "(int\d)"', settings) + [f"group {size}"] * bool(size)
    return Scheme(" ".join([config.type, *details]), size, settings)
