"""Our GGUF files against llama.cpp's presets of the same size, with llama-perplexity as the judge.

python -m benchmarks.gguf_files --data DIR --work DIR [ROW ...]

llama.cpp's programs must be on the PATH, built for this CPU, and WORK must hold MODEL/F16.gguf for each model below.
"""

import argparse
import os
import sys
from pathlib import Path
from typing import Literal, NamedTuple

from huggingface_hub.constants import HF_HOME

from .llama_cpp import CALIBRATION_WINDOWS, Bench, run, times

MODELS = {
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "smol1700": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
}


class Row(NamedTuple):
    model: str
    preset: str  # the rival, whose size is our goal
    variant: Literal["", "-any-speed", "-quick"] = ""
    bits: float | None = None  # a goal in place of that size

    @property
    def name(self) -> str:
        return f"ours-{self.bits or self.preset}" + self.variant


ROWS = {
    "smol135": Row("smol135", "IQ4_NL"),
    "smol135-any-speed": Row("smol135", "IQ4_NL", "-any-speed"),
    "smol135-quick": Row("smol135", "IQ4_NL", "-quick"),
    "gpt2-q2_k": Row("gpt2", "Q2_K"),
    "gpt2-2.4-bits": Row("gpt2", "IQ2_XS", bits=2.4),
    "smol1700-q2_k": Row("smol1700", "Q2_K"),
}


def quantize(row: Row, bench: Bench) -> float:
    """Runs the whole command, and returns its CPU seconds."""
    command = [sys.executable, "-m", "quant", "quantize", MODELS[row.model], "--base", bench.base]
    command += ["--weight-bits", row.bits] if row.bits else ["--size", bench.file(row.preset).stat().st_size]
    command += ["--data", bench.calibration, "-o", bench.file(row.name)]
    command += ["--quick"] if row.variant == "-quick" else ["--samples", CALIBRATION_WINDOWS, "--length", 512]
    if row.variant == "-any-speed":
        (recipe := bench.folder / "any-speed.yaml").write_text("extends: gguf\nmax_slowdown: .inf\n")
        command += ["-r", recipe]
    output, seconds = run(*command, statuses=(0, 1))  # a collapsed file is written too, and its log says so
    bench.file(row.name).with_suffix(".log").write_text(output)
    return seconds


def make(row: Row, bench: Bench) -> dict[str, float]:
    """The rival's file and ours, with the CPU seconds that each took."""
    seconds = bench.preset(row.preset)
    return {row.preset: seconds, row.name: bench.once(f"{row.name}.seconds", lambda: quantize(row, bench))}


def compare(row: Row, bench: Bench) -> None:
    seconds = make(row, bench)
    speeds = dict(zip(seconds, times(list(map(bench.file, seconds))), strict=True))
    for name in seconds:
        figures = [
            f"{text} {bench.kl(name, text):.4f} ({bench.kl(name, text) / bench.kl(row.preset, text):.2f})"
            for text in bench.texts
        ]
        prompt, generation = (ours / theirs for ours, theirs in zip(speeds[name], speeds[row.preset], strict=True))
        print(f"{row.model:8} {name:20} {bench.file(name).stat().st_size:12,} bytes {seconds[name]:5.0f} s", end="  ")
        print("KL:", *figures, f" time: prompt {prompt:.2f}, generation {generation:.2f}", flush=True)


def isolate(work: Path) -> None:
    """One thread. A model's first file starts without scores from earlier runs, but with the downloaded models."""
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    os.environ |= {"XDG_CACHE_HOME": str(work / "cache"), "HF_HOME": HF_HOME}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all by default")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="where files and results are kept between runs")
    options = parser.parse_args()
    isolate(options.work)
    for name in options.rows or ROWS:
        compare(ROWS[name], Bench(options.work / ROWS[name].model, options.data))


if __name__ == "__main__":
    main()
