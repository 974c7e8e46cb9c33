"""Follows the results of integer kernels while the model runs, as `find_results` does on the graph."""

from typing import Any

from torch import Tensor

from ..execution.interceptor import Call, Op
from .places import CLAMPS, KEEP_GRID
from .quantization import PreparedLayer, Tap
from .runners import Runner


def after_layer(runner: Runner, layer: PreparedLayer, result: Tensor) -> Tensor:
    quantization = runner.quantization
    tap = quantization.outputs.get(f"{layer.name}/output")
    if not (tap and tap.quantizer):
        return result
    if quantization.results[tap.name].after_norm:
        quantization.before_norms.set(result, tap)
        return result
    return _written(runner, tap, result)


def between_layers(runner: Runner, op: Op, call: Call) -> Any:
    quantization, tensors = runner.quantization, call.tensors
    sources = [quantization.on_grids.get(each) for each in tensors]
    result = call()
    if not (tensors and isinstance(result, Tensor)):
        return result
    if op.name == "batch_norm" and (tap := quantization.before_norms.get(tensors[0])):
        return _written(runner, tap, result)
    if sources[0] and op.name in KEEP_GRID:
        return _written(runner, sources[0], result)
    if sources[0] and op.name in CLAMPS:
        quantization.on_grids.set(result, sources[0])
    elif op.name == "add" and all(sources):
        quantization.on_grids.drop(result)
        tap = quantization.sums.get(tuple(sorted(each.name for each in sources if each)))
        if tap and tap.quantizer:
            result = result.copy_(runner.output(tap, result.clone())) if op.in_place else runner.output(tap, result)
            quantization.on_grids.set(result, tap)
    elif op.in_place:
        quantization.on_grids.drop(result)
    return result


def _written(runner: Runner, tap: Tap, tensor: Tensor) -> Tensor:
    tensor = runner.output(tap, tensor)
    runner.quantization.on_grids.set(tensor, tap)
    return tensor
