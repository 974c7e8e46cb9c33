"""What a writer is given, and what it must do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from torch import nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments

from ..evaluation import Distance, Evaluation
from ..execution.weight_store import Read, WeightStore
from ..formats.tensor import QuantizedTensor
from ..plans.plan import Plan
from ..runtime.quantization import Quantization, quantization_of
from ..runtime.quantizers import ActivationQuantizer, WeightQuantizer
from ..sources.models.repository import Repository


@dataclass(frozen=True)
class FloatModel:
    """A model whose weights need not be in memory."""

    module: nn.Module  # for its names, shapes, ties and config. Its values are not to be read.
    read: Read  # one parameter or buffer, as it is stored
    repository: Repository | None = None  # where its tokenizer and preprocessors are


@dataclass(frozen=True)
class QuantizedModel:
    """A calibrated model, to be taken one tensor at a time."""

    quantization: Quantization
    store: WeightStore
    find: Callable[[WeightQuantizer], QuantizedTensor | None]
    example: Arguments | None = None

    @classmethod
    def of(cls, prepared: nn.Module) -> "QuantizedModel":
        """A prepared model that is whole in memory."""
        quantization = quantization_of(prepared)
        stored = quantization.stored_weights()

        def find(quantizer: WeightQuantizer) -> QuantizedTensor:
            return quantizer.tensor(quantization.parameter_of(stored[quantizer].parameter))

        return cls(quantization, WeightStore(quantization.model), find)

    @property
    def plan(self) -> Plan:
        return self.quantization.plan

    @property
    def original(self) -> FloatModel:
        """After the plan's transforms."""
        return FloatModel(self.quantization.model, self.store.read)

    def tensor(self, quantizer: WeightQuantizer) -> QuantizedTensor:
        tensor = self.find(quantizer)
        assert tensor is not None
        return tensor

    def weights(self, layer: str) -> dict[str, QuantizedTensor]:
        """By parameter name, read anew at each call. A layer in float has none."""
        return {name: self.tensor(each) for name, each in self.quantization.layers[layer].weights.items()}

    def input(self, layer: str) -> ActivationQuantizer | None:
        return self.quantization.layers[layer].input.quantizer

    @contextmanager
    def prepared(self) -> Iterator[nn.Module]:
        """The whole model in memory, as `quant.prepare` and `quant.calibrate` would give it."""
        model = self.quantization.model
        with self.store.loaded(name for name, _ in model.named_parameters()):
            for quantizer, stored in self.quantization.stored_weights().items():
                quantizer.adopt(self.tensor(quantizer), self.quantization.parameter_of(stored.parameter))
            yield model


@dataclass(frozen=True)
class RuntimeCheck:
    """What a written file did on its own runtime."""

    evaluation: Evaluation
    float_size: int  # of the float model in the same format
    figures: dict[str, float] = field(default_factory=dict)  # for scripts
    rows: dict[str, str] = field(default_factory=dict)  # for people, by label
    warnings: list[str] = field(default_factory=list)


class Writer(ABC):
    streams = True  # it never needs the whole model in memory
    can_time = False

    def __init__(self, path: Path, original: FloatModel, base: Path | None = None) -> None:
        """Refuses at once a path, a model or a base file that it cannot use."""
        self.path, self.original = path, original
        self.check_setup(base)

    @classmethod
    def check_setup(cls, base: Path | None) -> None:
        """Refuses what is wrong whatever the model, which is slow to load: a missing extra, or a base file."""
        if base is not None:
            raise QuantplanError("--base is only for GGUF files. Leave it out, or give -o a name that ends in .gguf.")

    def declare(self, dynamic_axes: Mapping[str, Iterable[int]] | None, outputs: Sequence[str] | None) -> None:
        """Takes the user's choice of the inputs' free axes and of the outputs."""
        if dynamic_axes or outputs:
            raise QuantplanError("--dynamic-axes and --outputs are only for ONNX. Leave them out or add --format onnx.")

    def check(self, plan: Plan) -> None:  # noqa: B027
        """Refuses, before any calibration, what the format cannot hold."""

    def takes_all(self, batches: Sequence[Arguments]) -> bool:
        """Whether one file can take the sizes of all these batches."""
        return True

    def example_for(self, example: Arguments, batches: Sequence[Arguments]) -> Arguments:
        """The example that `write` will get, for a format that fixes the sizes of its inputs."""
        return example

    @abstractmethod
    def size(self, plan: Plan) -> int:
        """The bytes that will be written, and never fewer."""

    @abstractmethod
    def write(self, model: QuantizedModel) -> list[str]:
        """Leaves the result whole or absent. Returns what the user should be told."""

    def written_size(self) -> int:
        files = self.path.iterdir() if self.path.is_dir() else [self.path]
        return sum(file.stat().st_size for file in files if file.is_file())

    def measure(self, batches: Sequence[Arguments], metric: str | Distance) -> RuntimeCheck | None:
        """Runs what was written. None if its runtime is not ours to run, and the simulation has to serve."""
        return None

    def time(self, model: QuantizedModel, batches: Sequence[Arguments]) -> float:
        """If it `can_time`: the model's time on its runtime, as a share of the float model's. `path` is not touched."""
        raise NotImplementedError
