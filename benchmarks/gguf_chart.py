"""KL against size, from 2 to 6 bits: for our GGUF files, llama.cpp's presets and AutoRound's files.

python -m benchmarks.gguf_chart --data DIR --work DIR --build-9222 DIR --autoround-python PYTHON -o FILE

It needs what `gguf_files` needs, and shares its results.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from gguf import GGUFReader

from .gguf_files import MODELS, Row, isolate, make
from .llama_cpp import CALIBRATION_WINDOWS, Bench, run


class Panel(NamedTuple):
    presets: Sequence[str]
    ours: Sequence[Row]
    autoround: Sequence[str] = ()
    spares_inputs: bool = False  # it is judged by build 9222, as later ones ruin the rivals' head by rounding its input


class Point(NamedTuple):
    bits: float  # of the whole file, for each weight
    kl: float
    name: str


PANELS = {
    "smol1700": Panel(("IQ2_XS", "Q2_K", "Q3_K_M", "Q4_K_M"), [Row("smol1700", "Q2_K")]),
    "gpt2": Panel(
        ("IQ1_M", "IQ2_XS", "Q2_K", "Q3_K_M", "Q4_K_M"),
        [Row("gpt2", "IQ2_XS", bits=2.4), *(Row("gpt2", each) for each in ("IQ1_M", "IQ2_XS", "Q2_K", "Q4_K_M"))],
        ("Q2_K_S", "Q4_K_S"),
        spares_inputs=True,
    ),
}
LOOKS = {"llama.cpp's presets": ("o:", "#6b7280"), "AutoRound": ("s:", "#d97706"), "quantplan": ("D-", "#2563eb")}


def autoround(model: str, kind: str, bench: Bench, python: str) -> str:
    """Makes its file, and returns the name."""
    name, script = f"autoround-{kind}", Path(__file__).with_name("autoround_gguf.py")
    # -I keeps this folder, whose scripts have names like those of libraries, off the import path.
    command = python, "-I", script, MODELS[model], bench.calibration, CALIBRATION_WINDOWS, kind, bench.file(name)
    bench.once(f"{name}.seconds", lambda: run(*command)[1])
    return name


def measure(model: str, bench: Bench, build_9222: Path, autoround_python: str) -> dict[str, list[Point]]:
    """By the labels of LOOKS."""
    panel, weights = PANELS[model], sum(tensor.n_elements for tensor in GGUFReader(bench.base).tensors)
    for preset in panel.presets:
        bench.preset(preset)
    for row in panel.ours:
        make(row, bench)

    def point(name: str) -> Point:
        kl = bench.kl(name, "wikitext", build_9222 if panel.spares_inputs else None)
        found = Point(8 * bench.file(name).stat().st_size / weights, kl, name)
        print(f"{model:8} {name:20} {found.bits:.2f} bits  KL {found.kl:.4f}", flush=True)
        return found

    theirs = [autoround(model, kind, bench, autoround_python) for kind in panel.autoround]
    names = panel.presets, theirs, [row.name for row in panel.ours]
    return {label: sorted(map(point, each)) for label, each in zip(LOOKS, names, strict=True) if each}


def draw(panels: dict[str, dict[str, list[Point]]], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(5.6 * len(panels), 3.8), layout="constrained")
    for axes, (model, series) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        for label, points in series.items():
            style, colour = LOOKS[label]
            axes.plot([each.bits for each in points], [each.kl for each in points], style, color=colour, label=label)
        for bits, kl, name in series["llama.cpp's presets"]:
            axes.annotate(name, (bits, kl), xytext=(5, 4), textcoords="offset points", fontsize=8)
        axes.set(title=MODELS[model].partition("/")[2], xlabel="Bits of the file for each weight", xlim=(2, 6.5))
        axes.set(yscale="log", ylabel="KL from the F16 file (lower is better)")
        axes.yaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(fontsize=8, loc="lower left")
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quantplan"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="where files and results are kept between runs")
    parser.add_argument("--build-9222", type=Path, required=True, help="the programs of that build of llama.cpp")
    parser.add_argument("--autoround-python", required=True, help="a Python that has auto-round and gguf")
    parser.add_argument("-o", "--output", type=Path, required=True)
    options = parser.parse_args()
    isolate(options.work)
    tools = options.build_9222, options.autoround_python
    draw({model: measure(model, Bench(options.work / model, options.data), *tools) for model in PANELS}, options.output)


if __name__ == "__main__":
    main()
