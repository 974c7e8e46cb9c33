"""What rounding hands on to a writer."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor, nn

from ..execution.weight_store import Read, WeightStore
from ..formats.tensor import QuantizedTensor
from ..plans.plan import Plan
from ..runtime.quantization import PreparedLayer, Quantization, quantization_of
from ..runtime.quantizers import ActivationQuantizer
from .spool import Weights


@dataclass(frozen=True)
class Rounded:
    """A plan's finished codes and scales. It needs no model, so tuning can hold one for each plan that it tries."""

    weights: Weights
    activations: Mapping[str, Tensor]  # as `activation_tensors` gives them
    warnings: list[str]


@dataclass(frozen=True)
class QuantizedModel:
    """A model under its plan, with its input quantizers set. Its weights are to be taken one at a time."""

    quantization: Quantization
    store: WeightStore
    weights: Weights

    @classmethod
    def of(cls, prepared: nn.Module) -> "QuantizedModel":
        """A prepared model that is whole in memory."""
        quantization = quantization_of(prepared)
        return cls(quantization, WeightStore(quantization.model), _LiveWeights(quantization))

    @property
    def plan(self) -> Plan:
        return self.quantization.plan

    @property
    def read(self) -> Read:
        """The float tensors, after the plan's transforms."""
        return self.store.read

    def weight(self, layer: PreparedLayer, name: str) -> QuantizedTensor:
        return self.weights[self.quantization.stored_names[layer.weights[name]]]

    def only_weight(self, layer: str) -> QuantizedTensor:
        [name] = self.quantization.layers[layer].weights
        return self.weight(self.quantization.layers[layer], name)

    def input(self, layer: str) -> ActivationQuantizer | None:
        return self.quantization.layers[layer].input.quantizer


class _LiveWeights:
    """The codes that a prepared model's quantizers give now."""

    def __init__(self, quantization: Quantization) -> None:
        self._quantization = quantization
        self._stored = {stored.name: (each, stored.parameter) for each, stored in quantization.stored_weights().items()}

    def __getitem__(self, name: str) -> QuantizedTensor:
        quantizer, parameter = self._stored[name]
        return quantizer.tensor(self._quantization.parameter_of(parameter))
