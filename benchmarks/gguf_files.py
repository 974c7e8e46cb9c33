"""Our GGUF files against llama.cpp's presets of the same size, with llama-perplexity as the judge.

python -m benchmarks.gguf_files --data DIR --work DIR [ROW ...] [--chart FILE]

llama.cpp's programs must be on the PATH, built for this CPU, and WORK must hold MODEL/F16.gguf for each model below.
"""

import argparse
import json
import os
import sys
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.constants import HF_HOME

from .llama_cpp import CALIBRATION_WINDOWS, Bench, run, times

MODELS = {
    "smol135": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "gpt2": "openai-community/gpt2",
    "smol360": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
VARIANTS = {  # with their labels and their looks in the chart
    "": ("quantplan", "D-", "#2563eb"),
    "-any-speed": ("quantplan, at any speed", "v", "#d97706"),
    "-quick": ("quantplan, with --quick", "s", "#7c3aed"),
    "-no-data": ("quantplan, without data", "^", "#059669"),
}


class Row(NamedTuple):
    model: str
    preset: str  # the rival, whose size is our goal
    variant: str = ""  # one of VARIANTS
    bits: float | None = None  # a goal in place of that size

    @property
    def name(self) -> str:
        return f"ours-{self.preset}" + self.variant


ROWS = {
    "smol135": Row("smol135", "IQ4_NL"),
    "smol135-no-data": Row("smol135", "IQ4_NL", "-no-data"),
    "smol135-any-speed": Row("smol135", "IQ4_NL", "-any-speed"),
    "smol135-quick": Row("smol135", "IQ4_NL", "-quick"),
    "smol135-5-bits": Row("smol135", "Q4_K_M"),
    "gpt2": Row("gpt2", "IQ4_XS"),
    "gpt2-3-bits": Row("gpt2", "Q3_K_S"),
    "gpt2-q2_k": Row("gpt2", "Q2_K"),
    "gpt2-2.4-bits": Row("gpt2", "IQ2_XS", bits=2.4),
    "smol360": Row("smol360", "IQ4_NL"),
}

OTHER_PRESETS = {"smol135": ("Q4_0", "Q4_K_M", "Q5_K_M"), "gpt2": ("IQ4_XS",)}  # for the chart


def quantize(row: Row, bench: Bench) -> float:
    """Runs the whole command, and returns its CPU seconds."""
    command = [sys.executable, "-m", "quant", "quantize", MODELS[row.model], "--base", bench.base]
    command += ["--weight-bits", row.bits] if row.bits else ["--size", bench.file(row.preset).stat().st_size]
    command += ["-o", bench.file(row.name)]
    command += ["--quick"] if row.variant == "-quick" else ["--samples", CALIBRATION_WINDOWS, "--length", 512]
    if row.variant != "-no-data":
        command += ["--data", bench.calibration]
    if row.variant == "-any-speed":
        (recipe := bench.folder / "any-speed.yaml").write_text("extends: gguf\nmax_slowdown: .inf\n")
        command += ["-r", recipe]
    output, seconds = run(*command, statuses=(0, 1))  # a collapsed file is written too, and its log says so
    bench.file(row.name).with_suffix(".log").write_text(output)
    return seconds


def compare(row: Row, bench: Bench) -> None:
    seconds = {row.preset: bench.preset(row.preset)}
    seconds[row.name] = bench.once(f"{row.name}.seconds", lambda: quantize(row, bench))
    speeds = dict(zip(seconds, times(list(map(bench.file, seconds))), strict=True))
    for name in seconds:
        figures = [
            f"{text} {bench.kl(name, text):.4f} ({bench.kl(name, text) / bench.kl(row.preset, text):.2f})"
            for text in bench.texts
        ]
        prompt, generation = (ours / theirs for ours, theirs in zip(speeds[name], speeds[row.preset], strict=True))
        print(f"{row.model:8} {name:20} {bench.file(name).stat().st_size:12,} bytes {seconds[name]:5.0f} s", end="  ")
        print("KL:", *figures, f" time: prompt {prompt:.2f}, generation {generation:.2f}", flush=True)
    for preset in OTHER_PRESETS.get(row.model, ()):
        bench.preset(preset)
        bench.kl(preset, "wikitext")


def draw(work: Path, path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    models = [model for model in OTHER_PRESETS if any((work / model).glob("ours-*.wikitext.json"))]
    figure = Figure(figsize=(5.6 * len(models), 3.6), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        found = _results(work / model)
        presets = {name: point for name, point in found.items() if not name.startswith("ours-")}
        series = [(presets, "llama.cpp's presets", "o", "#6b7280")]
        for variant, look in VARIANTS.items():
            names = {row.name for row in ROWS.values() if row.variant == variant}
            series.append(({name: found[name] for name in names & found.keys()}, *look))
        for points, label, style, colour in series:
            if points:
                sizes, damages = zip(*sorted(points.values()), strict=True)
                axes.plot([size / 1e6 for size in sizes], damages, style, color=colour, label=label)
        for name, (size, damage) in presets.items():
            axes.annotate(
                name, (size / 1e6, damage), xytext=(6, 0), textcoords="offset points", fontsize=8, va="center"
            )
        axes.set(title=MODELS[model].partition("/")[2], xlabel="File size in MB", yscale="log", xmargin=0.2)
        axes.set_ylabel("KL from the F16 file (lower is better)")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantplan"}):
        figure.savefig(path, metadata={"Date": None})


def _results(folder: Path) -> dict[str, tuple[int, float]]:
    """Bytes and KL on WikiText, by file."""
    kept = {path.name.removesuffix(".wikitext.json"): path for path in folder.glob("*.wikitext.json")}
    return {name: ((folder / f"{name}.gguf").stat().st_size, json.loads(kept[name].read_text())) for name in kept}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(ROWS)}; all of them without --chart")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="where files and results are kept between runs")
    parser.add_argument("--chart", type=Path, help="draw all the results in WORK here")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    # A model's first row starts without scores from earlier runs, but with the downloaded models.
    os.environ |= {"XDG_CACHE_HOME": str(options.work / "cache"), "HF_HOME": HF_HOME}
    for name in options.rows or ([] if options.chart else ROWS):
        compare(ROWS[name], Bench(options.work / ROWS[name].model, options.data))
    if options.chart:
        draw(options.work, options.chart)


if __name__ == "__main__":
    main()
