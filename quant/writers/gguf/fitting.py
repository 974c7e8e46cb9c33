"""Tells a plan what only the base shows, so that tuning and rounding work for the file that will be written."""

from collections import defaultdict
from collections.abc import Mapping

from gguf import GGMLQuantizationType as Type
from torch import nn

from ...plans.plan import InBase, LayerPlan, Plan
from ...targets.llama_cpp import LlamaCpp
from ...targets.weights_only import in_float
from .base_file import FLOAT_TYPES, BaseFile, BaseTensor
from .matching import Piece
from .tensor_types import stays_in_float


def parameters_of(plan: Plan, model: nn.Module) -> dict[str, str]:
    """By layer. A tied one goes by its first name."""
    first_names: dict[int, str] = {}
    parameters: dict[str, str] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        parameters |= {layer: first for layer in (name, name.removesuffix(".weight")) if layer in plan.layers}
    return parameters


def fitted(plan: Plan, model: nn.Module, base: BaseFile, pieces: Mapping[str, list[Piece]]) -> Plan:
    homes: dict[str, list[tuple[BaseTensor, Piece]]] = defaultdict(list)
    for tensor in base.tensors:
        for piece in pieces.get(tensor.name, ()):
            homes[piece.parameter].append((tensor, piece))
    parameters, target, layers = parameters_of(plan, model), LlamaCpp(), {}
    for name, layer in plan.layers.items():
        found = homes[parameters.get(name, "")]
        shared = (tensor.name for tensor, _ in found if len({each.parameter for each in pieces[tensor.name]}) > 1)
        in_base = InBase(
            shared_tensor=next(shared, ""),
            column_order=list(found[0][1].layout.runs) if found else [],
            is_scaled=any(piece.is_scaled for _, piece in found),
            is_mxfp4=any(tensor.type == Type.MXFP4 for tensor, _ in found),
        )
        size = layer.size.model_copy(update={"bytes": _bytes_in_float(layer, found)})
        layer = layer.model_copy(update={"in_base": in_base, "size": size})
        kept = [tensor.name for tensor, _ in found if stays_in_float(tensor, base)]
        if layer.quantized and (kept or not found):
            layer = in_float(
                layer, f"llama.cpp never quantizes {kept[0]}" if kept else "no tensor of the base is its weight"
            )
        layers[name] = target.settle(layer) if layer.quantized else layer
    plan = plan.model_copy(update={"layers": layers})
    target.unite(plan)
    return plan


def _bytes_in_float(layer: LayerPlan, found: list[tuple[BaseTensor, Piece]]) -> int:
    """A layer that stays in float has the base's type, and not the model's."""
    dtype = FLOAT_TYPES.get(found[0][0].type) if found else None
    return layer.size.params * dtype.itemsize if dtype else layer.size.bytes
