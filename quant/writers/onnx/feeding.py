"""Calls a file as the model is called, also one that has fixed sizes or that another tool has exported."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from analyzer import QuantplanError
from analyzer.capture.inputs import Arguments, read_example, sample_count, tensors_in
from analyzer.errors import brief, raise_if_out_of_memory

from ...evaluation.outputs import Outputs
from ...files import PathLike
from .axes import resized
from .decoding import Decoder, has_cache, implied_inputs
from .session import Session, files_of

Opened = Session | Decoder


def opened(path: PathLike, session: Callable[[Path], Session] = Session) -> Opened:
    try:
        first = session(files_of(path)[0])
        return Decoder(path, session, first) if has_cache(path, first) else first
    except QuantplanError:
        raise
    except Exception as error:  # the runtime's own errors have no common base
        raise_if_out_of_memory(error)
        raise QuantplanError(
            f"ONNX Runtime cannot load {path} ({brief(error)}). Copy it again, with any weights beside it, or upgrade "
            "onnxruntime."
        ) from error


def first_session(runner: Opened) -> Session:
    return runner.first if isinstance(runner, Decoder) else runner


def calls_for(runner: Opened, model: nn.Module, batches: Sequence[Any]) -> list[Arguments]:
    calls = map(read_example, batches)
    if isinstance(runner, Decoder):
        return [Arguments((), dict(call.named_tensors(model))) for call in calls]
    return [_at_fixed_length(part, runner, model) for call in calls for part in _in_pieces(call, runner)]


def outputs_for(runner: Opened, model: nn.Module, *args: Any, **kwargs: Any) -> Outputs:
    """On one of the calls that `calls_for` gives. Rows that fill up a fixed batch are taken out again."""
    if isinstance(runner, Decoder):
        return runner(**kwargs)
    call = Arguments(args, kwargs)
    rows, size = sample_count(call), _filled_batch(runner, model, call)
    outputs = runner.run(feed_for(runner, model, call))
    return {name: each[:rows] if each.shape[:1] == (size,) else each for name, each in outputs.items()}


def feed_for(session: Session, model: nn.Module, call: Arguments) -> Outputs:
    inputs = _inputs(session, dict(call.named_tensors(model)))
    if size := _filled_batch(session, model, call):
        inputs = {name: resized(tensor, 0, size) for name, tensor in inputs.items()}
    _check_sizes(session, inputs)
    return inputs


def first_rows(runner: Opened, call: Arguments, rows: int) -> Arguments:
    """Or the whole call, if the file may not take so few."""
    session = first_session(runner)
    may_cut = sample_count(call) > rows and not (_batch_size(session) or session.limits)
    return call.map(lambda tensor: tensor[:rows]) if may_cut else call


def _filled_batch(session: Session, model: nn.Module, call: Arguments) -> int | None:
    """The file's batch size, if the call has too few rows for it."""
    rows, size = sample_count(call), _batch_size(session)
    has_rows = all(each.shape[:1] == (rows,) for _, each in call.named_tensors(model))
    return size if size and rows < size and has_rows else None


def fixed_length(runner: Opened) -> int | None:
    """Of a file for text that has one. With a mask, shorter text can be padded to it."""
    shapes = {} if isinstance(runner, Decoder) else runner.shapes
    shape = shapes.get("attention_mask", ())
    return shape[1] if len(shape) == 2 and isinstance(shape[1], int) and shapes.get("input_ids") == shape else None


def _inputs(session: Session, named: Outputs) -> Outputs:
    """By name, or else in order."""
    known = implied_inputs(named) | named
    if session.shapes.keys() <= known.keys():
        return {name: known[name] for name in session.shapes}
    return dict(zip(session.shapes, named.values(), strict=False))


def _check_sizes(session: Session, inputs: Outputs) -> None:
    for name, tensor in inputs.items():
        shape = session.shapes[name]
        sizes = zip(shape, tensor.shape, strict=False)
        if shape and (len(shape) != tensor.dim() or any(isinstance(own, int) and own != size for own, size in sizes)):
            wanted = "x".join(str(size if isinstance(size, int) else 1) for size in shape)
            raise QuantplanError(
                f"The file takes {name} of the size {wanted}, and the data has {'x'.join(map(str, tensor.shape))}. "
                f"Give data of that size, or for images add --input {wanted}."
            )


def _batch_size(session: Session) -> int | None:
    size = next((shape[0] for shape in session.shapes.values() if shape), None)
    return size if isinstance(size, int) else None


def _in_pieces(call: Arguments, session: Session) -> Iterator[Arguments]:
    """A batch in the pieces that a file takes whose batch size is fixed."""
    tensors, count, size = tensors_in((call.args, call.kwargs)), len(session.shapes), _batch_size(session)
    if len(call.args) == 1 and isinstance(images := call.args[0], list) and len(images) == len(tensors) > count:
        for start in range(0, len(images) - count + 1, count):
            yield Arguments((images[start : start + count],), call.kwargs)
    elif size and (rows := sample_count(call)) > size:
        for start in range(0, rows, size):
            yield call.map(partial(Tensor.narrow, dim=0, start=start, length=min(size, rows - start)))
    else:
        yield call


def _at_fixed_length(call: Arguments, session: Session, model: nn.Module) -> Arguments:
    length, mask = fixed_length(session), dict(call.named_tensors(model)).get("attention_mask")
    if length is None or mask is None:
        return call

    def fitted(tensor: Tensor) -> Tensor:
        is_text = tensor.shape == mask.shape and not torch.is_floating_point(tensor)
        return functional.pad(tensor, (0, length - mask.shape[1])) if is_text or tensor is mask else tensor

    return call.map(fitted)
