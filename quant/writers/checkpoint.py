"""Our own format: a folder with the plan, and safetensors in which quantized weights are packed."""

import os
import zlib
from base64 import b64decode, b64encode
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from analyzer import Opaque, QuantplanError
from analyzer.errors import brief

from ..files import PathLike
from ..formats.tensor import QuantizedTensor
from ..outputs.declarations import CHECKPOINT as WEIGHTS
from ..outputs.declarations import PLAN
from ..outputs.staging import writing
from ..plans.compare import diff_plans
from ..plans.document import parse_document
from ..plans.plan import LayerPlan, Plan, load_plan, plan_from
from ..progress import track
from ..rounding.rounded import QuantizedModel
from ..rounding.side_by_side import SideBySide
from ..runtime.activation_state import activation_tensors, restore_activations
from ..runtime.preparation import prepare
from ..runtime.quantization import PreparedLayer, Quantization, quantization_of
from ..sources.models.shards import Shards
from ..sources.models.source import Source
from ..targets.integer_runs import output_of
from . import file_format
from .safetensors_file import CHECKSUM, file_checksum, tensor_checksum, write_safetensors
from .writer import DECODED, FileCheck, FloatModel, Usage, Writer

FORMAT = "quantplan-model/2"
FIRST_FORMAT = "quantplan-model/1"  # the same tensors, with no checksum and no copy of the plan

_HEADER_BYTES_PER_TENSOR = 90  # beside its name
_HEADER_BYTES = 200


class CheckpointWriter(Writer):
    @classmethod
    def check_output(cls, path: Path) -> None:
        if _has_an_edited_plan(path):
            raise QuantplanError(f"Cannot write {path}: its {PLAN} was edited. Move that away, or choose another path.")

    def size(self, plan: Plan) -> int:
        """Of the weights' file. Its header is the one part that is bounded rather than counted."""
        module, layers = self.original.module, plan.layers
        weights = {name: layer for name, layer in layers.items() if layer.quantized and layer.weight}
        inputs = [name for name, layer in layers.items() if layer.quantized and layer.input]
        inputs += [output_of(name) for name in inputs if layers[name].kind == "conv"] * 2  # and a sum for each
        inputs += [f"{name} (right)" for name, product in plan.matmuls.items() if product.quantized] * 2
        saved = module.state_dict(keep_vars=True)
        buffers, names = [name for name, _ in module.named_buffers() if name in saved], [*saved]
        names += [f"{name}.weight:balance" for name, layer in weights.items() for _ in range(_extra_tensors(layer))]
        names += [f"{name}:activation:balance" for name in inputs for _ in range(3)]
        header = _HEADER_BYTES + sum(len(name.encode()) + _HEADER_BYTES_PER_TENSOR for name in names)
        balances = sum(4 * each.size.width for each in weights.values() if each.input and each.input.balance)
        state = sum(self.original.read(name).nbytes for name in buffers) + balances + 8 * len(inputs)
        return plan.totals.bytes_after + state + header + len(_embedded(plan))

    def write(self, model: QuantizedModel, path: Path) -> list[str]:
        """The weights' file holds the plan too, and goes in first. So a kill at any moment leaves a whole model."""
        model.quantization.check_calibrated()
        metadata = {"format": FORMAT, "plan": _embedded(model.plan), "replaces": _mark_of(self.path / PLAN)}
        (path / PLAN).write_bytes(model.plan.to_yaml().encode())
        write_safetensors(path / WEIGHTS, partial(_tensors, model), metadata)
        return []

    @classmethod
    def written_size(cls, path: Path) -> int:
        return (path / WEIGHTS).stat().st_size

    @classmethod
    def plan_in(cls, path: Path) -> Plan:
        return _plan_in(path, _opened(path / WEIGHTS)[1])

    def measure(self, path: Path, trial: SideBySide) -> FileCheck:
        file, quantization = Shards([path / WEIGHTS]), trial.blockwise.quantization
        in_float = {name for name, _ in _floats(quantization)}
        restore_activations(quantization, partial(_take, file))
        parts: dict[str, dict[str, str]] = defaultdict(dict)  # of each quantized weight, by its name
        for key in file.outline:
            weight, _, part = key.rpartition(":")
            parts[weight][part] = key

        def weight_of(layer: PreparedLayer, name: str) -> QuantizedTensor:
            quantizer = layer.weights[name]
            packed = {part: file.read(key) for part, key in parts[quantization.stored_names[quantizer]].items()}
            return QuantizedTensor.unpack(quantizer.spec, quantizer.layout, packed)

        return FileCheck(trial.decoding(weight_of, lambda name: file.read(name) if name in in_float else None), DECODED)

    def usage(self, files: Sequence[str], plan: Plan) -> list[Usage]:
        load = f"quantized = quant.load({files[0]!r}, model, example)  # the float model, and an input for it"
        return [Usage("quantplan", "python", f"import quant\n\n{load}")]


def save(prepared: nn.Module, folder: PathLike) -> None:
    """Write the folder, or replace an earlier result in it. Other files there stay."""
    model, destination = QuantizedModel.of(prepared), file_format("quantplan", folder).destination(folder)
    module = model.quantization.model
    CheckpointWriter.check_output(Path(folder))
    writer = CheckpointWriter(Path(folder), FloatModel(module, model.read, Source("", "user", module)))
    with destination.opened(), writing(folder):
        writer.write(model, destination.staged)
        destination.commit()


def load(
    folder: PathLike,
    model: nn.Module,
    example: Any,
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> nn.Module:
    """The prepared model that was saved, in eval mode. `model` gives the architecture and the float type.

    Its weights do not matter.
    """
    path = Path(folder, WEIGHTS)
    file, metadata = _opened(path)
    unread = set(file.outline)
    prepared = prepare(model, _plan_in(Path(folder), metadata), example, to_inputs=to_inputs, opaque=opaque).eval()
    quantization = quantization_of(prepared)

    def take(name: str, like: Tensor) -> Tensor:
        unread.discard(name)
        return _take(file, name, like)

    with torch.no_grad():
        in_float = dict(_floats(quantization))
        for name, tensor in in_float.items():
            tensor.copy_(take(name, tensor))
        restore_activations(quantization, take)
        filled = set(in_float.values())
        for quantizer, stored in quantization.stored_weights().items():
            parameter, balancer = quantization.parameter_of(stored.parameter), stored.layers[0].balancer
            expected = quantizer.tensor(parameter).pack()
            if balancer and balancer.balance is not None:
                expected["balance"] = balancer.balance
            packed = {key: take(f"{stored.name}:{key}", like) for key, like in expected.items()}
            weight = QuantizedTensor.unpack(quantizer.spec, quantizer.layout, packed)
            if parameter not in filled:
                parameter.copy_(weight.dequantize())
                filled.add(parameter)
            quantizer.adopt(weight, parameter)
    if unread:
        raise _misfit(path, min(unread))
    return prepared


def _tensors(model: QuantizedModel) -> Iterator[tuple[str, Tensor]]:
    quantization = model.quantization
    yield from ((name, model.read(name)) for name, _ in _floats(quantization))
    yield from activation_tensors(quantization)
    weights = quantization.stored_names
    for name in track(weights.values(), "Packing the weights", len(weights)):
        yield from ((f"{name}:{key}", tensor) for key, tensor in model.weights[name].pack().items())


def _floats(quantization: Quantization) -> Iterator[tuple[str, Tensor]]:
    """The model's own state, each tensor once, without the weights that no layer reads in float."""
    quantized = defaultdict(list)
    for layer in quantization.layers.values():
        for name in layer.place.weights:
            quantized[id(quantization.parameter_of(name))].append(name in layer.weights)
    done = {key for key, readers in quantized.items() if all(readers)}
    done |= {id(tensor) for tensor in quantization.state_dict(keep_vars=True).values()}
    for name, tensor in quantization.model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor) and id(tensor) not in done:
            done.add(id(tensor))
            yield name, tensor


def _opened(path: Path) -> tuple[Shards, dict[str, str]]:
    """With its metadata, once it has been found whole."""
    try:
        with safe_open(path, "pt") as header:
            metadata = header.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise QuantplanError(f"Cannot read {path} ({brief(error)}). Give a folder that `quant.save` wrote.") from error
    if (found := metadata.get("format")) not in (FORMAT, FIRST_FORMAT):
        raise QuantplanError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade quantplan.")
    file = Shards([path])
    sums = (tensor_checksum(name, file.read(name)) for name in file.outline)
    if found != FIRST_FORMAT and metadata.get(CHECKSUM) != file_checksum(sums, metadata):
        raise QuantplanError(f"{path} is damaged: its checksum is wrong. Copy it again, or apply the plan anew.")
    return file, metadata


def _take(file: Shards, name: str, like: Tensor) -> Tensor:
    if name not in file.outline or file.outline[name].shape != like.shape:
        raise _misfit(file.files[0], name)
    return file.read(name).to(like.device)


def _plan_in(folder: Path, metadata: dict[str, str]) -> Plan:
    if "plan" not in metadata:
        return load_plan(folder / PLAN)
    text = zlib.decompress(b64decode(metadata["plan"])).decode()
    own = plan_from(parse_document(text, str(folder / WEIGHTS)))
    if _mark_of(folder / PLAN) in ("", metadata["replaces"]):  # a save was killed between its two files
        return own
    beside = load_plan(folder / PLAN)
    if changes := diff_plans(own, beside):
        raise _misfit(folder / WEIGHTS, changes.changes[0].subject)
    return beside


def _has_an_edited_plan(folder: Path) -> bool:
    try:
        with safe_open(folder / WEIGHTS, "pt") as file:
            metadata = file.metadata() or {}
    except (OSError, SafetensorError):  # there is no earlier result, or it is damaged
        return False
    try:
        _plan_in(folder, metadata)
    except QuantplanError:
        return (folder / PLAN).exists()
    except (zlib.error, ValueError, KeyError):  # its copy of the plan is damaged
        return False
    return False


def _embedded(plan: Plan) -> str:
    """Its decisions, without the reasons."""
    layers = {name: layer.model_copy(update={"why": ""}) for name, layer in plan.layers.items()}
    bare = plan.model_copy(update={"layers": layers, "warnings": [], "evidence": [], "measured": None})
    return b64encode(zlib.compress(bare.to_yaml().encode())).decode()


def _mark_of(path: Path) -> str:
    return f"{zlib.crc32(path.read_bytes()):08x}" if os.path.isfile(path) else ""


def _extra_tensors(layer: LayerPlan) -> int:
    """Beside its codes: a scale, and perhaps a zero point, a minimum or a second scale, and a balance."""
    assert layer.weight
    return (
        1
        + bool(layer.weight.asymmetric or layer.weight.format not in ("int", "fp8"))
        + bool(layer.input and layer.input.balance)
    )


def _misfit(path: Path, place: str) -> QuantplanError:
    return QuantplanError(
        f"{path} does not fit its plan and this model, at {place}. If the plan was edited, apply it anew."
    )
