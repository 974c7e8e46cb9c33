"""ONNX files, which `quant.onnx` makes from the whole prepared model."""

from collections.abc import Sequence

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, tensors_in
from analyzer.passes.blind_spots import listed

from ..evaluation import Distance
from ..onnx.export import check_exportable, export_onnx
from ..planning.plan import Plan
from .writer import QuantizedModel, RuntimeCheck, Writer

_GRAPH_BYTES_PER_LAYER = 6000  # generous: the nodes, names and small constants around one layer


class OnnxWriter(Writer):
    streams = False

    def check(self, plan: Plan) -> None:
        check_exportable(plan)

    def example_for(self, example: Arguments, batches: Sequence[Arguments]) -> Arguments:
        """The file fixes the size of images, and a preprocessor's may not be the config's."""

        def sizes(batch: Arguments) -> str:
            images = [tensor for tensor in tensors_in(batch) if tensor.dim() > 3]
            return ", ".join("x".join(map(str, tensor.shape[1:])) for tensor in images)

        found = list(dict.fromkeys(map(sizes, batches)))
        if len(found) > 1:
            raise QuantplanError(
                f"An ONNX file takes images of one size, but the data has {listed(found, 3)}. Crop them to one shape."
            )
        return batches[0] if found and found[0] != sizes(example) else example

    def size(self, plan: Plan) -> int:
        """A bound, since torch's exporter decides on the graph. Floats are float32 in the file."""
        module = self.original.module
        widening = 4 // min(
            (each.element_size() for each in module.parameters() if each.is_floating_point()), default=4
        )
        in_float = plan.model.other_bytes + sum(each.size.bytes for each in plan.layers.values() if not each.quantized)
        buffers = sum(4 * each.numel() for each in module.buffers())
        channels = sum(each.size.channels for each in plan.layers.values() if each.quantized)
        extras = (max(widening, 1) - 1) * in_float + buffers + 6 * channels + _GRAPH_BYTES_PER_LAYER * len(plan.layers)
        return plan.totals.bytes_after + extras

    def write(self, model: QuantizedModel) -> list[str]:
        self._plan, self._example = model.plan, model.example
        with model.prepared() as prepared:
            export_onnx(prepared, model.example, self.path)
        return []

    def measure(self, batches: Sequence[Arguments], metric: str | Distance) -> RuntimeCheck:
        from ..onnx.check import check_export

        check = check_export(self.path, self.original.module, self._plan, self._example, batches)
        integer, others = check.on_integer_kernels, check.on_float_kernels
        kernels = f"{len(integer)} of {len(integer) + len(others)} planned layers"
        rows = {
            "time": f"{check.time:.2f} of the float ONNX model's",
            "integer kernels": f"{kernels}; in float: {', '.join(others)}" if others else kernels,
        }
        return RuntimeCheck(check.fidelity, check.float_size, {"time": check.time}, rows)
