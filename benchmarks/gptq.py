"""4-bit GPTQ on SmolLM2-135M, against llm-compressor on the same data.

python -m benchmarks.gptq --data DIR --peer-python PYTHON
"""

import argparse
import copy
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import quant
from quant.sources.models.loading import load_model

from .protocol import MODELS, WINDOW

GROUP_SIZE = 64  # 128 does not divide the model's width
CALIBRATION_WINDOWS, EVALUATION_WINDOWS = 32, 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--peer-python", required=True, help="a Python that has llmcompressor")
    options = parser.parse_args()
    torch.set_num_threads(1)
    name = MODELS["smollm2"][0]
    tokenizer, model = AutoTokenizer.from_pretrained(name), load_model(name).model.float()

    def windows(text: str, count: int) -> list[dict[str, torch.Tensor]]:
        ids = tokenizer(text[: 16 * count * WINDOW], return_tensors="pt", verbose=False)["input_ids"]
        return [{"input_ids": each} for each in ids[:, : count * WINDOW].split(WINDOW, 1)]

    calibration = windows((options.data / "wikitext2/calib.txt").read_text("utf-8"), CALIBRATION_WINDOWS)
    texts = (options.data / "wikitext2/test.txt").read_text("utf-8"), Path(argparse.__file__).read_text()[20_000:]

    def report(tool: str, seconds: float, quantized: torch.nn.Module) -> None:
        damages = [quant.evaluate(model, quantized, windows(text, EVALUATION_WINDOWS), "kl").damage for text in texts]
        print(f"| {tool} | {seconds:.0f} | {damages[0]:.4f} | {damages[1]:.4f} |", flush=True)

    print("| Tool | CPU seconds | KL, WikiText | KL, code |\n|---|---|---|---|")
    start = time.process_time()
    recipe = {"extends": "w4a16", "weights": {"group_size": GROUP_SIZE, "rounding": "gptq"}}
    prepared = quant.prepare(model, quant.make_plan(model, calibration[0], recipe), calibration[0])
    quant.calibrate(prepared, calibration)
    report("quantplan", time.process_time() - start, prepared)

    with tempfile.TemporaryDirectory() as scratch:
        given, result = Path(scratch, "windows.safetensors"), Path(scratch, "rounded.safetensors")
        save_file({"ids": torch.cat([batch["input_ids"] for batch in calibration])}, given)
        script = Path(__file__).with_name("llm_compressor_gptq.py")
        # -I keeps this folder, whose scripts have names like those of libraries, off the import path.
        command = [options.peer_python, "-I", script, name, given, str(GROUP_SIZE), result]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise SystemExit(run.stderr[-2000:])
        theirs, peer = load_file(result), copy.deepcopy(model)
        seconds = float(theirs.pop("seconds"))
        peer.load_state_dict(theirs, strict=False)
    report("llm-compressor", seconds, peer)


if __name__ == "__main__":
    main()
