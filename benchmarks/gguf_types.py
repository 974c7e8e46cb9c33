"""Our rounding against llama.cpp's, with one lattice type in all of distilgpt2's blocks and the rest in float.

python -m benchmarks.gguf_types --data DIR --work DIR [TYPE ...]

llama.cpp's programs must be on the PATH, and WORK must hold distilgpt2/F16.gguf.
"""

import argparse
import os
import sys
from pathlib import Path

from quant.formats.catalogue import LATTICE_FORMATS

from .llama_cpp import CALIBRATION_WINDOWS, Bench, run

MODEL = "distilbert/distilgpt2"
RECIPE = """\
target: llama.cpp
weights: {{format: {}, rounding: gptq}}
activations: none
skip: [embedding, last]
"""


def by_llama_cpp(name: str, bench: Bench) -> float:
    in_float = ("--token-embedding-type", "f16", "--output-tensor-type", "f16")
    return bench.preset(f"theirs-{name}", "--pure", *in_float, "--tensor-type", f"blk={name}", kind="Q8_0")


def by_quantplan(name: str, bench: Bench) -> float:
    (recipe := bench.folder / f"{name}.yaml").write_text(RECIPE.format(name))
    command = [sys.executable, "-m", "quant", "quantize", MODEL, "--base", bench.base, "-r", recipe, "--no-check"]
    command += ["--data", bench.calibration, "--samples", CALIBRATION_WINDOWS, "--length", 512]
    return bench.once(f"ours-{name}.seconds", lambda: run(*command, "-o", bench.file(f"ours-{name}"))[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", metavar="TYPE", default=list(LATTICE_FORMATS))
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True, help="where files and results are kept between runs")
    options = parser.parse_args()
    os.environ |= {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
    bench = Bench(options.work / "distilgpt2", options.data)
    for name in options.types:
        by_llama_cpp(name, bench)
        by_quantplan(name, bench)
        theirs, ours = (bench.kl(f"{side}-{name}", "wikitext") for side in ("theirs", "ours"))
        sizes = ", ".join(f"{bench.file(f'{side}-{name}').stat().st_size:,}" for side in ("theirs", "ours"))
        print(
            f"{name:8} llama.cpp {theirs:.3f}  quantplan {ours:.3f} ({ours / theirs:.2f})  bytes: {sizes}", flush=True
        )


if __name__ == "__main__":
    main()
