"""What the runtimes of ONNX files have in common."""

from collections.abc import Iterator

from ..plans.plan import LayerPlan
from ..plans.specs import InputSpec, WeightSpec
from .target import Target


class OnnxTarget(Target):
    file_format = "onnx"
    rounds_outputs = True
    has_fp8_cache = False
    allowed_findings = ("head", "tied", "unserved")  # its plans quantize from end to end, and fall back on float
    title: str  # for people
    takes: str  # the settings that it has a form for, in words
    fixes_shapes = False

    def missing_form(self, kind: str, weight: WeightSpec | None, given: InputSpec | None) -> str | None:
        """What a file for it cannot hold of a layer. An operand of an activation product is of the kind "product"."""
        raise NotImplementedError

    def refusal(self, layer: LayerPlan) -> str | None:
        reason = self.missing_form(layer.kind, layer.weight, layer.input)
        return reason and f"{self.title} has no form for {reason}"


class Accelerator(OnnxTarget):
    """It builds its own kernels from pairs of QuantizeLinear and DequantizeLinear, whose scales must be constants."""

    kinds = ("conv", "conv_transpose", "linear")
    weight_bits: tuple[int, ...]
    input_bits: tuple[int, ...]

    def missing_form(self, kind: str, weight: WeightSpec | None, given: InputSpec | None) -> str | None:
        if kind not in (*self.kinds, "product"):
            return f"quantized layers of the kind {kind}"
        if kind != "product" and not (weight and given):
            return "a weight or an input that is quantized alone"
        for spec, widths, what in ((weight, self.weight_bits, "weights"), (given, self.input_bits, "inputs")):
            if spec and (spec.format != "int" or spec.bits not in widths):
                return f"{spec.number_type} {what}"
        if weight and (weight.asymmetric or weight.group_size):
            return "weights with zero points or in groups"
        return "dynamic inputs" if given and given.mode != "static" else None

    def weight_choices(self, layer: LayerPlan) -> Iterator[WeightSpec]:
        assert layer.weight
        return (layer.weight.model_copy(update={"bits": bits}) for bits in self.weight_bits)
