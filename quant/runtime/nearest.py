"""Rounds a prepared model's weights without data."""

from torch import Tensor

from analyzer import QuantplanError

from ..execution.weight_store import Read
from ..formats.number_format import Scales, peak_of
from ..formats.tensor import QuantizedTensor, fit_scales, round_to_nearest
from .quantization import Quantization
from .quantizers import WeightQuantizer


class Nearest:
    def __init__(self, quantization: Quantization, read: Read) -> None:
        self._read, self._stored = read, quantization.stored_weights()
        self._fused: dict[WeightQuantizer, list[WeightQuantizer]] = {}
        for names in quantization.target.fused(quantization.plan):
            layers = [quantization.layers[name] for name in names]
            for layer in layers:
                alike = [
                    each
                    for other in layers
                    if other.input.point == layer.input.point
                    for each in other.weights.values()
                ]
                self._fused |= dict.fromkeys(layer.weights.values(), alike)

    def round(self, quantizer: WeightQuantizer, weight: Tensor, balance: Tensor | None = None) -> QuantizedTensor:
        scales = self.fit(quantizer, weight, balance)
        return round_to_nearest(weight, quantizer.spec, quantizer.layout, scales, balance)

    def fit(
        self, quantizer: WeightQuantizer, weight: Tensor, balance: Tensor | None, importance: Tensor | None = None
    ) -> Scales:
        """Layers that the target runs as one product share any scale that spans a whole tensor."""
        rows = quantizer.layout.rows(weight)
        peak = peak_of(rows)
        if not peak.isfinite():
            name = self._stored[quantizer].parameter
            raise QuantplanError(f"The weight {name} holds NaN or infinity. Check the checkpoint.")
        if quantizer.spec.blocks and quantizer.spec.blocks.bytes_per_tensor:
            for other in self._fused.get(quantizer, ()):
                peak = peak.maximum(peak_of(self._read(self._stored[other].parameter)).to(peak.device))
        return fit_scales(rows, quantizer.spec, balance, importance, peak)
