"""Traces a model, lowers it, saves it, and runs the example through each file."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx_ir as ir
from torch import nn

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example
from analyzer.errors import brief, listed, raise_if_out_of_memory

from ...files import PathLike
from ...rounding.spool import Weights
from ...runtime.quantization import find_quantization, quantization_of
from ...sources.models.source import generates
from .generation import NoCache, signatures_of
from .lowering import lower
from .lowering.respelling import pool_globally, reshape_whole_gathers
from .names import LIMITS_KEY, MODEL, SETTINGS_KEY
from .session import Session
from .settings import Settings
from .signature import SUBMODULE, Signature, signature_of
from .tapping import extremes
from .tracing import ExportError, Traced, in_float32, trace

_MAX_BYTES_IN_ONE_FILE = 2 * 10**9  # protobuf's limit, with room for the graph
_CURE = "Choose earlier outputs (--outputs), or another format."
_CONFIGS = {"config.json": "config", "generation_config.json": "generation_config"}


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
    write = (
        _write_with_cache
        if settings.as_folder and generates(model) and not settings.target.fixes_shapes
        else _write_whole
    )
    notes = write(model, call.for_model(model), file, settings, weights or {})
    for name, attribute in _CONFIGS.items():
        if settings.as_folder and hasattr(config := getattr(model, attribute, None), "to_json_file"):
            config.to_json_file(path / name)  # type: ignore[union-attr]
    return notes


def export_float(model: nn.Module, example: Any, path: PathLike, settings: Settings | None = None) -> None:
    write_model(model, read_example(example), Path(path), settings or Settings())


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
        _save(model, traced[name], signature, file.with_name(name), settings, weights)
    return [note for each in traced.values() for note in _refusals(each)]


def _write_whole(model: nn.Module, call: Arguments, file: Path, settings: Settings, weights: Weights) -> list[str]:
    signature = signature_of(model, call, settings.dynamic_axes, settings.outputs)
    try:
        traced = trace(model, signature)
    except ExportError as error:
        raise_if_out_of_memory(error)
        if settings.outputs:
            raise
        return _write_cut(model, call, file, settings, weights, error)
    _check_declared(traced.model, signature)
    _save(model, traced, signature, file, settings, weights)
    return list(_size_notes(traced, signature, settings))


def _write_cut(
    model: nn.Module, call: Arguments, file: Path, settings: Settings, weights: Weights, error: ExportError
) -> list[str]:
    """Ends the file at the model's heads. If its results need more, the modules around the heads are tried first."""
    quantization = find_quantization(model)
    heads = [name for name, layer in quantization.plan.layers.items() if "last" in layer.roles] if quantization else []
    if not (quantization and heads and set(heads) <= dict(model.named_modules()).keys()):
        raise error
    others, around = sorted(quantization.final_layers - set(heads)), [name.partition(".")[0] for name in heads]

    def cut_at(names: list[str]) -> list[str]:
        at_names = replace(settings, outputs=[SUBMODULE + name for name in dict.fromkeys(names)])
        notes = _write_whole(model, call, file, at_names, weights)
        cut = f"torch cannot export the code after the model's heads ({error.cause}), so {{path}} is cut there."
        return [f"{cut} Its outputs are the results of {listed(dict.fromkeys(names))}. Decode them yourself.", *notes]

    if others and around != heads:
        with suppress(ExportError):  # that code is inside them
            return cut_at(around)
    lack = f"The model's results also need {listed(others, 3)}. For those too, name all that you need with --outputs."
    return cut_at(heads) + [lack] * bool(others)


def _check_declared(model: ir.Model, signature: Signature) -> None:
    for name, value in zip(signature.inputs, model.graph.inputs, strict=True):
        if fixed := [axis for axis in signature.declared.get(name, ()) if value.shape and value.shape.is_static(axis)]:
            raise QuantplanError(
                f"The model's code fixes axis {fixed[0]} of {name} at {signature.inputs[name].shape[fixed[0]]}, "
                "so it cannot be dynamic. Leave it out of the dynamic axes."
            )


def _size_notes(traced: Traced, signature: Signature, settings: Settings) -> Iterator[str]:
    shapes = [value.shape for value in traced.model.graph.inputs if value.shape]
    if not signature.declared and all(shape.is_static(0) for shape in shapes):
        yield "The model's code fixes its batch size, so {path} takes only the example's."
    if settings.target.fixes_shapes:
        sizes = Arguments((), signature.inputs).describe()
        yield f"{settings.target.title} needs fixed sizes, so {{path}} takes only {sizes}. For others, add --input."
    yield from _refusals(traced)


def _refusals(traced: Traced) -> Iterator[str]:
    if traced.limits:
        yield (
            f"The model's code takes the example's path only for {traced.limits}, so {{path}} refuses other inputs. "
            "If you need other sizes, export with an example that has them."
        )


def _save(
    source: nn.Module, traced: Traced, signature: Signature, file: Path, settings: Settings, weights: Weights
) -> None:
    model = traced.model
    model.metadata_props[SETTINGS_KEY] = str(settings)
    pool_globally(model.graph)
    reshape_whole_gathers(model.graph)
    if traced.marks:
        samples = quantization_of(source).samples
        lower(model, traced.marks, weights, settings.target, partial(extremes, source, samples) if samples else None)
    if traced.limits:
        model.metadata_props[LIMITS_KEY] = traced.limits
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(
        model, file, format="protobuf", external_data=f"{file.name}.data" if size > _MAX_BYTES_IN_ONE_FILE else None
    )
    try:
        results = Session(file)(*signature.inputs.values())
    except Exception as error:
        if traced.limits and traced.limits in str(error):
            raise QuantplanError(
                f"The file would refuse its own example, as export follows the code only for {traced.limits}. Write "
                "that code without the test, as in `boxes[:100]`, or choose earlier outputs (--outputs)."
            ) from error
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
