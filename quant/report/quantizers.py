"""A prepared model's quantizers in a picture. They are read from the model itself, not from its plan."""

from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING

from analyzer import Facts
from analyzer.draw.boxes import Box, Style
from analyzer.draw.links import Taps

from ..targets.integer_runs import output_of
from .labels import range_text

if TYPE_CHECKING:
    from ..runtime.quantization import Quantization
    from ..runtime.quantizers import ActivationQuantizer

QUANTIZER = Style("input quantizer", "#f6dcec", "#a8487f")


def input_taps(facts: Facts, quantization: "Quantization", detail: str) -> Taps:
    @cache
    def box(quantizer: "ActivationQuantizer") -> Box:
        state = _state(quantizer)
        lines = (state,) * (detail != "names" and bool(state))
        return Box((f"/to {quantizer.spec}",), (), QUANTIZER, "tap", lines, tooltip=(state,), key=quantizer.spec)

    reads = [
        (call.node, call.data, layer.input)
        for name, layer in quantization.layers.items()
        if name in facts.layers
        for call in facts.layers[name].calls
    ]
    for name, product in facts.products.items():
        for node, *operands in product.calls:
            # Fused attention's probabilities are no tensor of the graph.
            pairs = zip(operands, quantization.products.get(name, ()), strict=False)
            reads += [(node, operand, tap) for operand, tap in pairs if operand]
    return {(node, value): box(tap.quantizer) for node, value, tap in reads if tap.quantizer}


def with_own_quantizers(box: Box, quantization: "Quantization", detail: str) -> Box:
    """A layer's box with the quantizers of its weight and, where an integer kernel would round it, its output."""
    layer = quantization.layers.get(box.names[0])
    if layer is None or not layer.weights:
        return box
    from ..formats.number_format import format_of

    spec = next(iter(layer.weights.values())).spec
    scales = sum(format_of(spec).grid(each.scales).scale.numel() for each in layer.weights.values())
    lines = [f"w {spec}, {scales} scale{'s' * (scales > 1)}"]
    output = quantization.outputs.get(output_of(layer.name))
    if quantization.target.rounds_outputs and output and output.quantizer:
        lines.append(f"out {output.quantizer.spec} {_state(output.quantizer)}")
    shown = {"names": (), "normal": (*lines, *box.lines[1:]), "full": (*box.lines, *lines)}[detail]
    return replace(box, lines=shown, tooltip=(*box.tooltip, *lines))


def _state(quantizer: "ActivationQuantizer") -> str:
    if not quantizer.is_ready:
        return "not calibrated"
    return range_text(quantizer.range, 3) if quantizer.spec.mode == "static" else ""
