"""The ONNX recipes against ONNX Runtime's own quantizer: quality, time and size, in one run.

python -m benchmarks.onnx_int8 --data DIR [MODEL ...]
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx
import torch
from onnxruntime import quantization as theirs

import quant
from analyzer.capture.inputs import read_example
from quant.writers.onnx.files import export_float
from quant.writers.onnx.session import Session, planned_layers, size_of
from quant.writers.onnx.timing import relative_times

from .protocol import Task, load_task, mean_kl

RECIPES = {
    "resnet18": "onnx-cnn",
    "distilbert": "onnx-transformer",
    "distilgpt2": "onnx-transformer",
    "resnet50": "onnx-cnn",
    "vit": "onnx-transformer",
    "gpt2": "onnx-transformer",
}
TIMED_RUNS = {"resnet18": 100, "distilbert": 200}  # those with a target against another route


class Reader(theirs.CalibrationDataReader):
    def __init__(self, task: Task) -> None:
        named = (read_example(batch).named_tensors(task.source.model) for batch in task.calibration)
        self.feeds = ({name: tensor.numpy() for name, tensor in each} for each in named)

    def get_next(self) -> dict | None:
        return next(self.feeds, None)


def their_routes(task: Task, recipe: str, float_path: Path) -> dict[str, Callable[[Path], None]]:
    model = onnx.load(float_path)
    del model.graph.value_info[:]  # their quantizer transposes weights, and then trips over the old shapes
    onnx.save(model, plain := float_path.with_name("plain.onnx"))

    def static(path: Path, **settings: object) -> None:
        theirs.quantize_static(plain, path, Reader(task), **settings)

    tuned = partial(static, activation_type=theirs.QuantType.QUInt8, per_channel=True)
    if recipe == "onnx-cnn":
        return {"static, default": static, "static, hand-tuned": tuned}
    return {
        "static, default": static,
        "static, hand-tuned": partial(tuned, op_types_to_quantize=["MatMul", "Gemm"]),
        "dynamic, default": partial(theirs.quantize_dynamic, plain),
    }


def measure(name: str, data: Path, folder: Path, compare: bool, limit: int | None) -> None:
    task, recipe = load_task(name, data), RECIPES[name]
    task = replace(task, evaluation=task.evaluation[:limit], labels=task.labels and task.labels[:limit])
    model, example = task.source.model, task.source.example
    paths = {"float": folder / "float.onnx", recipe: folder / "ours.onnx"}
    export_float(model, example, paths["float"])
    plan = quant.make_plan(model, example, recipe)
    prepared = quant.prepare(model, plan, example)
    quant.calibrate(prepared, task.calibration)
    quant.export_onnx(prepared, example, paths[recipe])
    for index, (route, make) in enumerate(their_routes(task, recipe, paths["float"]).items() if compare else ()):
        paths[route] = folder / f"{index}.onnx"
        make(paths[route])

    sessions = {route: Session(path) for route, path in paths.items()}
    calls = [read_example(batch) for batch in task.evaluation]
    times = relative_times(list(sessions.values()), calls, TIMED_RUNS.get(name, 12))
    reference = task.logits(sessions.pop("float"))
    scores, float_score = {}, task.score(reference)
    print(f"\n{name}\n{'route':20}{task.metric:>12}{'agreement':>11}{'KL':>9}{'time':>8}{'MB':>8}")
    for route, share in zip(paths, times, strict=True):
        logits = reference if route == "float" else task.logits(sessions.pop(route))
        scores[route] = score = task.score(logits)
        print(
            f"{route:20}{score.quality:12.2f}{score.agreement(float_score):11.1f}{mean_kl(reference, logits):9.4f}"
            f"{share:8.3f}{size_of(paths[route]) / 1e6:8.1f}",
            flush=True,
        )
        del logits  # a language model's take gigabytes, and their session keeps that memory
    del reference
    simulated = task.score(task.simulated_logits(prepared))
    print(
        f"prepared model: {task.metric} {simulated.quality:.2f}, "
        f"and {simulated.agreement(scores[recipe]):.1f}% of its predictions are the runtime's"
    )
    planned = {name for name, layer in plan.layers.items() if layer.quantized}
    missed = sorted(planned - {name for name, is_integer in planned_layers(paths[recipe]).items() if is_integer})
    print(f"on integer kernels: {len(planned) - len(missed)} of {len(planned)} planned layers", *missed, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"of {', '.join(RECIPES)}; by default all")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--ours-only", action="store_true", help="leave out ONNX Runtime's quantizer")
    parser.add_argument("--limit", type=int, help="evaluate on this many images, sentences or windows only")
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - set(RECIPES):
        parser.error(f"unknown models: {', '.join(unknown)}")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    for name in arguments.models or RECIPES:
        with tempfile.TemporaryDirectory() as folder:
            measure(name, arguments.data, Path(folder), not arguments.ours_only, arguments.limit)


if __name__ == "__main__":
    main()
