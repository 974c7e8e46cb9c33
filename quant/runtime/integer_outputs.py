"""Rounds what an integer kernel would write, by the table of steps that `find_runs` made from the graph."""

from typing import Any

from torch import Tensor
from torch.nn import functional

from ..execution.interceptor import Call, Op, tensors_among
from ..targets.integer_runs import Step, before_norm, key_of, output_of
from .quantization import PreparedLayer
from .runners import Runner

_GATES = {"hardswish": functional.hardsigmoid, "silu": functional.sigmoid}


def after_layer(runner: Runner, layer: PreparedLayer, result: Tensor) -> Tensor:
    quantization, name = runner.quantization, output_of(layer.name)
    if name not in quantization.followed:
        return result
    if quantization.runs.results[name].after_norm:
        name = before_norm(name)
    else:
        result = runner.output(quantization.outputs[name], result)
    quantization.on_grids.set(result, name)
    return result


def between_layers(runner: Runner, op: Op, call: Call) -> Any:
    quantization, tensors = runner.quantization, call.tensors
    labels = quantization.on_grids
    operands = [labels.get(each) for each in tensors]
    if not any(operands):
        return call()
    in_place = op.in_place or bool(call.kwargs.get("inplace"))
    step = quantization.runs.steps.get(key_of(op.name, operands))
    if step is None or step.result not in quantization.followed:
        if in_place:
            labels.drop(tensors[0])
        return call()
    if not step.rounds:
        result = call()
    elif in_place:  # the op gets a copy, since gradients need its operand and its result as they were
        result = tensors[0].copy_(_rounded(runner, step, op, call.replacing({0: tensors[0].clone()}), operands))
    else:
        result = _rounded(runner, step, op, call, operands)
    for each in tensors_among(result):
        if step.ends_run:
            labels.drop(each)
        else:
            labels.set(each, step.result)
    return result


def _rounded(runner: Runner, step: Step, op: Op, call: Call, operands: list[str | None]) -> Any:
    outputs, tensors = runner.quantization.outputs, call.tensors
    if step.gate is None:
        result = call()
    elif op.name in _GATES:
        result = tensors[0] * runner.output(outputs[step.gate], _GATES[op.name](tensors[0]))
    else:
        gate = operands.index(None)
        result = call.replacing({gate: runner.output(outputs[step.gate], tensors[gate])})()
    return runner.output(outputs[step.result], result) if isinstance(result, Tensor) and not step.ends_run else result
