"""Measured plans against uniform and structural ones. Plans see only the calibration data.

python -m benchmarks.tuning --data DIR [ROW ...] [--mct-python PYTHON]
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import quant
from analyzer.capture.inputs import read_example
from quant.tuning.costs import point
from quant.writers.onnx.session import Session

from .protocol import load_task, mean_kl


class Bench:
    """One model, its data and what has been measured of it."""

    def __init__(self, name: str, data: Path, scratch: Path) -> None:
        self.task, self.scratch = load_task(name, data), scratch
        self.model, self.example = self.task.source.model.float(), self.task.calibration[0]
        self.reference = self.task.logits(self.model)
        self.float_score = self.task.score(self.reference)
        self.count = 0
        print(f"| plan | weight bits | float MACs | MB | {self.task.metric} | agreement | KL | CPU s |")
        print("|---" * 8 + "|")
        size = self.plan("int8").totals.bytes_before / 1e6
        print(f"| float | 32 | 100% | {size:.1f} | {self.float_score.quality:.1f} | | | |", flush=True)

    def plan(self, recipe: Any) -> quant.Plan:
        return quant.make_plan(self.model, self.example, recipe)

    def measure(self, series: str, recipe: Any, suffix: str = "", **goal: float) -> float:
        """Returns the CPU seconds of planning or tuning, calibrating and writing.

        The first budget of a row starts with no scores, and later ones reuse them.
        """
        self.count += 1
        self.path = self.scratch / f"{self.count}{suffix}"
        start = time.process_time()
        options = {"example": self.example, "check": False, "cache": self.scratch / "cache"}
        plan = quant.quantize(self.model, self.task.calibration, self.path, recipe, **options, **goal).plan
        seconds = time.process_time() - start
        cost = point(plan, 0)
        if suffix:
            logits = self.task.logits(Session(self.path))
        else:
            logits = self.task.simulated_logits(quant.load(self.path, self.model, self.example))
        self.record(series, cost.weight_bits, f"{cost.float_macs:.1%}", cost.bytes / 1e6, logits, seconds)
        return seconds

    def record(self, series: str, bits: float, macs: str, megabytes: float, logits: list, seconds: float) -> None:
        score = self.task.score(logits)
        print(
            f"| {series} | {bits:.2f} | {macs} | {megabytes:.1f} | {score.quality:.1f} "
            f"| {score.agreement(self.float_score):.1f}% | {mean_kl(self.reference, logits):.3g} | {seconds:.0f} |",
            flush=True,
        )


def weight_bits(bench: Bench, budgets: tuple[int, ...]) -> float:
    """8-bit inputs. Returns the seconds that the first budget took."""
    seconds = [bench.measure("tuned", "int8", weight_bits=bits) for bits in budgets]
    bench.measure("uniform, gptq", {"skip": [], "weights": {"bits": budgets[0], "rounding": "gptq"}})
    return seconds[0]


def resnet18(bench: Bench, options: argparse.Namespace) -> None:
    ours = weight_bits(bench, (4, 3))
    if not options.mct_python:
        print("\nModel Compression Toolkit was not run. Give --mct-python.")
        return
    images, output = bench.scratch / "images.safetensors", bench.scratch / "mct.safetensors"
    save_file({part: torch.cat(getattr(bench.task, part)) for part in ("calibration", "evaluation")}, images)
    script = Path(__file__).with_name("mct_mixed_precision.py")
    # -I keeps this folder, whose scripts have names like those of libraries, off the import path.
    command = [options.mct_python, "-I", script, bench.task.source.name, images, "4", output]
    if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise SystemExit(run.stderr[-2000:])
    theirs = load_file(output)
    size = bench.plan({"skip": [], "weights": {"bits": 4}}).totals.bytes_after / 1e6  # its budget
    bench.record("Model Compression Toolkit", 4, "0.0%", size, theirs["logits"].split(1), float(theirs["seconds"]))
    print(f"\nSearch and calibration at 4 bits took {ours / float(theirs['seconds']):.2f} of that toolkit's time.")


def four_bit_inputs(bench: Bench, options: argparse.Namespace) -> None:
    share = 1 - bench.plan("int4").totals.macs_quantized
    bench.measure("structural", "int4")
    bench.measure("tuned", "int4", float_macs=share)


def on_onnx_runtime(bench: Bench, options: argparse.Namespace) -> None:
    from quant.writers.onnx.files import export_float
    from quant.writers.onnx.session import size_of
    from quant.writers.onnx.timing import relative_times

    paths = [bench.scratch / "float.onnx"]
    export_float(bench.model, bench.example, paths[0])

    recipe = "onnx-transformer"
    share = 1 - bench.plan(recipe).totals.macs_quantized
    bench.measure("recipe", recipe, suffix=".onnx")
    paths.append(bench.path)
    bench.measure("tuned", recipe, float_macs=share, suffix=".onnx")
    paths.append(bench.path)
    calls = [read_example(batch) for batch in bench.task.evaluation[:8]]
    ratios = relative_times([Session(path) for path in paths], calls, 16)
    files = [f"{ratio:.2f} ({size_of(path) / 1e6:.0f} MB)" for ratio, path in zip(ratios, paths, strict=True)]
    print(f"\nTime against float on ONNX Runtime, and the file's size, in that order: {', '.join(files)}.")


def language_model(bench: Bench, options: argparse.Namespace) -> None:
    """Weights only. Four bits with a 32-bit scale for every 64 weights make 4.5."""
    recipe = {"extends": "w4a16", "skip": []}
    bench.measure("tuned", recipe | {"weights": {"group_size": 64}}, weight_bits=4.5)
    bench.measure("uniform, gptq", recipe | {"weights": {"group_size": 64, "rounding": "gptq"}})


ROWS: dict[str, tuple[str, Callable[[Bench, argparse.Namespace], Any]]] = {
    "resnet18": ("resnet18", resnet18),
    "resnet18-w4a4": ("resnet18", four_bit_inputs),
    "distilbert-w4a4": ("distilbert", four_bit_inputs),
    "distilgpt2": ("distilgpt2", on_onnx_runtime),
    "smollm2": ("smollm2", language_model),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--mct-python", help="a Python that has model-compression-toolkit, torch and timm")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(ROWS):
        parser.error(f"no such row: {', '.join(unknown)}")
    torch.set_num_threads(1)
    for row in options.rows or ROWS:
        print(f"\n## {row}\n")
        model, run = ROWS[row]
        with tempfile.TemporaryDirectory() as scratch:
            bench = Bench(model, options.data, Path(scratch))
            run(bench, options)


if __name__ == "__main__":
    main()
