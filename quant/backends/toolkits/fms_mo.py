"""fms-model-optimizer: what `qconfig_init(recipe=...)` reads."""

from collections import Counter
from typing import Any

from ...plans.document import Document
from ...plans.plan import LayerPlan, Plan
from ...plans.specs import InputSpec, Spec
from ..fallbacks import (
    changed,
    in_float,
    in_formats,
    obstacle,
    reweighted,
    rounded_to_nearest,
    skip_list,
    with_scales_in,
)
from ..patterns import EXACT, Syntax, from_start
from ..replay import CheckedModel, Foreign, Replay, Scheme

FORMATS = ("json",)

_CLASSES = ("Linear", "Conv2d", "ConvTranspose2d")
_FLOAT = 32


def adapt(layers: dict[str, LayerPlan], plan: Plan) -> dict[str, LayerPlan]:
    size = _group_size(layers)
    return {name: _nearest(rounded_to_nearest(layer), size) for name, layer in layers.items()}


def _group_size(layers: dict[str, LayerPlan]) -> int | None:
    sizes = Counter(layer.weight.group_size for layer in layers.values() if layer.weight and layer.kind == "linear")
    return next((size for size, _ in sizes.most_common() if size), None)


def _nearest(layer: LayerPlan, group_size: int | None) -> LayerPlan:
    if reason := obstacle(layer, *_CLASSES, swaps=True):
        return in_float(layer, reason)
    layer = with_scales_in(in_formats(layer, "int", "fp8"), "float32")
    layer = reweighted(layer, "the export uses its symmetric weight quantizers", asymmetric=False)
    layer = changed(layer, "it has 2, 4 or 8 bits", weight=_widened(layer.weight), input=_widened(layer.input))
    if (weight := layer.weight) and weight.granularity != "tensor":
        can_group = (layer.kind, weight.format, weight.group_size) == ("linear", "int", group_size)
        if layer.kind == "conv_transpose":
            whole = weight.model_copy(update={"granularity": "tensor", "group_size": None})
            layer = changed(layer, "its channel scales lie on another axis of a transposed convolution", weight=whole)
        elif not can_group:
            rows = weight.model_copy(update={"granularity": "channel", "group_size": None})
            layer = changed(layer, "it has one group size, for integer Linear layers only", weight=rows)
    if (inputs := layer.input) and (inputs.mode == "dynamic" or inputs.group_size):
        per_token = InputSpec(bits=inputs.bits, format="fp8" if inputs.format == "fp8" else "int", granularity="token")
        if layer.kind == "linear":
            return changed(layer, "its dynamic scales are per token, and symmetric", input=per_token)
        static = inputs.model_copy(
            update={"mode": "static", "granularity": "tensor", "group_size": None, "format": per_token.format}
        )
        return changed(layer, "a convolution has no tokens to scale", input=static)
    return layer


def _widened(spec: Spec | None) -> Spec | None:
    return spec and spec.model_copy(update={"bits": next(bits for bits in (2, 4, 8) if bits >= spec.bits)})


def write(plan: Plan, notes: list[str]) -> dict[str, Any]:
    layers = plan.quantized_layers
    settings = {name: _settings(layer) for name, layer in layers.items()}
    commonest = Counter(tuple(each.items()) for each in settings.values()).most_common(1)
    usual = dict(commonest[0][0]) if commonest else {}
    size = _group_size(layers)
    notes.append("fms-mo simulates quantization on float weights, so the prepared model will be no smaller.")
    return {
        **usual,
        **({"qgroup": size} if size else {}),
        "qdw": True,  # the skip list decides
        "qlayer_name_pattern": [".*"],  # or it would trace the model and add findings of its own
        "qskip_layer_name": skip_list(plan),
        "qsinglesided_name": [name for name, layer in layers.items() if layer.input and not layer.input.signed],
        "qspecial_layers": {name: each for name, each in settings.items() if each != usual},
    }


def _settings(layer: LayerPlan) -> dict[str, Any]:
    weight, inputs = layer.weight, layer.input
    qw_mode = "fp8_e4m3_scale" if weight and weight.format == "fp8" else "max"
    if weight and weight.granularity != "tensor":
        qw_mode += "_perCh" if weight.format == "fp8" else "perGp" if weight.group_size else "perCh"
    if inputs and inputs.format == "fp8":
        qa_mode = "fp8_e4m3_scale" + "_perToken" * (inputs.granularity == "token")
    elif inputs and inputs.granularity == "token":
        qa_mode = "pertokenmax"
    else:
        qa_mode = "pactsym+" if inputs and inputs.signed and not inputs.asymmetric else "pact+"
    nbits_w, nbits_a = (spec.bits if spec else _FLOAT for spec in (weight, inputs))
    return {"nbits_w": nbits_w, "nbits_a": nbits_a, "qw_mode": qw_mode, "qa_mode": qa_mode}


class _Settings(Foreign):
    nbits_w: int | None = _FLOAT
    nbits_a: int | None = _FLOAT
    qw_mode: str = "sawb+"
    qa_mode: str = "pact+"


class _Config(_Settings):
    nbits_w_alt: int | None = None
    nbits_a_alt: int | None = None
    nbits_w_lstm: int | None = None
    qgroup: int | None = None
    qdw: bool = False
    q1stlastconv: bool = False
    qshortcutconv: bool = False
    qskipfpn: bool = False
    qlayer_name_pattern: list[str] | str = []
    qskip_layer_name: list[str] = []
    qsinglesided_name: list[str] = []
    qspecial_layers: dict[str, _Settings] = {}


def recognises(data: dict[str, Any]) -> bool:
    return not data.keys().isdisjoint(_Config.model_fields)


def replay(document: Document, subject: CheckedModel) -> Replay:
    config, parts, facts = document.validate(_Config), subject.parts, subject.facts
    classes = {*_CLASSES, *["LSTM"] * bool(config.nbits_w_lstm)}
    reachable = {name for name, part in parts.items() if not classes.isdisjoint(part.classes)}
    found = Replay(document, parts, reachable, how_to_skip="Add it to qskip_layer_name")

    if patterns := config.qlayer_name_pattern:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        skipped = reachable - found.match_all(patterns, ("qlayer_name_pattern",), Syntax(from_start, ""), "quantize")
    else:  # it traces the model, and looks for these itself
        roles = ["first", "last", "rpn"] * (not config.q1stlastconv) + ["shortcut"] * (not config.qshortcutconv)
        found.spared = {name for role in roles + ["fpn"] * config.qskipfpn for name in facts.with_role(role)}
        skipped = set(found.spared)
    skipped |= found.match_all(config.qskip_layer_name, ("qskip_layer_name",), EXACT)
    depthwise = set() if config.qdw else set(facts.with_role("depthwise"))
    for name in config.qspecial_layers:
        found.match(name, ("qspecial_layers", name), EXACT, "special")
    for index, text in enumerate(config.qsinglesided_name):
        at = ("qsinglesided_name", index)
        found.unsigned |= dict.fromkeys(found.match(text, at, EXACT, "unsigned"), at)

    spare = {"nbits_w": config.nbits_w_alt, "nbits_a": config.nbits_a_alt}
    for name in reachable:
        special = config.qspecial_layers.get(name, _Settings()).model_dump(exclude_unset=True)
        own = config.model_copy(
            update=(spare if name in skipped else {}) | special | (spare if name in depthwise else {})
        )
        if own.nbits_w and own.nbits_a and min(own.nbits_w, own.nbits_a) < 16:
            label = f"{own.nbits_w}-bit {own.qw_mode}, input {own.nbits_a}-bit {own.qa_mode}"
            found.schemes[name] = Scheme(label, config.qgroup if "perGp" in own.qw_mode else None)
        elif special:
            found.spared.add(name)
    return found
