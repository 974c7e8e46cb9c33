"""vLLM's schemes on SmolLM2-135M, against llm-compressor with the same layers, settings and data.

python -m benchmarks.vllm_schemes --data DIR --work DIR --peer-python PYTHON [SCHEME ...]

transformers loads and runs both tools' folders. One that is in the work folder already is not made again.
"""

import argparse
import subprocess
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

import quant

from .prose_and_code import MODEL, Texts

PLAIN, SEARCHED = "memoryless_minmax", "memoryless_mse"

# Our recipe, and the observers that the peer tries for its weights.
SCHEMES = {
    "nvfp4-w4a4": ({"extends": "vllm-nvfp4-w4a4"}, [SEARCHED, "nvfp4_expanded_imatrix"]),
    "fp8-block": ({"extends": "vllm-fp8-block"}, [PLAIN, SEARCHED]),
    "fp8-block-kv": ({"extends": "vllm-fp8-block", "kv_cache": "fp8"}, [PLAIN, SEARCHED]),
    "w8a16-kv": ({"extends": "vllm-w8a16", "kv_cache": "fp8"}, [PLAIN, SEARCHED]),
    "mxfp4": ({"extends": "vllm-mxfp4"}, [PLAIN, "imatrix_mse"]),
    "w4a16": ({"extends": "vllm-w4a16"}, ["imatrix_mse"]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    parser.add_argument("schemes", nargs="*", default=list(SCHEMES))
    options = parser.parse_args()
    texts, windows = Texts(options.data), options.work / "windows.safetensors"
    options.work.mkdir(exist_ok=True)
    save_file({"ids": texts.calibration}, windows)

    def report(scheme: str, tool: str, folder: Path) -> None:
        dtype = torch.bfloat16 if "fp4" in scheme else torch.float32  # it unpacks 4-bit floats to nothing else
        print(
            f"| {scheme} | {tool} | {texts.kl(AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))} |", flush=True
        )

    print("| Scheme | Tool | KL, WikiText | KL, code |\n|---|---|---|---|")
    for scheme in options.schemes:
        recipe, observers = SCHEMES[scheme]
        if not (ours := options.work / scheme).exists():
            quant.quantize(MODEL, texts.batches(), ours, recipe, check=False)
        report(scheme, "quantplan", ours)
        for observer in observers:
            if not (theirs := options.work / f"{scheme}-{observer}").exists():
                # -I keeps this folder, whose scripts have names like those of libraries, off the import path.
                script = Path(__file__).with_name("llm_compressor_folder.py")
                command = [options.peer_python, "-I", script, MODEL, windows, ours, observer, theirs]
                if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
                    raise SystemExit(run.stderr[-2000:])
            report(scheme, f"llm-compressor, {observer}", theirs)


if __name__ == "__main__":
    main()
