"""Traces a model, lowers it, saves it, and runs the example through each file."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import onnx_ir as ir
from torch import nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments
from analyzer.errors import brief, listed, raise_if_out_of_memory

from ...rounding.spool import Weights
from ...runtime.quantization import find_quantization
from ...sources.models.source import generates
from ...targets import onnx_target
from .generation import NoCache, signatures_of
from .lowering import lower
from .lowering.respelling import pool_globally
from .names import LIMITS_KEY, MODEL, SETTINGS_KEY
from .session import Session
from .signature import EVERY_INPUT, SUBMODULE, DynamicAxes, Signature, signature_of
from .tracing import ExportError, Traced, in_float32, trace

_MAX_BYTES_IN_ONE_FILE = 2 * 10**9  # protobuf's limit, with room for the graph
_CURE = "Choose earlier outputs (--outputs), or another format."
_CONFIGS = {"config.json": "config", "generation_config.json": "generation_config"}


@dataclass(frozen=True)
class Settings:
    dynamic_axes: DynamicAxes = field(default_factory=dict)
    outputs: Sequence[str] | None = None
    as_folder: bool = False
    target: str = "any"

    @property
    def is_fixed(self) -> bool:
        return onnx_target(self.target).fixes_shapes

    def for_target(self, name: str) -> "Settings":
        target = onnx_target(name)
        if target.fixes_shapes and any(self.dynamic_axes.values()):
            raise QuantplanError(
                f"{target.title} takes only fixed shapes. Drop --dynamic-axes, and give them with --input."
            )
        return replace(self, target=name, dynamic_axes={EVERY_INPUT: []} if target.fixes_shapes else self.dynamic_axes)

    @staticmethod
    def of(session: Session) -> "Settings":
        """Those that a file was written with."""
        settings = Settings(**json.loads(session.runtime.get_modelmeta().custom_metadata_map.get(SETTINGS_KEY, "{}")))
        axes = {name: [int(axis) for axis in axes] for name, axes in settings.dynamic_axes.items()}
        return replace(settings, dynamic_axes=axes)


def write_model(
    model: nn.Module, call: Arguments, path: Path, settings: Settings, weights: Weights | None = None
) -> list[str]:
    """`model` is a float one, or a prepared one with its `weights`.

    Returns what the user should know of the result, with `{path}` for its name.
    """
    model, quantization = in_float32(model), find_quantization(model)
    if quantization:
        settings = settings.for_target(quantization.plan.target)
    file = path / MODEL if settings.as_folder else path
    file.parent.mkdir(exist_ok=True)
    write = _write_with_cache if settings.as_folder and generates(model) and not settings.is_fixed else _write_whole
    notes = write(model, call.for_model(model), file, settings, weights or {})
    for name, attribute in _CONFIGS.items():
        if settings.as_folder and hasattr(config := getattr(model, attribute, None), "to_json_file"):
            config.to_json_file(path / name)  # type: ignore[union-attr]
    return notes


def _write_with_cache(model: nn.Module, call: Arguments, file: Path, settings: Settings, weights: Weights) -> list[str]:
    if settings.dynamic_axes or settings.outputs:
        raise QuantplanError("A model with a cache has fixed inputs and outputs. To choose them, write one file.")
    try:
        signatures = signatures_of(model, call)
        traced = {name: trace(model, signature) for name, signature in signatures.items()}
    except (NoCache, ExportError) as error:
        raise_if_out_of_memory(error)
        note = f"{{path}} has no cache, so generating from it reads every token again at each step: {error.cause}."
        return [note, *_write_whole(model, call, file, replace(settings, as_folder=False), weights)]
    for name, signature in signatures.items():
        _save(traced[name], signature, file.with_name(name), settings, weights)
    return []


def _write_whole(model: nn.Module, call: Arguments, file: Path, settings: Settings, weights: Weights) -> list[str]:
    signature = signature_of(model, call, settings.dynamic_axes, settings.outputs)
    try:
        traced = trace(model, signature, tries_sizes=True)
    except ExportError as error:
        raise_if_out_of_memory(error)
        heads = _heads(model)
        if settings.outputs or not heads:
            raise
        at_heads = replace(settings, outputs=[SUBMODULE + name for name in heads])
        notes = _write_whole(model, call, file, at_heads, weights)
        cut = f"torch cannot export the code after the model's heads ({error.cause}), so {{path}} is cut there."
        return [f"{cut} Its outputs are the results of {listed(heads)}. Decode them yourself.", *notes]
    _check_declared(traced.model, signature)
    _save(traced, signature, file, settings, weights)
    return list(_size_notes(traced, signature))


def _heads(model: nn.Module) -> list[str]:
    """The layers at which the model can be cut, if its own code cannot be exported."""
    quantization = find_quantization(model)
    heads = [name for name, layer in quantization.plan.layers.items() if "last" in layer.roles] if quantization else []
    return heads if set(heads) <= dict(model.named_modules()).keys() else []


def _check_declared(model: ir.Model, signature: Signature) -> None:
    for name, value in zip(signature.inputs, model.graph.inputs, strict=True):
        if fixed := [axis for axis in signature.declared.get(name, ()) if value.shape and value.shape.is_static(axis)]:
            raise QuantplanError(
                f"The model's code fixes axis {fixed[0]} of {name} at {signature.inputs[name].shape[fixed[0]]}, "
                "so it cannot be dynamic. Leave it out of the dynamic axes."
            )


def _size_notes(traced: Traced, signature: Signature) -> Iterator[str]:
    shapes = [value.shape for value in traced.model.graph.inputs if value.shape]
    if not signature.declared and all(shape.is_static(0) for shape in shapes):
        yield "The model's code fixes its batch size, so {path} takes only the example's."
    cure = "If you need other sizes, export with an example that has them."
    if traced.limits:
        limits = " and ".join(traced.limits)
        yield f"The model's code takes the example's path only for {limits}, so {{path}} is right only there. {cure}"
    if traced.wrong_sizes:
        sizes = " or ".join(traced.wrong_sizes)
        yield f"The model's code takes another path for {sizes}, so {{path}} is wrong there, and at like sizes. {cure}"


def _save(traced: Traced, signature: Signature, file: Path, settings: Settings, weights: Weights) -> None:
    model = traced.model
    pool_globally(model.graph)
    if traced.marks:
        lower(model, traced.marks, weights, onnx_target(settings.target))
    model.metadata_props[SETTINGS_KEY] = json.dumps(asdict(settings), default=list)
    if traced.limits:
        model.metadata_props[LIMITS_KEY] = " and ".join(traced.limits)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(
        model, file, format="protobuf", external_data=f"{file.name}.data" if size > _MAX_BYTES_IN_ONE_FILE else None
    )
    try:
        results = Session(file)(*signature.inputs.values())
    except Exception as error:
        raise QuantplanError(
            f"ONNX Runtime cannot run the exported model on its example ({brief(error)}), so nothing was written. "
            f"{_CURE}"
        ) from error
    for (name, expected), found in zip(traced.outputs.items(), results, strict=True):
        if found.shape[1:] != expected.shape[1:]:  # the number of detections may differ
            raise QuantplanError(
                f"The exported model gives {name} the shape {list(found.shape)}, not {list(expected.shape)}, so "
                f"nothing was written. {_CURE}"
            )
