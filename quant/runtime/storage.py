"""A prepared model as a folder: its plan, and safetensors in which quantized weights are packed integers."""

import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from analyzer import Opaque, QuantplanError
from analyzer.errors import brief

from ..files import PathLike, check_writable, replacing
from ..planning.plan import load_plan
from ..planning.specs import WeightSpec
from .preparation import prepare
from .quantization import Quantization, quantization_of
from .quantizers import FP8, ActivationQuantizer, WeightQuantizer

FORMAT = "quantplan-model/1"
FILES = PLAN, WEIGHTS = "plan.yaml", "quantized.safetensors"


def save(prepared: nn.Module, folder: PathLike) -> None:
    """Write the folder, or replace the two files in it. Other files there stay."""
    quantization = quantization_of(prepared)
    quantization.check_calibrated()
    tensors = dict(_floats(quantization))
    for name, parameter, quantizer in _weight_quantizers(quantization):
        tensors[f"{name}:codes"] = pack(quantizer.codes(parameter).detach(), quantizer.spec)
        tensors[f"{name}:scale"] = quantizer.scale
        if quantizer.balance is not None:
            tensors[f"{name}:balance"] = quantizer.balance
    for name, each in _activation_quantizers(quantization):
        tensors |= {f"{name}:scale": each.scale, f"{name}:zero": each.zero}
        if each.balance is not None:
            tensors[f"{name}:balance"] = each.balance
    tensors = {name: tensor.detach().to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}

    folder = check_folder(folder)
    try:
        folder.mkdir(exist_ok=True)
    except OSError as error:
        raise QuantplanError(f"Cannot make {folder}: {error.strerror}. Choose another path.") from error
    with replacing(folder / PLAN) as plan, replacing(folder / WEIGHTS) as weights:
        quantization.plan.save(plan)
        save_file(tensors, weights, {"format": FORMAT})
        shutil.copymode(plan, weights)  # safetensors leaves its file to the owner alone


def check_folder(folder: PathLike) -> Path:
    check_writable(folder)
    if Path(folder).exists() and not Path(folder).is_dir():
        raise QuantplanError(f"Cannot write to {folder}: it is a file. Give a folder, or a name that ends in .onnx.")
    return Path(folder)


def load(
    folder: PathLike,
    model: nn.Module,
    example: Any,
    *,
    to_inputs: Callable[[Any], Any] | None = None,
    opaque: Sequence[Opaque] = (),
) -> nn.Module:
    """The prepared model that was saved, in eval mode. `model` gives the architecture; its weights do not matter."""
    plan, tensors = load_plan(Path(folder, PLAN)), _read(Path(folder, WEIGHTS))
    prepared = prepare(model, plan, example, to_inputs=to_inputs, opaque=opaque).eval()
    quantization = quantization_of(prepared)
    mismatch = f"{Path(folder, WEIGHTS)} does not fit its plan and this model"

    def take(name: str, like: Tensor) -> Tensor:
        if name not in tensors or tensors[name].shape != like.shape:
            raise QuantplanError(f"{mismatch}, at {name}. If the plan was edited, apply it anew.")
        return tensors.pop(name).to(like.device)

    with torch.no_grad():
        for name, tensor in _floats(quantization):
            tensor.data = take(name, tensor)
        for name, each in _activation_quantizers(quantization):
            each.set_scale(take(f"{name}:scale", each.base))
            each.zero = take(f"{name}:zero", each.zero)
            each.balance = None if each.balance is None else take(f"{name}:balance", each.balance)
        kept = {id(tensor) for _, tensor in _floats(quantization)}
        for name, parameter, quantizer in _weight_quantizers(quantization):
            quantizer.set_scale(take(f"{name}:scale", quantizer.base))
            quantizer.balance = None if quantizer.balance is None else take(f"{name}:balance", quantizer.balance)
            size = torch.empty(-(-parameter.numel() * quantizer.spec.bits // 8), device=parameter.device)
            codes = unpack(take(f"{name}:codes", size), quantizer.spec, parameter.numel()).view(-1, quantizer.width)
            if id(parameter) not in kept:
                parameter.copy_(quantizer.layout.stored(codes * quantizer.steps()))
                kept.add(id(parameter))
            quantizer.set_codes(parameter, codes)
    if tensors:
        raise QuantplanError(f"{mismatch}, at {next(iter(tensors))}. If the plan was edited, apply it anew.")
    return prepared


def pack(codes: Tensor, spec: WeightSpec) -> Tensor:
    """Row after row. Below 8 bits they are one stream of two's complement numbers, lowest bit first."""
    if spec.bits == 8:
        return codes.flatten().to(FP8 if spec.format == "fp8" else torch.int8)
    octets = codes.to("cpu", torch.int8).numpy().view(np.uint8).reshape(-1, 1)
    bits = np.unpackbits(octets, axis=1, count=spec.bits, bitorder="little")
    return torch.from_numpy(np.packbits(bits, bitorder="little"))


def unpack(packed: Tensor, spec: WeightSpec, count: int) -> Tensor:
    if spec.bits == 8:
        return packed.float()
    bits = np.unpackbits(packed.cpu().numpy(), count=count * spec.bits, bitorder="little").reshape(count, spec.bits)
    codes = torch.from_numpy(np.packbits(bits, axis=1, bitorder="little")).flatten().to(packed.device, torch.float32)
    return torch.where(codes >= 2 ** (spec.bits - 1), codes - 2**spec.bits, codes)


def _read(path: Path) -> dict[str, Tensor]:
    try:
        with safe_open(path, "pt") as file:
            found = (file.metadata() or {}).get("format")
            if found != FORMAT:
                raise QuantplanError(f"{path} has format {found}, and this release reads {FORMAT}. Upgrade quantplan.")
            return {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise QuantplanError(f"Cannot read {path} ({brief(error)}). Give a folder that `quant.save` wrote.") from error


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


def _weight_quantizers(quantization: Quantization) -> list[tuple[str, Tensor, WeightQuantizer]]:
    """Each once, under the first weight that has it."""
    names: dict[WeightQuantizer, str] = {}
    for layer in quantization.layers.values():
        for name, quantizer in layer.weights.items():
            taken = quantizer not in names and name in names.values()  # one parameter can make two layers
            names.setdefault(quantizer, f"{name}@{layer.name}" if taken else name)
    return [(name, quantization.parameter_of(name.partition("@")[0]), each) for each, name in names.items()]


def _activation_quantizers(quantization: Quantization) -> list[tuple[str, ActivationQuantizer]]:
    names: dict[ActivationQuantizer, str] = {}
    for tap in (*quantization.taps(), *quantization.outputs.values()):
        if tap.quantizer:
            names.setdefault(tap.quantizer, f"{tap.name}:activation")
    return [(name, quantizer) for quantizer, name in names.items()]
